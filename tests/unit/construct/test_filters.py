"""A filter that matches nothing is rejected. Under LATEST_STATE, a filter on attributes selects the sink's items."""

import json
import random

import pytest
from aws_cdk import Duration
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_event_sources as sources

from resilient_stream_consumer import Delivery
from resilient_stream_runtime import record_handler
from tests.support import apps

LATEST_STATE = {"delivery": Delivery.LATEST_STATE}
NEW_IMAGE = dynamodb.StreamViewType.NEW_IMAGE


def create_stack_with_filters(*patterns, stack=None, **props):
    stack = stack or apps.create_stack()
    apps.create_consumer(stack, filters=[lambda_.FilterCriteria.filter(pattern) for pattern in patterns], **props)
    return stack


def build_new_image_pattern(**attributes):
    return {"dynamodb": {"NewImage": attributes}}


@pytest.mark.parametrize(
    ("pattern", "expected_message"),
    [
        ({"event_name": ["INSERT"]}, "Write eventName"),
        ({"eventName": ["UPDATE"]}, "one of: INSERT, MODIFY, REMOVE"),
        ({"eventName": ["INSERT", "delete"]}, 'never "delete"'),
        ({"eventName": [{"prefix": "DEL"}]}, "one of: INSERT"),
        ({"dynamodb": {"new_image": {"a": {"S": ["b"]}}}}, "Write NewImage"),
        ({"entity": ["product"]}, "Attributes are under dynamodb.Keys"),
        (build_new_image_pattern(entity=["product"]), 'Write {"entity": {"S"'),
        (build_new_image_pattern(price={"N": [5]}), 'text, such as "5"'),
        (build_new_image_pattern(price={"N": [{"numeric": [">", 5]}]}), 'text, such as "5"'),
        (build_new_image_pattern(live={"BOOL": ["true"]}), "true or false"),
        ({"dynamodb": {"Keys": {"pk": {"S": ["a"]}}}}, "no key attribute pk. It has: id"),
        ({"dynamodb": {"Keys": {"id": {"N": ["1"]}}}}, "has the type S"),
        ({"eventName": ["REMOVE"], **build_new_image_pattern(a={"S": ["b"]})}, "A REMOVE has no NewImage"),
        ({"$or": [{"eventName": ["INSERT"]}, {"eventname": ["MODIFY"]}]}, "Write eventName"),
        ({"userIdentity": {"type": ["User"]}}, "one of: Service"),
    ],
)
def test_a_pattern_that_no_record_can_match_is_rejected(pattern, expected_message):
    with pytest.raises(ValueError, match="which no stream record can match") as raised:
        create_stack_with_filters(pattern)
    assert expected_message in str(raised.value)


@pytest.mark.parametrize(
    ("patterns", "hides_deletes"),
    [
        ([{"eventName": ["INSERT", "MODIFY"]}], True),
        ([build_new_image_pattern(entity={"S": ["product"]})], True),
        ([build_new_image_pattern(address={"M": {"city": {"S": [{"prefix": "B"}]}}})], True),
        (
            [
                build_new_image_pattern(entity={"S": ["product"]}),
                {"dynamodb": {"OldImage": {"entity": {"S": ["product"]}}}},
            ],
            False,
        ),
        ([build_new_image_pattern(draft={"BOOL": [{"exists": False}]})], False),
        ([{"dynamodb": {"Keys": {"id": {"S": [{"prefix": "p"}]}}}}], False),
        ([{"userIdentity": {"type": ["Service"], "principalId": ["dynamodb.amazonaws.com"]}}], False),
    ],
)
def test_under_every_change_a_filter_that_hides_deletes_gets_a_warning(patterns, hides_deletes):
    assert (
        any("never receives" in warning for warning in apps.list_warnings(create_stack_with_filters(*patterns)))
        == hides_deletes
    )


