"""Each example passes its own test and works when deployed, from an installed wheel and outside the checkout."""

import json
import shutil
import signal
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from aws_cdk import App, NestedStack, Stack
from aws_cdk import aws_lambda as lambda_
from opensearchpy import OpenSearch

from local.any_app import DeployedApp
from local.install import PROJECT_ROOT, run_subprocess
from local.server import wait_until
from resilient_stream_runtime.model.values import decode_image, encode_image
from resilient_stream_tools.testing import stream_event, stream_record
from tests.support import apps
from tests.support.manual import read_example, resolve_make_command

pytestmark = pytest.mark.xdist_group("installed_package")

EXAMPLE_NAMES = sorted(path.parent.name for path in PROJECT_ROOT.glob("examples/*/app.py"))


@pytest.fixture
def copy_example(tmp_path):
    return lambda name: shutil.copytree(PROJECT_ROOT / "examples" / name, tmp_path / name)


class DeployedExample(DeployedApp):
    def __init__(self, emulator, python, directory, **context):
        super().__init__(emulator, directory, command=f"'{python}' app.py", context=context)
        [self.consumer] = self.consumers.values()
        self.dynamodb = emulator.get_client("dynamodb")

    def write_and_poll(self, *items):
        for item in items:
            self.dynamodb.put_item(TableName=self.consumer.settings.table, Item=encode_image(item))
        self.consumer.poll()

    def count_dead_letters_by_item(self):
        return {summary.item_id: summary.letters for summary in self.consumer.list_summaries()}


@pytest.fixture
def deploy_example(emulator, wheel_python, copy_example):
    return lambda name, **context: DeployedExample(emulator, wheel_python, copy_example(name), **context)


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_each_example_passes_its_own_test_and_has_a_deployment_test(name, wheel_python, copy_example):
    assert " passed" in run_subprocess(wheel_python, "-m", "pytest", "-q", cwd=copy_example(name))
    assert f"test_{name}" in globals()
    assert f"({name}/app.py)" in (PROJECT_ROOT / "examples/README.md").read_text()


def test_outbox(deploy_example, emulator):
    app, sqs = deploy_example("outbox"), emulator.get_client("sqs")
    queue = sqs.create_queue(QueueName="subscriber.fifo", Attributes={"FifoQueue": "true"})["QueueUrl"]
    queue_arn = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    allow_send_policy = {
        "Statement": [{"Effect": "Allow", "Principal": "*", "Action": "sqs:SendMessage", "Resource": queue_arn}]
    }
    sqs.set_queue_attributes(QueueUrl=queue, Attributes={"Policy": json.dumps(allow_send_policy)})
    emulator.get_client("sns").subscribe(
        TopicArn=app.outputs["Outbox"]["TopicArn"],
        Protocol="sqs",
        Endpoint=queue_arn,
        Attributes={"RawMessageDelivery": "true"},
    )
    app.write_and_poll({"order": "bad", "number": 1}, {"order": "bad", "number": 2, "type": "Paid"})
    app.write_and_poll(*({"order": "a", "number": number, "type": "LineAdded"} for number in range(3)))

    numbers = []
    while messages := sqs.receive_message(QueueUrl=queue).get("Messages"):
        numbers.append(json.loads(messages[0]["Body"])["number"])
        sqs.delete_message(QueueUrl=queue, ReceiptHandle=messages[0]["ReceiptHandle"])
    assert (numbers, app.count_dead_letters_by_item()) == ([0, 1, 2], {"bad": 2})


def test_counter(deploy_example):
    app = deploy_example("counter")
    app.write_and_poll({"id": "1", "customer": "a", "amount": 30}, {"id": "1", "customer": "a", "amount": 25})
    event = stream_event(stream_record({"id": "2"}, new={"customer": "a", "amount": 100}))
    for _ in range(2):
        assert app.consumer.invoke(app.consumer.settings.function_arn, event).payload == {"batchItemFailures": []}
    total = app.dynamodb.get_item(TableName=app.outputs["Counter"]["TotalsTable"], Key={"id": {"S": "customer#a"}})
    assert (decode_image(total["Item"])["amount"], app.count_dead_letters_by_item()) == (125, {})


