"""A template for a first test, before there is a stack to synthesize."""

import json
import tempfile
from collections.abc import Mapping
from functools import cache
from typing import Any

from .records import build_stream_arn

KEYS_METADATA_NAME = "TestTableKeys"


def default_template(**props: Any) -> Mapping[str, Any]:
    """Return the template of a consumer with `props`, such as `delivery`, and the construct's other defaults.

    Its table's key is `id`, unless `keys` is passed to `ModelConsumer`.
    """
    return dict(json.loads(_synthesize_template(**props) if props else _synthesize_default_template()))


def _synthesize_template(**props: Any) -> str:
    # The CDK takes seconds to load, and nothing else in the kit needs it.
    from aws_cdk import App, Stack, assertions, aws_dynamodb, aws_lambda

    from resilient_stream_consumer import ResilientStreamConsumer

    with tempfile.TemporaryDirectory() as outdir:
        stack = Stack(App(outdir=outdir), "Test")
        stack.add_metadata(KEYS_METADATA_NAME, ["id"])
        table = aws_dynamodb.Table.from_table_attributes(
            stack, "Table", table_name="Table", table_stream_arn=build_stream_arn("Table")
        )
        code = aws_lambda.Code.from_inline("# The kit runs the test's handler.")
        ResilientStreamConsumer(stack, "Consumer", table=table, code=code, handler="index.handler", **props)
        return json.dumps(assertions.Template.from_stack(stack).to_json())


_synthesize_default_template = cache(_synthesize_template)
