"""Clients for the sinks and the table, configured by the environment variables that the stack sets."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from decimal import Decimal
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urlsplit

import boto3
from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from opensearchpy import JSONSerializer, OpenSearch, Urllib3AWSV4SignerAuth
from valkey import Connection, CredentialProvider, SSLConnection, Valkey, ValkeyCluster

from search_sync.cache import ProductCache
from search_sync.generations import Generations
from search_sync.index import SearchIndex

if TYPE_CHECKING:
    from mypy_boto3_dynamodb import DynamoDBClient

_SEARCH_TIMEOUT_SECONDS = 15
CACHE_TIMEOUT_SECONDS = 1


class CacheTokenProvider(CredentialProvider):
    """ElastiCache IAM authentication. A token expires after 15 minutes, so each new connection signs its own."""

    def __init__(self, session: boto3.Session, arn: str, user: str) -> None:
        self._session = session
        _, _, _, self._region, _, resource_type, self._cache_name = arn.split(":")
        self._user = user
        self._query = {"Action": "connect", "User": user}
        if resource_type == "serverlesscache":
            self._query["ResourceType"] = "ServerlessCache"

    def get_credentials(self) -> tuple[str, str]:
        credentials = self._session.get_credentials()
        assert credentials, "Lambda always provides credentials"
        request = AWSRequest("GET", f"https://{self._cache_name}/?{urlencode(self._query)}")
        SigV4QueryAuth(credentials.get_frozen_credentials(), "elasticache", self._region, 900).add_auth(request)
        return self._user, str(request.url).removeprefix("https://")


class _HostnameVerifyingConnection(SSLConnection):
    """valkey-py skips hostname verification by default, and its cluster client discards `ssl_check_hostname`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(ssl_check_hostname=True, **options)  # type: ignore[no-untyped-call]


class _DecimalSerializer(JSONSerializer):
    """Parse fractions as `Decimal`, because a price can exceed the precision of a float."""

    def loads(self, s: str) -> Any:
        return json.loads(s, parse_float=Decimal)


def create_sinks(settings: Mapping[str, str]) -> tuple[SearchIndex, ProductCache]:
    """Create both sinks from the environment variables in `settings`. Each connects on first use."""
    session = boto3.Session()
    index_name = settings["INDEX_NAME"]
    table_hash = hashlib.sha256(settings["TABLE_ARN"].encode()).hexdigest()[:12]
    search_client = OpenSearch(
        settings["SEARCH_URL"],
        http_auth=Urllib3AWSV4SignerAuth(session.get_credentials(), session.region_name),
        timeout=_SEARCH_TIMEOUT_SECONDS,
        # Retry once if the connection was reset while the function was frozen. The relay retries all other failures.
        max_retries=1,
        retry_on_status=(),
        serializer=_DecimalSerializer(),
    )
    adoptable_patterns = settings.get("ADOPT_INDEX", "").split(",")
    return (
        SearchIndex(search_client, Generations(search_client, index_name, table_hash, adoptable_patterns)),
        ProductCache(partial(_create_cache_client, settings, session), index_name, table_hash),
    )


def _create_cache_client(settings: Mapping[str, str], session: boto3.Session) -> Any:
    url, arn = urlsplit(settings["CACHE_URL"]), settings.get("CACHE_ARN")
    address = f"valkey://{url.hostname}:{url.port or 6379}"
    options: dict[str, Any] = {
        "connection_class": _HostnameVerifyingConnection if url.scheme in ("valkeys", "rediss") else Connection,
        "credential_provider": CacheTokenProvider(session, arn, settings["CACHE_USER"]) if arn else None,
        "socket_timeout": CACHE_TIMEOUT_SECONDS,
        "socket_connect_timeout": CACHE_TIMEOUT_SECONDS,
        "decode_responses": True,
    }
    if settings.get("CACHE_CLUSTER") == "true":
        # The client's own retries would multiply the timeout of an unresponsive node.
        return ValkeyCluster(url=address, cluster_error_retry_attempts=0, **options)
    return Valkey.from_url(address, **options)


@cache
def get_sinks() -> tuple[SearchIndex, ProductCache]:
    return create_sinks(os.environ)


@cache
def get_dynamodb_client() -> DynamoDBClient:
    return boto3.client("dynamodb")
