"""The dead-letter store's table."""

from aws_cdk import aws_dynamodb as dynamodb
from constructs import Construct

from resilient_stream_runtime import settings

from ..cdk_support.references import identify_value
from ..cdk_support.shared_state import get_shared_state
from ..validation.errors import build_validation_error
from ..validation.props import Props
from .factories import create_table


def resolve_store(scope: Construct, props: Props) -> dynamodb.ITable:
    """Reject a store that another consumer of this app owns. The replay function rejects one of any other app."""
    store = props.dead_letter_table or _create_store(scope, props)
    owners: list[tuple[Construct, dynamodb.ITable]] = get_shared_state(scope.node.root, "stores")
    for owner, owned_store in owners if props.dead_letter_table else ():
        if identify_value(owner, owned_store.table_name) == identify_value(scope, store.table_name):
            raise build_validation_error(
                scope,
                f"dead_letter_table is the store of {owner.node.path}, and each consumer would replay and delete the "
                "other's dead letters. Omit dead_letter_table, or remove that consumer.",
            )
    owners.append((scope, store))
    return store


def _create_store(scope: Construct, props: Props) -> dynamodb.Table:
    string_type, number_type = dynamodb.AttributeType.STRING, dynamodb.AttributeType.NUMBER
    partition_key = dynamodb.Attribute(name=settings.STORE_PARTITION_KEY, type=string_type)
    sort_key = dynamodb.Attribute(name=settings.STORE_SORT_KEY, type=string_type)
    store = create_table(scope, "Store", props, partition_key=partition_key, sort_key=sort_key)
    store.add_global_secondary_index(
        index_name=settings.STORE_INDEX,
        partition_key=dynamodb.Attribute(name=settings.STORE_INDEX_PARTITION_KEY, type=string_type),
        sort_key=dynamodb.Attribute(name=settings.STORE_INDEX_SORT_KEY, type=number_type),
        projection_type=dynamodb.ProjectionType.INCLUDE,
        non_key_attributes=list(settings.STORE_INDEX_ATTRIBUTES),
    )
    return store


def list_store_arns(store: dynamodb.ITable) -> tuple[str, str]:
    arn = store.table_arn
    return arn, f"{arn}/index/{settings.STORE_INDEX}"
