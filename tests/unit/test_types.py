"""The types and docstrings that a user's IDE and type checker see."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

import resilient_stream_consumer
import resilient_stream_runtime
from local.install import PROJECT_ROOT
from resilient_stream_consumer import ResilientStreamConsumer, Resync
from resilient_stream_consumer.monitoring.metrics import ConsumerMetrics
from resilient_stream_runtime import Change, batch_handler, record_handler

USER_MODULE = """
from typing import Any

from aws_cdk import Duration, Stack, aws_dynamodb, aws_lambda
from pydantic import BaseModel

from resilient_stream_consumer import ResilientStreamConsumer
from resilient_stream_runtime import Change, batch_handler, record_handler


class Product(BaseModel):
    price: int


class Order(BaseModel):
    total: int


def parse_price(image: dict[str, Any]) -> int:
    return int(image["price"])


@record_handler(model=Product, concurrency=5)
async def handle_product(change: Change[Product]) -> None:
    print(change.item and change.item.price)
    print(change.item.price)  # type error

@record_handler(model=parse_price)
def handle_price(change: Change[int]) -> None: ...

@record_handler
def handle_untyped(change: Change) -> None: ...

@batch_handler(model=Order)
def handle_orders(changes: list[Change[Order]]) -> dict[Change[Order], Exception]:
    return {}

@record_handler(model=Order)  # type error
def handle_other_model(change: Change[Product]) -> None: ...

@record_handler  # type error
def handle_without_model(change: Change[Product]) -> None: ...

@batch_handler  # type error
def handle_single_change(change: Change) -> None: ...


def build(stack: Stack, table: aws_dynamodb.ITable, code: aws_lambda.Code, imported: aws_lambda.IFunction) -> None:
    created = ResilientStreamConsumer(stack, "Created", table=table, code=code, handler="a.b")
    created.function.add_environment("LOGS", created.function.log_group.log_group_name)
    print(created.replay_function.log_group, created.replay_function.role, created.add_resync().log_group)
    created.metric_backlog(period=Duration.minutes(1), statistic="Average")
    created.metric_backlog(period=60)  # type error
    created.metric_backlog(perod=Duration.minutes(1))  # type error
    created.relay_function.log_group  # type error
    ResilientStreamConsumer(stack, "Text", table=table, function=imported, batch_size="100")  # type error
    provided = ResilientStreamConsumer(stack, "Provided", table=table, function=imported)
    provided.function.add_environment("A", "b")  # type error
"""


def test_mypy_reports_exactly_the_marked_lines_of_a_user_module(tmp_path):
    (tmp_path / "mine.py").write_text(USER_MODULE)
    command = [sys.executable, "-m", "mypy", tmp_path / "mine.py"]  # In the project, whose cache saves a minute.
    report = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True).stdout
    expected_lines = {
        number for number, line in enumerate(USER_MODULE.splitlines(), 1) if line.endswith("# type error")
    }
    assert set(map(int, re.findall(r"mine\.py:(\d+): error", report))) == expected_lines, report


@pytest.mark.parametrize(
    "function",
    [ResilientStreamConsumer.__init__, ResilientStreamConsumer.add_resync, record_handler, batch_handler],
    ids=lambda function: function.__name__,
)
def test_every_option_is_documented_with_its_default(function):
    documented = dict(re.findall(r":param (\w+):([^\0]*?)(?=:param|\Z)", function.__doc__))
    unsupported = {"concurrency"} if function is batch_handler else set()
    assert documented.keys() == set(inspect.getfullargspec(function).kwonlyargs) - unsupported
    assert [name for name, text in documented.items() if "Default:" not in text] == []


@pytest.mark.parametrize("owner", [ResilientStreamConsumer, ConsumerMetrics, Resync, Change])
def test_every_attribute_and_method_is_documented(owner):
    [definition] = ast.parse(inspect.getsource(owner)).body
    body = definition.body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign):
            assert isinstance(following, ast.Expr), node.target.id
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            assert ast.get_docstring(node), node.name


@pytest.mark.parametrize("package", [resilient_stream_consumer, resilient_stream_runtime])
def test_every_public_name_is_documented(package):
    assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []
