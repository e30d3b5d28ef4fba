"""A CDK app of N tables, each with a consumer: `python -m benchmarks.synth_app ours|peer N`."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aws_cdk import App, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_

Template = dict[str, Any]
AddConsumer = Callable[..., None]

PARTITION_KEY = dynamodb.Attribute(name="id", type=dynamodb.AttributeType.STRING)


def import_our_construct() -> AddConsumer:
    from resilient_stream_consumer import Delivery, ResilientStreamConsumer

    def add_consumer(stack: Stack, name: str, code: lambda_.Code, delivery: str = "LATEST_STATE", **props: Any) -> None:
        ResilientStreamConsumer(
            stack,
            name,
            partition_key=PARTITION_KEY,
            code=code,
            handler="sync.handler",
            delivery=Delivery(delivery),
            **props,
        )

    return add_consumer


def import_peer_construct() -> AddConsumer:
    from aws_solutions_constructs.aws_dynamodbstreams_lambda import DynamoDBStreamsToLambda

    def add_consumer(stack: Stack, name: str, code: lambda_.Code) -> None:
        props = lambda_.FunctionProps(runtime=lambda_.Runtime.PYTHON_3_14, code=code, handler="sync.handler")
        DynamoDBStreamsToLambda(stack, name, lambda_function_props=props)

    return add_consumer


def synthesize_template(add_consumer: AddConsumer, count: int = 1, **options: Any) -> Template:
    with tempfile.TemporaryDirectory() as directory:
        handlers_directory = Path(directory, "handlers")
        handlers_directory.mkdir()
        (handlers_directory / "sync.py").write_text("def handler(event, context): ...\n")
        app = App(outdir=f"{directory}/out")
        stack = Stack(app, "Bench")
        for index in range(count):
            add_consumer(stack, f"Consumer{index}", lambda_.Code.from_asset(str(handlers_directory)), **options)
        app.synth()
        return dict(json.loads(Path(app.outdir, stack.template_file).read_text()))


if __name__ == "__main__":
    add_consumer = {"ours": import_our_construct, "peer": import_peer_construct}[sys.argv[1]]()
    start_time = time.perf_counter()
    template = synthesize_template(add_consumer, int(sys.argv[2]))
    print(json.dumps({"after_imports": time.perf_counter() - start_time, "resources": len(template["Resources"])}))
