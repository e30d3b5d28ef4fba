"""Reads abandoned batches from the failure bucket and from the stream."""

from collections.abc import Iterator, Mapping

from botocore.exceptions import ClientError

from ..model.record import StreamRecord
from ..ports import ShardRange, StreamPage
from ..settings import FAILURE_OBJECT_PREFIX
from .clients import get_client, get_error_code
from .streams import iter_shards, read_page, read_range

# Lambda's payload is at most 6 MB, and escaping it into a string can double that.
MAX_OBJECT_BYTES = 32_000_000


class AwsFailureSource:
    def __init__(self, bucket: str) -> None:
        self._bucket = bucket

    def read_object(self, key: str) -> bytes | None:
        try:
            with get_client("s3").get_object(Bucket=self._bucket, Key=key)["Body"] as body:
                return bytes(body.read(MAX_OBJECT_BYTES))
        except ClientError as error:
            if get_error_code(error) == "NoSuchKey":
                return None
            raise

    def delete_object(self, key: str) -> None:
        get_client("s3").delete_object(Bucket=self._bucket, Key=key)

    def list_objects(self, modified_before: float) -> Iterator[str]:
        if not self._bucket:
            return
        paginator = get_client("s3").get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=self._bucket, Prefix=FAILURE_OBJECT_PREFIX):
            for summary in page.get("Contents", []):
                if summary["LastModified"].timestamp() < modified_before:
                    yield summary["Key"]

    def read_range(self, shard_range: ShardRange) -> tuple[list[StreamRecord], bool]:
        return read_range(get_client("dynamodbstreams"), shard_range)

    def list_shards(self, stream_arn: str) -> Mapping[str, str]:
        shards = iter_shards(get_client("dynamodbstreams"), stream_arn)
        return {shard["ShardId"]: shard.get("ParentShardId", "") for shard in shards}

    def read_page(self, stream_arn: str, shard_id: str, after: str, since: int) -> StreamPage:
        return read_page(get_client("dynamodbstreams"), stream_arn, shard_id, after, since)
