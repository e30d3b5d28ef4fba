"""Two conventional search sync handlers, as baselines. Both make versioned writes to the index and the cache."""

from __future__ import annotations

import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType, process_partial_response
from boto3.dynamodb.types import TypeDeserializer
from opensearchpy import ConflictError, OpenSearch, helpers

from resilient_stream_tools.testing.function import Handler
from search_sync.product import FIELDS, RETENTION_SECONDS

from .inputs import Event

PeerFactory = Callable[[OpenSearch, Any, str], Handler]
"""Creates a handler from a search client, a cache client and an index name."""

SET_UNLESS_NEWER = f"""
if (tonumber(redis.call('GETRANGE', KEYS[1], 0, 9)) or 0) <= tonumber(ARGV[1]:sub(1, 10)) then
  redis.call('SET', KEYS[1], ARGV[1], 'EX', {RETENTION_SECONDS})
end
"""


def _to_json_value(value: Any) -> object:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return sorted(value)


_encode_json = json.JSONEncoder(default=_to_json_value, ensure_ascii=False, separators=(",", ":")).encode


def create_powertools_handler(search: OpenSearch, cache: Any, index_name: str) -> Handler:
    """One request to each sink per record."""
    processor = BatchProcessor(event_type=EventType.DynamoDBStreams)
    set_unless_newer = cache.register_script(SET_UNLESS_NEWER)

    def write_record(record: Any) -> None:
        item, version = record.dynamodb.new_image, record.dynamodb.approximate_creation_date_time
        document = _encode_json({field: item[field] for field in FIELDS if field in item})
        try:
            search.index(index=index_name, id=item["id"], body=document, version=version, version_type="external_gte")
        except ConflictError:
            return
        set_unless_newer(keys=[f"{index_name}:{item['id']}"], args=[f"{version:010}{document}"])

    def handler(event: Event, context: Any) -> object:
        return process_partial_response(event=event, record_handler=write_record, processor=processor, context=context)

    return handler


def create_bulk_handler(search: OpenSearch, cache: Any, index_name: str) -> Handler:
    """One bulk request and one pipeline per batch. It validates nothing, and decodes only the fields that it needs."""
    deserialize = TypeDeserializer().deserialize
    set_unless_newer = cache.register_script(SET_UNLESS_NEWER)

    def handler(event: Event, _context: object) -> object:
        actions, pipeline = [], cache.pipeline(transaction=False)
        for record in event["Records"]:
            image, version = record["dynamodb"]["NewImage"], int(record["dynamodb"]["ApproximateCreationDateTime"])
            key = image["id"]["S"]
            document = _encode_json({field: deserialize(image[field]) for field in FIELDS if field in image})
            actions.append(
                {
                    "_index": index_name,
                    "_id": key,
                    "_version": version,
                    "_version_type": "external_gte",
                    "_source": document,
                }
            )
            set_unless_newer(keys=[f"{index_name}:{key}"], args=[f"{version:010}{document}"], client=pipeline)
        helpers.bulk(search, actions, chunk_size=len(actions), ignore_status=(409,))
        pipeline.execute()
        return {"batchItemFailures": []}

    return handler
