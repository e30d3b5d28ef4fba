"""The manual's example handlers work as documented."""

import gzip
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from resilient_stream_runtime import Delivery
from resilient_stream_runtime.dispatch.response_parser import parse_response
from resilient_stream_runtime.model.errors import Cause
from resilient_stream_runtime.model.record import StreamRecord
from resilient_stream_runtime.ports import InvokeResponse
from resilient_stream_tools.testing import default_template, stream_event, stream_record
from tests.support.manual import read_example


@pytest.fixture(scope="module")
def template():
    return default_template(delivery=Delivery.LATEST_STATE)


@pytest.mark.parametrize("name", ["first-handler", "record-handler", "batch-handler"])
def test_each_handler_parks_a_bad_product_and_syncs_the_others(name, template, stream_consumer, stream_sink):
    namespace = {"index": stream_sink}
    exec(read_example(name), namespace)
    consumer = stream_consumer(namespace["handler"], template)
    stream_sink.poison("bad")
    for item_id in ("kettle", "bad", "deleted"):
        consumer.table.put({"id": item_id, "name": item_id, "price": 25})
    consumer.run()
    assert (set(stream_sink.items), set(consumer.parked)) == ({"kettle", "deleted"}, {"bad"})

    consumer.table.delete({"id": "deleted"})
    stream_sink.restore()
    consumer.run(seconds=300)
    assert (set(stream_sink.items), consumer.parked) == ({"kettle", "bad"}, {})


def test_the_async_handler_parks_a_bad_product_and_syncs_the_others(template, stream_consumer):
    index = {}

    def handle_request(request):
        item_id = request.url.params["id"]
        if item_id == "bad":
            return httpx.Response(400)
        index[item_id] = request.content
        return httpx.Response(200)

    namespace = {}
    exec(read_example("async-handler"), namespace)
    namespace["client"] = httpx.AsyncClient(
        base_url=namespace["client"].base_url, transport=httpx.MockTransport(handle_request)
    )
    consumer = stream_consumer(namespace["handler"], template)
    for item_id in ("bad", "kettle"):
        consumer.table.put({"id": item_id})
    consumer.run()
    assert (index, set(consumer.parked)) == ({"kettle": b'{"id":"kettle"}'}, {"bad"})


def test_the_relay_parses_the_documented_response():
    records = []
    for number, event_id in enumerate(["first", "second", "third", "fourth"], 1):
        record = stream_record({"id": event_id}, new={}) | {"eventID": event_id}
        record["dynamodb"]["SequenceNumber"] = str(10**20 + 100 * number)
        records.append(StreamRecord(record))
    results = parse_response(InvokeResponse(json.loads(read_example("answer-per-record"))), records)
    assert results == ({1: Cause("poison", "BadPrice", "the price is text")}, {2})


def test_the_assertions_of_the_json_example_pass():
    assert "assert " in read_example("to-json")
    exec(read_example("to-json"), {})


INVOCATION_SCRIPT = """
import json, sys, types
index = types.SimpleNamespace(upsert=lambda item_id, item, version: item["price"])
print(json.dumps(handler(json.load(sys.stdin), None)), flush=True)
os._exit(0)  # As when Lambda freezes the process, nothing that is still queued gets sent.
"""


def test_a_failure_is_reported_to_the_relay_and_to_sentry_without_item_data():
    envelopes = []

    class SentryRequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            envelopes.append(gzip.decompress(self.rfile.read(int(self.headers["Content-Length"]))).decode())
            self.send_response(200)
            self.end_headers()

    bad, good = stream_record({"id": "bad"}, new={"card": "4111-1111"}), stream_record({"id": "good"}, new={"price": 1})
    with HTTPServer(("127.0.0.1", 0), SentryRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            output = subprocess.check_output(
                [sys.executable, "-c", read_example("report-to-sentry") + INVOCATION_SCRIPT],
                input=json.dumps(stream_event(bad, good)),
                env={"SENTRY_DSN": f"http://key@127.0.0.1:{server.server_port}/1"},
                text=True,
            )
        finally:
            server.shutdown()

    response, reports = json.loads(output.splitlines()[-1]), "".join(envelopes)
    assert [failure["eventID"] for failure in response["resilientStream"]["failed"]] == [bad["eventID"]]
    assert '"type":"KeyError"' in reports
    assert '"item":"bad"' in reports
    assert "4111-1111" not in reports