def test_single_table(deploy_example, search_server):
    app, search = deploy_example("single_table", search_url=search_server.url), OpenSearch(search_server.url)

    def search_documents():
        search.indices.refresh(index="catalog")
        return [hit["_source"] for hit in search.search(index="catalog")["hits"]["hits"]]

    product = {"pk": "PRODUCT#1", "sk": "PRODUCT", "entity": "product", "name": "Kettle"}
    app.write_and_poll(product, {"pk": "PRODUCT#1", "sk": "REVIEW#1", "entity": "review", "text": "Boils fast"})
    app.write_and_poll({"pk": "USER#1", "sk": "PROFILE", "entity": "user"})
    assert search_documents() == [{"key": "PRODUCT#1", "name": "Kettle", "reviews": ["Boils fast"]}]
    assert app.consumer.resync()["synced"] == 2
    app.write_and_poll(product | {"entity": "draft"})
    assert (search_documents(), app.count_dead_letters_by_item()) == ([], {})


def test_node_adopted(deploy_example):
    app = deploy_example("node_adopted")
    app.write_and_poll({"id": "bad"}, {"id": "good", "status": "paid"})
    assert (len(app.mappings), app.consumer.settings.batch_size, app.count_dead_letters_by_item()) == (
        1,
        50,
        {"bad": 1},
    )
    assert app.consumer.has_function_logged('{"order":"good","status":"PAID"}')


def test_async_webhooks(deploy_example):
    received = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            app = deploy_example("async_webhooks", webhook_url=f"http://127.0.0.1:{server.server_port}")
            app.write_and_poll(
                {"id": "bad", "name": "Teapot", "price": "free"}, {"id": "p1", "name": "Kettle", "price": 25}
            )
        finally:
            server.shutdown()
    assert (received, app.count_dead_letters_by_item()) == (
        [{"id": "p1", "product": {"name": "Kettle", "price": "25"}}],
        {"bad": 1},
    )


def test_a_consumer_in_a_nested_stack_is_replayed_and_its_private_package_is_kept(emulator, tmp_path):
    """The parent stack has no outputs, and its name differs from its construct id. The package is on no index."""
    with zipfile.ZipFile(tmp_path / "pricing-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pricing.py", "def handler(event, context): raise ValueError('private build')")
        wheel.writestr("pricing-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: pricing\nVersion: 1.0\n")
        wheel.writestr("pricing-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("pricing-1.0.dist-info/RECORD", "")
    (tmp_path / "requirements.txt").write_text("--no-index\n./pricing-1.0-py3-none-any.whl")
    stack = Stack(App(outdir=str(tmp_path / "out")), "Parent", stack_name="nested-parent")
    code = lambda_.Code.from_inline("from pricing import handler")
    apps.create_consumer(NestedStack(stack, "Child"), code=code, requirements=tmp_path / "requirements.txt")

    app = DeployedApp(emulator, tmp_path, command=Path(stack.node.root.synth().directory))

    [consumer] = app.consumers.values()
    assert (app.mappings, consumer.stack) == ([consumer], "nested-parent")
    emulator.get_client("dynamodb").put_item(TableName=consumer.settings.table, Item=encode_image({"id": "bad"}))
    consumer.poll()
    [summary] = consumer.list_summaries()
    assert summary.cause.message == "private build"
    consumer.replay()
    assert consumer.list_summaries()[0].attempts > summary.attempts


def test_make_local_deploys_a_user_app_and_polls_its_stream(tmp_path):
    log_path = tmp_path / "output"
    command = resolve_make_command(read_example("run-an-example-locally"))
    with (
        log_path.open("w") as output,
        subprocess.Popen(command, cwd=PROJECT_ROOT, stdout=output, stderr=output) as process,
    ):
        try:
            wait_until(
                lambda: "logs are in" in log_path.read_text() or process.poll() is not None, "the deployment", 300
            )
            _, format_shell_exports, commands, _ = log_path.read_text().split("\n\n")[-4:]
            table = commands.split()[4]
            put_item = f"boto3.client('dynamodb').put_item(TableName='{table}', Item=dict(id=dict(S='bad')))"

            def run_in_shell(line):
                return subprocess.run(
                    ["sh", "-c", f"{format_shell_exports}\n{line}"], capture_output=True, text=True
                ).stdout

            run_in_shell(f'python -c "import boto3; {put_item}"')
            wait_until(lambda: "bad" in run_in_shell("resilient-stream list"), "the bad order to be parked")
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGINT, log_path.read_text()
