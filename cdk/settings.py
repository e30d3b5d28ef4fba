"""Parsing and validation of the app's context values (`cdk deploy -c name=value`, or cdk.json)."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, fields

from constructs import Construct

_HOST = r"[A-Za-z0-9][A-Za-z0-9.-]*(:\d{1,5})?/?"
_ARN = r"arn:aws[a-z-]*:{service}:[a-z0-9-]+:\d{{12}}:{resource}"

# No URL may contain a password, which would be readable in the template.
_FORMATS = {
    "index_name": (r"[a-z][a-z0-9_-]{0,99}", "up to 100 lower-case letters, digits, - and _, starting with a letter"),
    "zones": (r"2|3", "2 or 3"),
    "adopt_index": (r"[a-z][a-z0-9_-]{0,199}", "the full name of one index, with no wildcard"),
    "search_url": (rf"https?://{_HOST}", "https://HOST[:PORT], with no user or password"),
    "search_arn": (_ARN.format(service="es", resource=r"domain/[a-z0-9-]+"), "the ARN of an OpenSearch domain"),
    "cache_url": (rf"(valkey|redis)s?://{_HOST}", "valkeys://HOST[:PORT] (valkey:// without TLS), with no password"),
    "cache_cluster": (r"true|false", "true or false"),
    "cache_arn": (
        _ARN.format(service="elasticache", resource=r"(serverlesscache|replicationgroup):[a-z0-9-]+"),
        "the ARN of a serverless cache or a replication group",
    ),
    "cache_user": (r"[a-z][a-z0-9-]*", "the id of an ElastiCache user"),
    "subnet_ids": (r"subnet-[0-9a-f]+(,subnet-[0-9a-f]+)*", "subnet ids, separated by commas"),
    "security_group_ids": (r"sg-[0-9a-f]+(,sg-[0-9a-f]+)*", "security group ids, separated by commas"),
}

_REQUIRED_WITH = {
    "adopt_index": ("search_url",),
    "search_url": ("cache_url", "index_name"),
    "cache_url": ("search_url",),
    "search_arn": ("search_url",),
    "cache_cluster": ("cache_url",),
    "cache_arn": ("cache_url", "cache_user"),
    "cache_user": ("cache_arn",),
    "subnet_ids": ("search_url", "security_group_ids"),
    "security_group_ids": ("subnet_ids",),
}


DEFAULT_INDEX_NAME = "products"  # Applies only to the stack's own servers, where it cannot conflict.


class SettingsError(ValueError):
    """A context value that the app cannot use."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See docs/reference-app.md. With `search_url` and `cache_url`, the stack creates no VPC, domain or cache."""

    index_name: str = ""
    zones: str = ""
    adopt_index: str = ""
    search_url: str = ""
    search_arn: str = ""
    cache_url: str = ""
    cache_cluster: str = ""
    cache_arn: str = ""
    cache_user: str = ""
    subnet_ids: str = ""
    security_group_ids: str = ""

    @classmethod
    def from_context(cls, scope: Construct) -> Settings:
        provided = {field.name: scope.node.try_get_context(field.name) for field in fields(cls)}
        return cls(**{name: _to_string(value) for name, value in provided.items() if value is not None})

    def __post_init__(self) -> None:
        provided = {name: value for name, value in vars(self).items() if value}
        for name, value in provided.items():
            _check_format(name, value)
        for name in provided:
            for required in _REQUIRED_WITH.get(name, ()):
                if required not in provided:
                    raise SettingsError(f"Context value {name} requires {required}: add -c {required}=...")
        if self.zones and self.search_url:
            raise SettingsError(
                f"Context value zones={self.zones} applies only to the stack's own servers. Omit it with search_url."
            )
        if self.cache_arn and not self.cache_url.startswith(("valkeys:", "rediss:")):
            raise SettingsError("Context value cache_arn requires valkeys:// in cache_url, to encrypt the IAM token.")


def _check_format(name: str, value: str) -> None:
    pattern, expected = _FORMATS[name]
    if not re.fullmatch(pattern, value):
        redacted = re.sub(r".*@", "***@", value)
        raise SettingsError(f"Context value {name} is {redacted!r}, but must be {expected}.")


def _to_string(value: object) -> str:
    """cdk.json can contain booleans and numbers, whereas the command line passes only strings."""
    return value if isinstance(value, str) else json.dumps(value)
