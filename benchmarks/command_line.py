"""The `resilient-stream` command as a subprocess, against the emulator, with a small and a large backlog."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from aws_cdk import App, CfnOutput, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_

from local.consumer import DeployedConsumer
from local.emulator import Emulator
from resilient_stream_consumer import Delivery, ResilientStreamConsumer
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.store import DeadLetter

from .harness import Options, Row, measure_medians, measure_seconds, require
from .synth_app import PARTITION_KEY

COMMAND = str(Path(sys.executable).with_name("resilient-stream"))
STACK = "Bench"


def run_group(options: Options) -> Iterator[Row]:
    backlog_sizes = {"Small": 400, "Large": options.scale_size(40_000)}
    with Emulator() as emulator, tempfile.TemporaryDirectory() as directory:
        role = emulator.deploy(_synthesize_stack(directory, backlog_sizes))[STACK]["OperatorRole"]
        for name, count in backlog_sizes.items():
            _park_dead_letters(DeployedConsumer(emulator, STACK, name), count)
        environment = emulator.build_environment(role=role)
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        create_timer = partial(_create_command_timer, environment)

        rounds = range(3 if options.quick else 9)
        startup_seconds = measure_medians({"help": create_timer("Usage", "--help")}, rounds)["help"]
        yield Row(
            "start-up (--help) / half a second", f"{startup_seconds * 1000:.0f} ms", startup_seconds / 0.5, at_most=1
        )
        for command, expected in (("status", "{:,} letters"), ("list", "There are more")):
            sides = {
                name: create_timer(expected.format(count), command, "-s", STACK, "-c", name)
                for name, count in backlog_sizes.items()
            }
            small_seconds, large_seconds = measure_medians(sides, rounds).values()
            label = f"{command}: {backlog_sizes['Large']:,} letters / 400"
            yield Row(label, f"{large_seconds:.2f} / {small_seconds:.2f} s", large_seconds / small_seconds, at_most=2)


def _synthesize_stack(directory: str, consumer_names: Iterable[str]) -> Path:
    app = App(outdir=directory)
    stack = Stack(app, STACK)
    operator = iam.Role(stack, "Operator", assumed_by=iam.AccountRootPrincipal())
    CfnOutput(stack, "OperatorRole", value=operator.role_arn)
    for name in consumer_names:
        ResilientStreamConsumer(
            stack,
            name,
            partition_key=PARTITION_KEY,
            code=lambda_.Code.from_inline("def handler(event, context): ..."),
            handler="index.handler",
            delivery=Delivery.LATEST_STATE,
        ).grant_operate(operator)
    return Path(app.synth().directory)


def _park_dead_letters(consumer: DeployedConsumer, count: int) -> None:
    causes = [Cause("poison", "PoisonRecord", f"{field} is missing") for field in ("price", "name", "category")]
    consumer.operations.pause()
    consumer.store.park(
        DeadLetter.create_dirty_from_keys({"id": {"S": f"p{index}"}}, 0, causes[index % 3]) for index in range(count)
    )
    require(consumer.replay()["backlog"] == count, "the scheduled replay did not count every dead letter")


def _create_command_timer(environment: Mapping[str, str], expected: str, *arguments: str) -> Callable[[int], float]:
    def run_command() -> None:
        result = subprocess.run([COMMAND, *arguments], env=environment, capture_output=True, text=True)
        require(expected in result.stdout, f"{arguments} printed {result.stdout + result.stderr!r}")

    return lambda _round: measure_seconds(run_command)
