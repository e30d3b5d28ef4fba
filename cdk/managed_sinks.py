"""An OpenSearch domain and a Valkey cache, in a VPC with no route to the internet."""

from __future__ import annotations

from aws_cdk import Aws, Fn, RemovalPolicy
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_elasticache as elasticache
from aws_cdk import aws_opensearchservice as opensearch
from constructs import Construct

from cdk.function import OWN_INDEX_PATTERN, create_log_group
from cdk.nag import acknowledge_rules
from cdk.service_linked_roles import ServiceLinkedRoles
from cdk.sinks import Sinks

_TRIAL_CAPACITY = opensearch.CapacityConfig(
    data_nodes=2, data_node_instance_type="t3.small.search", multi_az_with_standby_enabled=False
)
_PRODUCTION_CAPACITY = opensearch.CapacityConfig(
    data_nodes=3,
    data_node_instance_type="r6g.large.search",
    master_nodes=3,
    master_node_instance_type="m6g.large.search",
    multi_az_with_standby_enabled=False,
)


def cache_access(index_name: str) -> str:
    """Return the cache user's access string: the app's keys and commands, and those of a cluster client's handshake."""
    return f"on ~{index_name}:* -@all +get +getrange +set +eval +scan +@connection +cluster|slots"


def list_adoptable_indexes(index_name: str) -> list[str]:
    """Return patterns for the app's indexes with no table hash (`-v1`) or that of a replaced table.

    Only this stack can reach its domain, so both kinds are safe to adopt.
    """
    return [f"{index_name}-v1", OWN_INDEX_PATTERN]