def test_an_attribute_filter_is_rejected_without_a_relay_or_old_images():
    pattern = build_new_image_pattern(entity={"S": ["product"]})
    with pytest.raises(ValueError, match="needs the relay"):
        create_stack_with_filters(pattern, relay=False, **LATEST_STATE)
    stack = apps.create_stack()
    with pytest.raises(ValueError, match="no old images"):
        create_stack_with_filters(
            pattern, stack=stack, table=apps.create_table(stack, stream=NEW_IMAGE), **LATEST_STATE
        )


@pytest.fixture(scope="module")
def products_template():
    stack = apps.create_stack()
    apps.create_consumer(stack, filters=[apps.build_entity_filter()], **LATEST_STATE).add_resync()
    return apps.SynthesizedStack(stack).template


def select_products(table):
    return {item_id: item for item_id, item in table.items().items() if item.get("entity") == "product"}


@pytest.mark.parametrize("seed", range(10))
def test_the_sink_contains_exactly_the_matching_items(products_template, stream_consumer, stream_sink, seed):
    consumer, rng = stream_consumer(record_handler(stream_sink.apply), products_template), random.Random(seed)
    for version in range(200):
        item = {
            "id": f"i{rng.randrange(8)}",
            "n": version,
            **rng.choice([{"entity": "product"}, {"entity": "user"}, {}]),
        }
        consumer.table.delete(item) if rng.random() < 0.2 else consumer.table.put(item)
        if rng.random() < 0.05:
            stream_sink.poison(item["id"])
        if rng.random() < 0.3:
            consumer.run()
    stream_sink.restore()
    consumer.run()
    consumer.replay()
    assert (stream_sink.items, consumer.parked) == (select_products(consumer.table), {})


def test_other_entities_reach_neither_the_relay_nor_a_resync(products_template, stream_consumer, stream_sink):
    consumer = stream_consumer(record_handler(stream_sink.apply), products_template)
    consumer.table.put({"id": "user", "entity": "user"})
    consumer.run()
    assert consumer.relay_function.invocations == 0

    consumer.table.put({"id": "product", "entity": "product"})
    consumer.run()
    stream_sink.items = {"user": "written under an earlier filter"}
    assert (consumer.resync()["synced"], stream_sink.items.keys()) == (1, {"user", "product"})
    consumer.resync("user")
    assert stream_sink.items == select_products(consumer.table)


def test_the_encryption_key_encrypts_the_filters():
    stack = apps.create_stack()
    key = kms.Key(stack, "Key")
    consumer = apps.create_consumer(stack, filters=[apps.build_key_filter()], encryption_key=key)
    synthesized = apps.SynthesizedStack(stack)
    assert apps.to_text(synthesized[consumer.event_source_mapping]["KmsKeyArn"]) == synthesized.resolve_text(
        key.key_arn
    )
    assert "lambda.amazonaws.com" in json.dumps(synthesized[key]["KeyPolicy"])


def adopt_event_source(**settings):
    stack = apps.create_stack()
    table, function = apps.create_table(stack, stream=NEW_IMAGE), apps.create_function(stack)
    settings = {name: value(stack) if callable(value) else value for name, value in settings.items()}
    function.add_event_source(
        sources.DynamoEventSource(table, starting_position=lambda_.StartingPosition.LATEST, **settings)
    )
    return stack, apps.create_consumer(stack, table=table, function=function, adopt_existing_mapping=True)


def test_an_adopted_mapping_keeps_its_filters_and_their_key():
    stack, consumer = adopt_event_source(
        filters=[apps.build_key_filter()], filter_encryption=lambda stack: kms.Key(stack, "Theirs Key")
    )
    synthesized = apps.SynthesizedStack(stack)
    mapping = synthesized[consumer.event_source_mapping]
    assert (mapping["StartingPosition"], len(mapping["FilterCriteria"]["Filters"])) == ("LATEST", 1)
    assert synthesized.get_permissions(consumer.replay_function.role)["kms:Decrypt"] == {
        apps.to_text(mapping["KmsKeyArn"])
    }


def test_a_mapping_with_a_tumbling_window_is_not_adopted():
    with pytest.raises(ValueError, match="has a tumbling window"):
        adopt_event_source(tumbling_window=Duration.minutes(1))
