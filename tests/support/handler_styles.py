"""Factories that wrap `apply_change(change)` in a Lambda handler, one for each way to report a failure."""

from resilient_stream_runtime import Change, batch_handler


def create_raising_handler(apply_change):
    def handler(event, context):
        for record in event["Records"]:
            apply_change(Change(record))

    return handler


def create_reporting_handler(apply_change):
    def handler(event, context):
        for record in event["Records"]:
            try:
                apply_change(Change(record))
            except Exception:
                return {"batchItemFailures": [{"itemIdentifier": record["dynamodb"]["SequenceNumber"]}]}
        return {"batchItemFailures": []}

    return handler


def create_batch_handler(apply_change):
    @batch_handler
    def handler(changes):
        for change in changes:
            apply_change(change)
        return {}

    return handler
