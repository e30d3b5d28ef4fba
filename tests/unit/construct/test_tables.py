"""New, existing, imported and global source tables."""

import pytest
from aws_cdk import App, Environment, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_kms as kms

from tests.support import apps
from tests.support.configurations import create_sibling_stack

VIEW = dynamodb.StreamViewType


@pytest.mark.parametrize(("view_type", "expected"), [(None, "NEW_AND_OLD_IMAGES"), (VIEW.NEW_IMAGE, "NEW_IMAGE")])
@pytest.mark.parametrize(("table_class", "prop"), [(dynamodb.Table, "stream"), (dynamodb.TableV2, "dynamo_stream")])
def test_a_missing_stream_is_enabled_and_an_existing_one_is_unchanged(table_class, prop, view_type, expected):
    stack = apps.create_stack()
    data = create_sibling_stack(stack, "Data")
    table = table_class(data, "Orders", partition_key=apps.KEY, **{prop: view_type})
    apps.create_consumer(stack, table=table)
    assert apps.SynthesizedStack(data)[table]["StreamSpecification"] == {"StreamViewType": expected}


def test_an_index_can_be_added_after_the_consumer():
    stack = apps.create_stack()
    table = dynamodb.TableV2(stack, "Orders", partition_key=apps.KEY)
    apps.create_consumer(stack, table=table)
    table.add_global_secondary_index(index_name="later", partition_key=apps.KEY)
    assert len(apps.SynthesizedStack(stack)[table]["GlobalSecondaryIndexes"]) == 1


def test_an_imported_table_is_read_by_its_stream_arn():
    stack = apps.create_stack()
    consumer = apps.create_consumer(stack, table=apps.import_table(stack))
    synthesized = apps.SynthesizedStack(stack)
    assert synthesized[consumer.event_source_mapping]["EventSourceArn"] == apps.STREAM_ARN
    assert synthesized.read_settings(consumer.replay_function)[0]["table"] == apps.TABLE_ARN


def test_the_relay_replay_and_the_operator_can_decrypt_the_table():
    stack = apps.create_stack()
    key, operator = kms.Key(stack, "Key"), apps.create_role(stack, "OnCall", "ec2")
    consumer = apps.create_consumer(stack, table=apps.create_table(stack, encryption_key=key))
    consumer.grant_operate(operator)
    synthesized = apps.SynthesizedStack(stack)
    for role in consumer.relay_function.role, consumer.replay_function.role, operator:
        assert synthesized.get_permissions(role)["kms:Decrypt"] == {synthesized.resolve_text(key.key_arn)}


def test_a_third_reader_gets_a_warning_in_any_stack():
    first = apps.create_stack()
    second, table = create_sibling_stack(first, "Second"), apps.create_table(first)
    apps.create_consumer(first, "A", table=table)
    apps.create_consumer(first, "B", table=table)
    apps.create_consumer(second, "C", table=table)
    assert apps.list_warnings(first) == []
    [warning] = apps.list_warnings(second)
    assert "consumer 3 of Shop/Orders" in warning


def test_the_replica_of_a_global_table_needs_its_own_stream_arn():
    app = App()
    primary, replica_stack = (Stack(app, name, env=Environment(region=name)) for name in ("us-east-1", "eu-west-1"))
    replicas = [dynamodb.ReplicaTableProps(region="eu-west-1")]
    table = dynamodb.TableV2(primary, "Orders", partition_key=apps.KEY, table_name="orders", replicas=replicas)
    with pytest.raises(ValueError, match=r"from_table_attributes\(\.\.\., table_stream_arn"):
        apps.create_consumer(replica_stack, table=table.replica("eu-west-1"))
