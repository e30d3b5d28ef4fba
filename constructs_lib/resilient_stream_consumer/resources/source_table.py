"""The source table: creates it if required, and finds or enables its stream."""

import re
from typing import NamedTuple

from aws_cdk import Stack, Token
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_kms as kms
from constructs import Construct

from resilient_stream_runtime import Delivery

from ..cdk_support.escape_hatch import resolve_property
from ..cdk_support.shared_state import get_shared_state
from ..validation.errors import add_warning, build_validation_error
from ..validation.filter_patterns import SUPPORTED_VIEW_TYPES, TableSchema
from ..validation.props import Props
from ..validation.values import reject_props
from .factories import create_table

_CfnTable = dynamodb.CfnTable | dynamodb.CfnGlobalTable
_UNKNOWN_SCHEMA = TableSchema({}, None)


class SourceTable(NamedTuple):
    table: dynamodb.ITable
    arn: str
    stream_arn: str
    name_or_arn: str  # For API requests, in which a name refers to the caller's own account.
    encryption_key: kms.IKey | None
    schema: TableSchema


def resolve_source_table(scope: Construct, props: Props) -> SourceTable:
    table = props.table or _create_source_table(scope, props)
    if props.table:
        reject_props(scope, props, "partition_key", "sort_key", reason="with table, which defines its own keys.")
    resource = table.node.default_child
    arn = name_or_arn = table.table_arn
    if isinstance(resource, _CfnTable):
        stream_arn = _enable_stream(scope, table, resource)
        name_or_arn, schema = table.table_name, _read_schema(resource)
    else:
        stream_arn, schema = _get_imported_stream_arn(scope, table), _UNKNOWN_SCHEMA
        if not Token.is_unresolved(stream_arn):
            # The ARN of a table that is imported by name has the stack's account, even if its stream is in another.
            arn = name_or_arn = stream_arn.partition("/stream/")[0]
    _register_reader(scope, table)
    if props.delivery is Delivery.EVERY_CHANGE and schema.view_type == "NEW_IMAGE":
        add_warning(
            scope,
            "noOldImages",
            "The table's stream has the view type NEW_IMAGE, so change.old is always None and a delete has only its "
            "keys. A handler that subtracts the old image, such as a counter, needs NEW_AND_OLD_IMAGES.",
        )
    return SourceTable(table, arn, stream_arn, name_or_arn, table.encryption_key, schema)


def _create_source_table(scope: Construct, props: Props) -> dynamodb.Table:
    if not props.partition_key:
        raise build_validation_error(scope, "there is no source table. Pass table, or partition_key to create one.")
    view_type = dynamodb.StreamViewType.NEW_AND_OLD_IMAGES
    return create_table(
        scope, "Table", props, partition_key=props.partition_key, sort_key=props.sort_key, stream=view_type
    )


def _enable_stream(scope: Construct, table: dynamodb.ITable, resource: _CfnTable) -> str:
    """Enable the stream of `resource` if it has none, and return its ARN."""
    specification = resolve_property(resource, "streamSpecification")
    if not specification:
        resource.stream_specification = type(resource).StreamSpecificationProperty(
            stream_view_type=SUPPORTED_VIEW_TYPES[0]
        )
    elif isinstance(view_type := specification["streamViewType"], str) and view_type not in SUPPORTED_VIEW_TYPES:
        raise build_validation_error(
            scope,
            f"the stream of {table.node.path} has the view type {view_type}, but a consumer needs new images: "
            f"{' or '.join(SUPPORTED_VIEW_TYPES)}. Change it on the table. That creates a new stream, so let the "
            "readers of the old one catch up first.",
        )
    return resource.attr_stream_arn


def _read_schema(resource: _CfnTable) -> TableSchema:
    keys = sorted(resolve_property(resource, "keySchema"), key=lambda key: key["keyType"] != "HASH")
    names = [key["attributeName"] for key in keys]
    view_type = resolve_property(resource, "streamSpecification")["streamViewType"]
    if not all(isinstance(text, str) for text in (*names, view_type)):
        return _UNKNOWN_SCHEMA
    types = {
        str(field["attributeName"]): field["attributeType"]
        for field in resolve_property(resource, "attributeDefinitions")
    }
    return TableSchema({name: types[name] for name in names}, view_type)


def _get_imported_stream_arn(scope: Construct, table: dynamodb.ITable) -> str:
    arn = table.table_stream_arn
    # TableV2.replica() returns a wildcard pattern as the stream ARN.
    if not arn or arn.endswith("*") or not ("/stream/" in arn or Token.is_unresolved(arn)):
        raise build_validation_error(
            scope,
            f"the table {table.node.path} is imported without the ARN of its stream. Import it with "
            "Table.from_table_attributes(..., table_stream_arn=...). `aws dynamodb describe-table` prints the ARN as "
            "LatestStreamArn.",
        )
    if not Token.is_unresolved(arn):
        _validate_stream_arn(scope, table, arn)
    return arn


def _validate_stream_arn(scope: Construct, table: dynamodb.ITable, stream_arn: str) -> None:
    stream = re.fullmatch(r"(arn:[^:]+:dynamodb:([^:]+):\d{12}:table/([^/]+))/stream/[^/]+", stream_arn)
    if (
        stream is None
        or _is_known_to_differ(stream[3], table.table_name)
        or _is_known_to_differ(stream[1], table.table_arn)
    ):
        raise build_validation_error(
            scope,
            f"{stream_arn} cannot be the stream of {table.node.path}. A stream's ARN is its table's, followed by "
            "/stream/ and a label. Import the table with table_arn, and copy LatestStreamArn from `aws dynamodb "
            "describe-table`.",
        )
    if _is_known_to_differ(stream[2], Stack.of(scope).region):
        raise build_validation_error(
            scope,
            f"the stream is in {stream[2]}, but Lambda reads only streams of its own Region. Define the consumer in a "
            "stack there, or on a replica here.",
        )


def _is_known_to_differ(expected: str, actual: str) -> bool:
    return not Token.is_unresolved(actual) and expected != actual


def _register_reader(scope: Construct, table: dynamodb.ITable) -> None:
    readers = get_shared_state(table, "readers")
    readers.append(scope.node.path)
    if len(readers) > 2:
        add_warning(
            scope,
            "tooManyReaders",
            f"This is consumer {len(readers)} of {table.node.path}, but a stream allows 2 readers per shard (1 is "
            "advised for a global table) and throttles more. Let one consumer forward the changes to the others.",
        )