class ManagedSinks(Construct):
    """All data in these resources can be rebuilt from the table, so they are deleted with the stack."""

    def __init__(self, scope: Construct, id: str, *, index_name: str, zones: int) -> None:
        super().__init__(scope, id)
        self.vpc = ec2.Vpc(
            self,
            "Vpc",
            max_azs=2,
            subnet_configuration=[
                ec2.SubnetConfiguration(name="Isolated", subnet_type=ec2.SubnetType.PRIVATE_ISOLATED)
            ],
        )
        self.subnets = list(self.vpc.isolated_subnets)
        if zones == 3:
            self.subnets.append(self._add_third_subnet())
        self.vpc.add_gateway_endpoint(
            "DynamoDb",
            service=ec2.GatewayVpcEndpointAwsService.DYNAMODB,
            subnets=[ec2.SubnetSelection(subnets=self.subnets)],
        )
        self.vpc.add_flow_log(
            "FlowLog",
            destination=ec2.FlowLogDestination.to_cloud_watch_logs(create_log_group(self, "FlowLogs")),
            traffic_type=ec2.FlowLogTrafficType.REJECT,
        )
        self.client_security_group = ec2.SecurityGroup(self, "Clients", vpc=self.vpc)
        self._add_step_functions_endpoint()
        self.domain = self._add_domain(is_trial=zones == 2)
        user = self._add_cache_user(index_name)
        self.cache = self._add_cache(user)
        roles = ServiceLinkedRoles(self, "ServiceLinkedRoles")
        self.domain.node.add_dependency(roles)
        user.node.add_dependency(roles)

        self.sinks = Sinks(
            index_name=index_name,
            adoptable_indexes=list_adoptable_indexes(index_name),
            search_url=f"https://{self.domain.domain_endpoint}",
            search_arn=self.domain.domain_arn,
            cache_url=f"valkeys://{self.cache.attr_endpoint_address}:{self.cache.attr_endpoint_port}",
            cache_cluster=True,
            cache_arn=self.cache.attr_arn,
            cache_user=user.ref,
            subnet_ids=[subnet.subnet_id for subnet in self.subnets],
            security_group_ids=[self.client_security_group.security_group_id],
        )

    def _add_third_subnet(self) -> ec2.ISubnet:
        """The first two subnets fill the VPC's CIDR block and cannot be resized, so this one uses a secondary block."""
        secondary_block = ec2.CfnVPCCidrBlock(self, "SecondRange", vpc_id=self.vpc.vpc_id, cidr_block="10.1.0.0/16")
        subnet = ec2.PrivateSubnet(
            self,
            "ThirdSubnet",
            vpc_id=self.vpc.vpc_id,
            cidr_block="10.1.0.0/20",
            availability_zone=Fn.select(2, Fn.get_azs()),
            map_public_ip_on_launch=False,
        )
        subnet.node.add_dependency(secondary_block)
        return subnet

    def _create_server_security_group(self, id: str, port: ec2.Port) -> ec2.SecurityGroup:
        group = ec2.SecurityGroup(self, id, vpc=self.vpc)
        group.add_ingress_rule(self.client_security_group, port, "From the functions")
        return group

    def _add_step_functions_endpoint(self) -> None:
        # One subnet only: the endpoint is billed per zone, and only the daily sweep calls it.
        self.vpc.add_interface_endpoint(
            "StepFunctions",
            service=ec2.InterfaceVpcEndpointAwsService.STEP_FUNCTIONS,
            subnets=ec2.SubnetSelection(subnets=self.vpc.isolated_subnets[:1]),
            security_groups=[self._create_server_security_group("EndpointGroup", ec2.Port.HTTPS)],
            open=False,
        )

    def _add_domain(self, *, is_trial: bool) -> opensearch.Domain:
        domain = opensearch.Domain(
            self,
            "Domain",
            version=opensearch.EngineVersion.OPENSEARCH_2_19,
            enable_version_upgrade=True,
            capacity=_TRIAL_CAPACITY if is_trial else _PRODUCTION_CAPACITY,
            zone_awareness=opensearch.ZoneAwarenessConfig(availability_zone_count=len(self.subnets)),
            ebs=opensearch.EbsOptions(volume_size=10 if is_trial else 100, volume_type=ec2.EbsDeviceVolumeType.GP3),
            vpc=self.vpc,
            vpc_subnets=[ec2.SubnetSelection(subnets=self.subnets)],
            security_groups=[self._create_server_security_group("DomainGroup", ec2.Port.HTTPS)],
            encryption_at_rest=opensearch.EncryptionAtRestOptions(enabled=True),
            node_to_node_encryption=True,
            enforce_https=True,
            tls_security_policy=opensearch.TLSSecurityPolicy.TLS_1_2_PFS,
            # IAM authorizes only a request's path, so the body must not be able to name another index.
            advanced_options={"rest.action.multi.allow_explicit_index": "false"},
            removal_policy=RemovalPolicy.DESTROY,
        )
        acknowledge_rules(
            domain,
            OS3="A domain in a VPC cannot filter by IP address; its security group admits only the functions.",
            OS5="With no access policy, only signed requests that the caller's own IAM policy allows get through.",
        )
        if is_trial:
            acknowledge_rules(domain, OS4="Sized for a trial. The context value zones=3 adds dedicated managers.")
        for log_type in ("SEARCH_SLOW_LOGS", "INDEX_SLOW_LOGS"):
            acknowledge_rules(
                domain, **{f"OS9[LogExport::{log_type}]": "Slow logs would copy queries and documents to the logs."}
            )
        return domain

    def _add_cache_user(self, index_name: str) -> elasticache.CfnUser:
        return elasticache.CfnUser(
            self,
            "CacheUser",
            engine="valkey",
            user_id=_build_unique_name(),
            user_name=_build_unique_name(),  # IAM authentication requires it to equal `user_id`.
            authentication_mode={"Type": "iam"},
            access_string=cache_access(index_name),
        )

    def _add_cache(self, user: elasticache.CfnUser) -> elasticache.CfnServerlessCache:
        # A Valkey user group without a default user rejects unauthenticated connections.
        user_group = elasticache.CfnUserGroup(
            self, "CacheUsers", engine="valkey", user_group_id=_build_unique_name(), user_ids=[user.ref]
        )
        security_group = self._create_server_security_group("CacheGroup", ec2.Port.tcp_range(6379, 6380))
        # A serverless cache is always encrypted, in transit and at rest. It listens on both ports.
        return elasticache.CfnServerlessCache(
            self,
            "Cache",
            serverless_cache_name=_build_unique_name(),
            engine="valkey",
            major_engine_version="8",
            user_group_id=user_group.ref,
            # Two subnets even with three zones: changing the subnets would replace the cache.
            subnet_ids=[subnet.subnet_id for subnet in self.vpc.isolated_subnets],
            security_group_ids=[security_group.security_group_id],
            # Limits the cost. Every key has a TTL, so a full cache evicts keys instead of rejecting writes.
            cache_usage_limits={"dataStorage": {"maximum": 1, "unit": "GB"}},
        )


def _build_unique_name() -> str:
    """ElastiCache does not generate names, and requires short lowercase ones. The suffix comes from the stack id."""
    return "search-sync-" + Fn.select(4, Fn.split("-", Fn.select(2, Fn.split("/", Aws.STACK_ID))))
