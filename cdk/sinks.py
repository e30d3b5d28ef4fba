"""Connection settings of the domain and the cache, from `ManagedSinks` or from context values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cdk.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Sinks:
    """An empty ARN means that the server needs no IAM grant. Empty `subnet_ids` means that no VPC is needed."""

    index_name: str
    adoptable_indexes: Sequence[str]
    search_url: str
    search_arn: str
    cache_url: str
    cache_cluster: bool
    cache_arn: str
    cache_user: str
    subnet_ids: Sequence[str]
    security_group_ids: Sequence[str]

    @classmethod
    def from_settings(cls, settings: Settings) -> Sinks:
        return cls(
            index_name=settings.index_name,
            adoptable_indexes=[settings.adopt_index] if settings.adopt_index else [],
            search_url=settings.search_url,
            search_arn=settings.search_arn,
            cache_url=settings.cache_url,
            cache_cluster=settings.cache_cluster == "true",
            cache_arn=settings.cache_arn,
            cache_user=settings.cache_user,
            subnet_ids=settings.subnet_ids.split(",") if settings.subnet_ids else [],
            security_group_ids=settings.security_group_ids.split(",") if settings.security_group_ids else [],
        )

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that `search_sync.clients.create_sinks` reads, except `TABLE_ARN`."""
        variables = {
            "INDEX_NAME": self.index_name,
            "SEARCH_URL": self.search_url,
            "CACHE_URL": self.cache_url,
            "CACHE_CLUSTER": str(self.cache_cluster).lower(),
            "CACHE_ARN": self.cache_arn,
            "CACHE_USER": self.cache_user,
            "ADOPT_INDEX": ",".join(self.adoptable_indexes),
        }
        return {name: value for name, value in variables.items() if value}
