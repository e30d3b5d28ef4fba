"""A failure list is recognized in the key casing of any language's serializer."""

import json

import pytest

RESPONSE_BUILDERS = {
    "pascal case": lambda numbers: {"BatchItemFailures": [{"ItemIdentifier": number} for number in numbers]},
    "snake case": lambda numbers: {"batch_item_failures": [{"item_identifier": number} for number in numbers]},
    "kebab case": lambda numbers: {"batch-item-failures": [{"item-identifier": number} for number in numbers]},
    "singular": lambda numbers: {"batchItemFailure": [{"itemIdentifier": number} for number in numbers]},
    "unknown identifier key": lambda numbers: {"BatchItemFailures": [{"Id": number} for number in numbers]},
    "two casings": lambda numbers: {
        "BatchItemFailures": [{"ItemIdentifier": number} for number in numbers],
        "batchItemFailures": [],
    },
    "encoded twice": lambda numbers: json.dumps({"batchItemFailures": [{"itemIdentifier": n} for n in numbers]}),
    "bare list": lambda numbers: [{"itemIdentifier": number} for number in numbers],
}


def write_one_invalid_item(consumer):
    for item in ({"id": "first"}, {"id": "second", "invalid": True}, {"id": "third"}):
        consumer.table.put(item)
    consumer.run(1)


def find_invalid_records(event):
    return [record for record in event["Records"] if "invalid" in record["dynamodb"]["NewImage"]]


@pytest.mark.parametrize("build_response", RESPONSE_BUILDERS.values(), ids=RESPONSE_BUILDERS)
def test_a_reported_record_is_parked(create_consumer, build_response):
    def handle_event(event, context):
        return build_response([record["dynamodb"]["SequenceNumber"] for record in find_invalid_records(event)])

    consumer = create_consumer(handle_event)
    write_one_invalid_item(consumer)

    assert (list(consumer.parked), consumer.metrics.total("Applied")) == (["second"], 2)


def test_per_record_results_can_be_in_pascal_case(create_consumer):
    def handle_event(event, context):
        failed = [
            {"EventID": record["eventID"], "Kind": "poison", "Type": "BadPrice"}
            for record in find_invalid_records(event)
        ]
        return {"ResilientStream": {"Failed": failed, "Untried": None}}

    consumer = create_consumer(handle_event)
    write_one_invalid_item(consumer)

    assert (consumer.parked["second"].cause.type, consumer.function.invocations) == ("BadPrice", 1)


@pytest.mark.parametrize("response", ["done", "{not json", [None, None], [{"id": 1}], {"statusCode": 200}, 7])
def test_a_response_without_a_failure_list_is_a_success(create_consumer, response):
    consumer = create_consumer(lambda event, context: response)
    write_one_invalid_item(consumer)

    assert (consumer.parked, consumer.metrics.total("Applied")) == ({}, 3)
