"""The kit runs a handler with the settings of each form of `resilient-stream template`."""

import pytest

from resilient_stream_consumer.template import write_template
from tests.support.manual import read_example

COMMON_OPTIONS = [
    *("--timeout", "7", "--batch-size", "2", "--start-time", "2026-03-01T12:00:00Z"),
    *("--filters", '{"dynamodb": {"Keys": {"id": {"S": [{"prefix": "o"}]}}}}'),
]
OPTIONS_BY_FORM = {
    "zip": [],
    "inline": ["--inline"],
    "fragment": ["--fragment", "--stream", "Orders", "--function", "Billing", "--alarm-topic", "Pager"],
}
NODE_HANDLER = """
export const handler = async (event) => event.Records.forEach((record) => record.dynamodb.NewImage.total.N);
"""


@pytest.fixture(scope="module", params=OPTIONS_BY_FORM)
def template_path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param) / "consumer.json"
    write_template([*COMMON_OPTIONS, *OPTIONS_BY_FORM[request.param], "--output", str(path)])
    return path


def test_a_python_handler_runs_with_the_templates_settings_and_alarms(template_path, stream_consumer, stream_sink):
    event_sizes = []

    def handler(event, context):
        event_sizes.append(len(event["Records"]))
        for record in event["Records"]:
            stream_sink.upsert(record["dynamodb"]["Keys"]["id"]["S"], True)

    consumer = stream_consumer(handler, template_path, keys=["id"])
    stream_sink.poison("o1")
    for item_id in ("o1", "o2", "o3", "o4", "filtered"):
        consumer.table.put({"id": item_id})
    consumer.run(seconds=300)

    assert (list(consumer.parked), sorted(stream_sink.items)) == (["o1"], ["o2", "o3", "o4"])
    assert (consumer.function.timeout, max(event_sizes)) == (7, 2)
    assert "Backlog" in consumer.fired_alarms()
    stream_sink.restore()
    assert consumer.replay() == {"o1": "healed"}


def test_the_manuals_example_runs_a_node_handler(template_path, stream_consumer, monkeypatch):
    monkeypatch.chdir(template_path.parent)
    template_path.with_name("orders.mjs").write_text(NODE_HANDLER)
    namespace = {}
    exec(read_example("test-generated"), namespace)
    namespace["test_an_order_without_a_total_is_parked"](stream_consumer)
