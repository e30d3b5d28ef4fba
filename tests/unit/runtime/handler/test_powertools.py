import json
from types import SimpleNamespace

import pytest
from aws_lambda_powertools import Tracer
from aws_xray_sdk.core import AWSXRayRecorder

from resilient_stream_tools.testing import stream_event
from tests.support.manual import read_example

from ..events import build_context, build_insert

CARD = "4111-1111-1111-1111"


@pytest.fixture
def xray_capture(monkeypatch):
    """The recorder of an enabled tracer, and the documents that it would send to X-Ray."""
    monkeypatch.setattr("aws_xray_sdk.global_sdk_config._SDKConfig__SDK_ENABLED", True, raising=False)
    monkeypatch.setattr(Tracer, "_config", dict(Tracer._default_config))
    monkeypatch.setattr(Tracer, "_is_tracer_disabled", staticmethod(lambda: False))
    documents, recorder = [], AWSXRayRecorder()
    recorder.configure(
        sampling=False, emitter=SimpleNamespace(send_entity=lambda entity: documents.append(entity.serialize()))
    )
    Tracer(provider=recorder, auto_patch=False)  # Every later `Tracer()` inherits these settings.
    return recorder, documents


def test_failure_message_is_in_the_response_but_not_in_traces_or_logs(xray_capture, capsys):
    recorder, documents = xray_capture
    namespace = {"index": SimpleNamespace(upsert=lambda _id, item, version: int(item["card"]))}
    exec(read_example("trace-with-powertools"), namespace)
    handler = namespace["handler"]

    with recorder.in_segment("function"):
        response = handler(stream_event(build_insert("p", card=CARD)), build_context())
    print(response)

    log = capsys.readouterr().out
    assert json.loads(log.splitlines()[0])["function_request_id"] == "request"
    assert "ValueError" in "".join(documents)
    assert CARD not in "".join(documents) + log
    assert CARD in json.dumps(response)
