"""Reads the deployed configuration of a consumer."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from botocore.exceptions import ClientError

from ..settings import RELAY_VARIABLE, RelaySettings, ReplaySettings, parse_function_name, parse_settings
from .clients import get_client, get_error_code
from .streams import iter_shards

_FIRST_DEPLOYMENT_SECONDS = 600


class AwsDeployment:
    def __init__(self, settings: ReplaySettings) -> None:
        self._settings = settings
        self._created_at: float | None = None

    def read_filter_patterns(self) -> Sequence[str]:
        mapping = _describe_mapping(self._settings.mapping_id)
        if "FilterCriteriaError" in mapping:
            raise PermissionError(f"The mapping's filters cannot be read: {mapping['FilterCriteriaError']}")
        return [entry["Pattern"] for entry in mapping.get("FilterCriteria", {}).get("Filters", [])]

    def read_creation_time(self) -> float:
        """Use that of the store, which, unlike the functions, is never replaced."""
        if self._created_at is None:
            table = get_client("dynamodb").describe_table(TableName=self._settings.store)["Table"]
            self._created_at = table["CreationDateTime"].timestamp()
        return self._created_at

    def read_function_revision(self) -> str:
        # The old code runs until LastUpdateStatus changes.
        function = _describe_function(self._settings.function_arn)
        return str([function.get(name) for name in ("CodeSha256", "LastModified", "LastUpdateStatus", "Version")])

    def read_function_update_time(self) -> float | None:
        updated_at = datetime.fromisoformat(_describe_function(self._settings.function_arn)["LastModified"]).timestamp()
        # The first deployment creates the function before the mapping, and at about the same time as the store.
        mapping_modified_at = _describe_mapping(self._settings.mapping_id)["LastModified"].timestamp()
        first_deployed_at = min(mapping_modified_at, self.read_creation_time() + _FIRST_DEPLOYMENT_SECONDS)
        return updated_at if updated_at > first_deployed_at else None

    def is_relayed(self) -> bool:
        target_arn: str = _describe_mapping(self._settings.mapping_id)["FunctionArn"]
        return parse_function_name(target_arn) != parse_function_name(self._settings.function_arn)

    def read_relay_settings(self) -> RelaySettings:
        variables = _describe_function(self._settings.relay)["Environment"]["Variables"]
        return parse_settings(RelaySettings, variables[RELAY_VARIABLE])

    def read_relay_update_time(self) -> float:
        return datetime.fromisoformat(_describe_function(self._settings.relay)["LastModified"]).timestamp()

    def has_mapping(self, mapping_id: str) -> bool:
        try:
            _describe_mapping(mapping_id)
        except ClientError as error:
            if get_error_code(error) != "ResourceNotFoundException":
                raise
            return False
        return True

    def count_concurrent_batches(self) -> int:
        shards = iter_shards(get_client("dynamodbstreams", attempts=1), self._settings.stream_arn)
        open_count = sum("EndingSequenceNumber" not in shard["SequenceNumberRange"] for shard in shards)
        return open_count * int(_describe_mapping(self._settings.mapping_id).get("ParallelizationFactor", 1))


def _describe_function(name: str) -> Mapping[str, Any]:
    return get_client("lambda").get_function_configuration(FunctionName=name)


def _describe_mapping(mapping_id: str) -> Mapping[str, Any]:
    return get_client("lambda").get_event_source_mapping(UUID=mapping_id)
