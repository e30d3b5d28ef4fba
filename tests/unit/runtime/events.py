"""Builds records and Lambda contexts, for tests that call a handler directly."""

from types import SimpleNamespace

from resilient_stream_tools.testing import stream_record


def build_insert(item_id, **attributes):
    return stream_record({"id": item_id}, new=attributes)


def build_remove(item_id):
    return stream_record({"id": item_id}, old={})


def build_context(get_remaining_millis=lambda: 60_000):
    return SimpleNamespace(
        get_remaining_time_in_millis=get_remaining_millis,
        function_name="consumer",
        memory_limit_in_mb=128,
        invoked_function_arn="arn:aws:lambda:us-east-1:123456789012:function:consumer",
        aws_request_id="request",
    )
