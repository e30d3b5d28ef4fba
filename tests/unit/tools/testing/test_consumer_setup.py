"""The inputs of a `ModelConsumer` (handler files, templates, environment variables) and its log output."""

import json
import os
import subprocess
import sys

import pytest
from aws_cdk import App, CfnParameter, Stack
from aws_cdk.assertions import Template

from resilient_stream_consumer import Delivery
from resilient_stream_runtime import record_handler
from resilient_stream_tools.testing import ModelConsumer, NodeHandler, default_template, stream_event, stream_record
from tests.support import apps


def test_a_consumer_needs_no_template(stream_consumer, stream_sink):
    consumer = stream_consumer(record_handler(stream_sink.apply))
    consumer.table.put({"id": "a", "n": 1})
    consumer.table.put({"id": "a", "n": 2})
    consumer.run()
    assert len(stream_sink.applied) == 2


def test_the_default_template_accepts_other_props_and_keys(stream_consumer, stream_sink):
    template = default_template(delivery=Delivery.LATEST_STATE)
    consumer = stream_consumer(record_handler(stream_sink.apply), template, keys=["pk", "sk"])
    consumer.table.put({"pk": "a", "sk": 1, "n": 1})
    consumer.table.put({"pk": "a", "sk": 1, "n": 2})
    consumer.run()
    assert stream_sink.applied == [("a|1", {"pk": "a", "sk": 1, "n": 2})]


@pytest.mark.parametrize(("deduplicates", "expected_count"), [(True, 3), (False, 6)])
def test_the_redelivering_fault_exposes_a_handler_that_does_not_deduplicate(
    create_consumer, deduplicates, expected_count
):
    event_ids = []

    @record_handler
    def handler(change):
        if not (deduplicates and change.event_id in event_ids):
            event_ids.append(change.event_id)

    consumer = create_consumer(handler)
    consumer.faults.redelivering = True
    for item_id in "abc":
        consumer.table.put({"id": item_id})
    consumer.run()
    assert len(event_ids) == expected_count


def test_a_handler_file_has_its_environment_variables_at_import_and_invocation(stream_consumer, tmp_path):
    (tmp_path / "index.py").write_text(
        "import os\nAT_IMPORT = os.environ['INDEX']\ndef handler(event, context): print(AT_IMPORT, os.environ['URL'])"
    )
    template = default_template(environment={"INDEX": "products", "URL": "real"})
    consumer = stream_consumer(tmp_path / "index.py", template, environment={"URL": "fake"})
    consumer.table.put({"id": "a"})
    consumer.run()
    assert (consumer.function.logs, "INDEX" in os.environ) == (["products fake"], False)


def test_a_template_parameter_resolves_to_its_default(stream_consumer):
    def synthesize_template(**default):
        stack = Stack(App(), "Shop")
        apps.create_consumer(stack, batch_size=CfnParameter(stack, "Size", type="Number", **default).value_as_number)
        return Template.from_stack(stack)

    batch_sizes = []
    consumer = stream_consumer(
        lambda event, context: batch_sizes.append(len(event["Records"])), synthesize_template(default=2)
    )
    for item_id in "abc":
        consumer.table.put({"id": item_id})
    consumer.run()
    assert batch_sizes == [2, 1]
    with pytest.raises(ValueError, match=r"unknown until deployment\. Give it a default: Size"):
        ModelConsumer(print, synthesize_template())


def test_a_cross_stack_table_is_resolved_under_the_recommended_feature_flags(stream_consumer, stream_sink):
    app = App(context=apps.read_recommended_flags())
    stack = Stack(app, "Shop")
    apps.create_consumer(
        stack, table=apps.create_table(Stack(app, "Data")), function=apps.create_function(Stack(app, "Compute"))
    )
    consumer = stream_consumer(record_handler(stream_sink.apply), Template.from_stack(stack), keys=["id"])
    consumer.table.put({"id": "a"})
    consumer.run()
    assert list(stream_sink.items) == ["a"]


NODE_HANDLER = """
export const handler = async (event, context) => {
  for (const record of event.Records) {
    const id = record.dynamodb.Keys.id.S;
    if (id === "throws") null.price;
    if (id === "exits") process.exit(3);
    if (id === "hangs") await new Promise(() => setInterval(() => {}, 1000));
    console.log(`applied ${id} in ${process.env.STAGE}`);
  }
};
"""


@pytest.mark.parametrize(
    ("bad_id", "cause_type"), [("throws", "TypeError"), ("exits", "Runtime.ExitError"), ("hangs", "HandlerTimeout")]
)
def test_a_real_node_handler_runs_and_its_bad_record_is_parked(create_consumer, tmp_path, bad_id, cause_type):
    (tmp_path / "index.mjs").write_text(NODE_HANDLER)
    consumer = create_consumer(NodeHandler(tmp_path / "index.mjs", hangs_after=1), environment={"STAGE": "test"})
    for item_id in (bad_id, "good"):
        consumer.table.put({"id": item_id})
    consumer.run(240)  # The relay leaves a hang running, and replay's first attempt then sees it time out.
    assert {item_id: summary.cause.type for item_id, summary in consumer.parked.items()} == {bad_id: cause_type}
    assert "applied good in test" in consumer.function.logs


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("index.js", "exports.other = 1", "exports no function named handler"),
        ("index.js", "require('missing')", "Cannot find module"),
        ("index.ts", "", "Compile it to JavaScript first"),
        ("index.py", "", "has no function named handler"),
    ],
)
def test_an_invalid_handler_file_is_rejected_with_the_cause(create_consumer, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        create_consumer(tmp_path / name)


def test_a_decorated_handler_accepts_a_record_without_optional_fields():
    record, received = stream_record({"id": "a"}, new={}), []
    for name in ("ApproximateCreationDateTime", "SizeBytes", "StreamViewType"):
        del record["dynamodb"][name]
    handler = record_handler(lambda change: received.append((change.version, change.is_ttl_expiry)))
    assert handler(stream_event(record), None) == {"batchItemFailures": []}
    assert received[0][0] > 1_700_000_000


PROJECT_TEST_MODULE = """
import pytest

@pytest.mark.parametrize("name", ["passing", "failing"])
def test_logging(stream_consumer, name):
    handler = lambda event, context: print("logged in the", name, "test")
    consumer = stream_consumer(handler, "template.json", name="Every")
    consumer.table.put({"id": "a"})
    consumer.run()
    assert name == "passing"
"""


def test_logs_are_shown_only_for_a_failed_test(tmp_path, template):
    (tmp_path / "test_project.py").write_text(PROJECT_TEST_MODULE)
    (tmp_path / "template.json").write_text(json.dumps(template))
    result = subprocess.run([sys.executable, "-m", "pytest", "-s"], cwd=tmp_path, capture_output=True, text=True)
    assert "logged in the failing test" in result.stdout
    assert "logged in the passing test" not in result.stdout + result.stderr
    assert "_aws" not in result.stdout + result.stderr
