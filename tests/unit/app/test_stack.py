"""The templates that app.py synthesizes."""

import ipaddress
import itertools
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import cfnlint.api
import pytest
from aws_cdk import App
from cdk_nag import AwsSolutionsChecks

from cdk.settings import Settings, SettingsError
from cdk.stack import SearchSyncStack
from local.install import PROJECT_ROOT
from search_sync import observability
from tests.support.manual import read_example

CONTEXT = json.loads((PROJECT_ROOT / "cdk.json").read_text())["context"]


class Synthesis:
    def __init__(self, directory, **context):
        app = App(outdir=str(directory), context=CONTEXT | context)
        SearchSyncStack(app, "SearchSync", settings=Settings.from_context(app))
        self.template = app.synth().get_stack_by_name("SearchSync").template
        self.findings = [violation.rule_name for violation in AwsSolutionsChecks().validate_scope(app).violations]
        self.directory = Path(directory)

    def get_resources(self, resource_type):
        return {
            name: resource
            for name, resource in self.template["Resources"].items()
            if resource["Type"] == f"AWS::{resource_type}"
        }

    def list_properties(self, resource_type):
        return [resource.get("Properties", {}) for resource in self.get_resources(resource_type).values()]

    def get_properties(self, resource_type):
        (properties,) = self.list_properties(resource_type)
        return properties

    def get_function(self, module):
        return next(
            function
            for function in self.list_properties("Lambda::Function")
            if function["Handler"] == f"search_sync.{module}.handler"
        )

    def get_grants(self, module):
        """Return the resources that the role of `module`'s function is granted, by action."""
        role = {"Ref": self.get_function(module)["Role"]["Fn::GetAtt"][0]}
        grants = {}
        for policy in self.list_properties("IAM::Policy"):
            for statement in policy["PolicyDocument"]["Statement"] if role in policy["Roles"] else ():
                for action in to_list(statement["Action"]):
                    grants.setdefault(action, []).extend(to_list(statement["Resource"]))
        return grants


def to_list(value):
    return value if isinstance(value, list) else [value]


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return Synthesis(tmp_path_factory.mktemp("default"))


@pytest.fixture(scope="module")
def existing(tmp_path_factory):
    """Synthesized with the manual's example for an existing domain and cache."""
    command = read_example("deploy-on-existing-servers")
    context = dict(word.split("=") for word in shlex.split(command) if "=" in word)
    return Synthesis(tmp_path_factory.mktemp("existing"), **context)


@pytest.fixture(scope="module")
def three_zones(tmp_path_factory):
    return Synthesis(tmp_path_factory.mktemp("three_zones"), zones=3)


@pytest.mark.parametrize("name", ["default", "existing", "three_zones"])
def test_cdk_nag_and_cfn_lint_report_no_findings(request, name):
    synthesis = request.getfixturevalue(name)

    assert synthesis.findings == []
    # W3005 is a DependsOn that a reference already implies, which CDK writes for every function.
    assert [match for match in cfnlint.api.lint(json.dumps(synthesis.template)) if match.rule.id != "W3005"] == []


def test_vpc_egress_is_limited_to_dynamodb_and_step_functions(default):
    assert default.list_properties("EC2::NatGateway") == default.list_properties("EC2::InternetGateway") == []
    services = {endpoint["ServiceName"]["Fn::Join"][1][-1] for endpoint in default.list_properties("EC2::VPCEndpoint")}
    assert services == {".dynamodb", ".states"}
    for module in ("sync", "sweep", "api", "deploy"):
        assert len(default.get_function(module)["VpcConfig"]["SubnetIds"]) == 2
    assert sum("VpcConfig" in function for function in default.list_properties("Lambda::Function")) == 4


def test_only_the_functions_can_reach_the_servers(default):
    (clients,) = default.get_function("sync")["VpcConfig"]["SecurityGroupIds"]

    assert not any("SecurityGroupIngress" in group for group in default.list_properties("EC2::SecurityGroup"))
    rules = [
        (ingress["SourceSecurityGroupId"], ingress["ToPort"])
        for ingress in default.list_properties("EC2::SecurityGroupIngress")
    ]
    assert rules == [(clients, 443), (clients, 443), (clients, 6380)]


def test_both_servers_and_the_endpoint_require_iam_and_tls(default):
    domain, user = default.get_properties("OpenSearchService::Domain"), default.get_properties("ElastiCache::User")
    variables = default.get_function("sync")["Environment"]["Variables"]

    assert domain["DomainEndpointOptions"]["EnforceHTTPS"]
    assert "AccessPolicies" not in domain
    assert user["AuthenticationMode"] == {"Type": "iam"}
    assert user["UserId"] == user["UserName"]
    assert variables["CACHE_URL"]["Fn::Join"][1][0] == "valkeys://"
    for module in ("sync", "sweep", "api", "deploy"):
        assert len(default.get_grants(module)["elasticache:Connect"]) == 2
    assert default.get_properties("Lambda::Url")["AuthType"] == "AWS_IAM"


def test_the_endpoint_can_only_read_the_table_and_the_index(existing):
    grants = existing.get_grants("api")

    assert {action for action in grants if action.startswith(("es:", "dynamodb:"))} == {
        "dynamodb:GetItem",
        "es:ESHttpPost",
    }
    assert grants["es:ESHttpPost"] == ["arn:aws:es:us-east-1:123456789012:domain/shop/search-sync-*/_search"]


def test_on_an_existing_domain_the_functions_may_change_only_the_apps_indexes(existing):
    for module in ("sync", "sweep", "api", "deploy"):
        grants = existing.get_grants(module)
        changed = [path for method in ("Put", "Post", "Delete") for path in grants.get(f"es:ESHttp{method}", [])]

        assert changed
        assert all(":domain/shop/search-sync-*" in path for path in changed)


def test_on_the_stacks_own_domain_the_functions_may_change_only_the_apps_indexes(default):
    for module in ("sync", "sweep", "api", "deploy"):
        grants = default.get_grants(module)
        resources = [arn for method in ("Put", "Post", "Delete") for arn in grants.get(f"es:ESHttp{method}", [])]
        indexes = {arn["Fn::Join"][1][-1].split("/")[1] for arn in resources}

        assert "search-sync-*" in indexes
        assert indexes <= {"search-sync-*", "products-v1"}


def test_the_provider_of_the_service_linked_roles_has_all_its_permissions_from_its_creation(default):
    resources = default.template["Resources"]
    calls = [resource["Properties"] for resource in resources.values() if resource["Type"] == "Custom::AWS"]
    (provider,) = {call["ServiceToken"]["Fn::GetAtt"][0] for call in calls}
    role = resources[provider]["Properties"]["Role"]["Fn::GetAtt"][0]
    (policy,) = resources[role]["Properties"]["Policies"]
    granted = {
        action: to_list(statement["Resource"])
        for statement in policy["PolicyDocument"]["Statement"]
        for action in to_list(statement["Action"])
    }

    assert not [attached for attached in default.list_properties("IAM::Policy") if {"Ref": role} in attached["Roles"]]
    assert len(granted["iam:CreateServiceLinkedRole"]) == 3
    assert len(granted["lambda:InvokeFunction"]) == 1


def test_the_stateful_resources_keep_their_logical_ids(default):
    resource_types = (
        "DynamoDB::Table",
        "OpenSearchService::Domain",
        "ElastiCache::ServerlessCache",
        "EC2::VPC",
        "KMS::Key",
    )

    assert {name for resource_type in resource_types for name in default.get_resources(resource_type)} == {
        "SinksDomainF69F5F20",
        "ConsumerStore901FDAC3",
        "SinksCache4149C71D",
        "AlertsKey9E1197AF",
        "Products229621C6",
        "SinksVpc0F3CE8C9",
    }


def test_the_servers_wait_for_their_service_linked_roles_to_propagate(default):
    calls = {
        name: resource for name, resource in default.template["Resources"].items() if resource["Type"] == "Custom::AWS"
    }
    roles = {name for name, call in calls.items() if "CreateServiceLinkedRole" in json.dumps(call["Properties"])}
    (name,) = calls.keys() - roles
    provider = default.template["Resources"][calls[name]["Properties"]["ServiceToken"]["Fn::GetAtt"][0]]
    (code,) = (
        function["Code"]["ZipFile"]
        for function in default.list_properties("Lambda::Function")
        if "ZipFile" in function["Code"]
    )
    scope = {}
    exec(code, scope)
    with mock.patch("time.sleep") as sleep:
        scope["handler"]({}, None)

    assert len(roles) == 3
    assert roles <= set(calls[name]["DependsOn"])
    assert 30 <= sleep.call_args.args[0] < provider["Properties"]["Timeout"]
    for resource_type in ("OpenSearchService::Domain", "ElastiCache::User"):
        (resource,) = default.get_resources(resource_type).values()
        assert name in resource["DependsOn"]


def test_the_deployment_trigger_depends_on_the_servers_and_the_network(default):
    (trigger,) = (
        resource for resource in default.template["Resources"].values() if resource["Type"] == "Custom::Trigger"
    )

    servers = ("OpenSearchService::Domain", "ElastiCache::ServerlessCache")
    for resource_type in (*servers, "EC2::VPCEndpoint", "EC2::SecurityGroupIngress"):
        assert default.get_resources(resource_type).keys() <= set(trigger["DependsOn"])


def test_three_zones_add_to_the_default_network_and_replace_nothing(default, three_zones):
    cluster = three_zones.get_properties("OpenSearchService::Domain")["ClusterConfig"]
    ranges = [ipaddress.ip_network(subnet["CidrBlock"]) for subnet in three_zones.list_properties("EC2::Subnet")]
    (gateway,) = (
        endpoint for endpoint in three_zones.list_properties("EC2::VPCEndpoint") if "RouteTableIds" in endpoint
    )

    assert (cluster["InstanceCount"], cluster["DedicatedMasterCount"]) == (3, 3)
    assert len({json.dumps(subnet["AvailabilityZone"]) for subnet in three_zones.list_properties("EC2::Subnet")}) == 3
    assert len(three_zones.get_properties("OpenSearchService::Domain")["VPCOptions"]["SubnetIds"]) == 3
    assert len(three_zones.get_function("sync")["VpcConfig"]["SubnetIds"]) == len(gateway["RouteTableIds"]) == 3
    assert not any(first.overlaps(second) for first, second in itertools.combinations(ranges, 2))
    assert ranges[2].subnet_of(ipaddress.ip_network(three_zones.get_properties("EC2::VPCCidrBlock")["CidrBlock"]))
    assert default.get_resources("OpenSearchService::Domain").keys() <= three_zones.template["Resources"].keys()
    for resource_type in ("EC2::VPC", "EC2::Subnet", "ElastiCache::ServerlessCache"):
        assert default.get_resources(resource_type).items() <= three_zones.get_resources(resource_type).items()


def test_every_alarm_notifies_a_topic_whose_policy_and_key_allow_cloudwatch(default):
    (topic,) = default.get_resources("SNS::Topic")

    def list_cloudwatch_actions(policy):
        statements = (statement for statement in policy["Statement"] if statement["Effect"] == "Allow")
        cloudwatch_statements = (
            statement for statement in statements if statement["Principal"] == {"Service": "cloudwatch.amazonaws.com"}
        )
        return {action for statement in cloudwatch_statements for action in to_list(statement["Action"])}

    assert {json.dumps(alarm["AlarmActions"]) for alarm in default.list_properties("CloudWatch::Alarm")} == {
        f'[{{"Ref": "{topic}"}}]'
    }
    assert list_cloudwatch_actions(default.get_properties("SNS::TopicPolicy")["PolicyDocument"]) == {"sns:Publish"}
    assert list_cloudwatch_actions(default.get_properties("KMS::Key")["KeyPolicy"]) == {
        "kms:Decrypt",
        "kms:GenerateDataKey*",
    }


def test_the_index_created_metric_starts_a_full_resync(default, capsys):
    observability.emit_count(observability.INDEX_CREATED, 1, "products")
    line = json.loads(capsys.readouterr().out)
    (directive,) = line["_aws"]["CloudWatchMetrics"]
    emitted_metric = {
        "Namespace": directive["Namespace"],
        "MetricName": directive["Metrics"][0]["Name"],
        "Dimensions": [{"Name": name, "Value": line[name]} for name in directive["Dimensions"][0]],
    }

    alarms = default.get_resources("CloudWatch::Alarm")
    (alarm,) = (name for name, alarm in alarms.items() if emitted_metric.items() <= alarm["Properties"].items())
    (rule,) = (
        candidate
        for candidate in default.list_properties("Events::Rule")
        if "resources" in candidate.get("EventPattern", ())
    )
    (machine,) = default.get_resources("StepFunctions::StateMachine")
    assert rule["EventPattern"]["resources"] == [{"Fn::GetAtt": [alarm, "Arn"]}]
    assert [(target["Arn"], target["Input"]) for target in rule["Targets"]] == [({"Ref": machine}, "{}")]


def test_destroy_retains_only_storage_resources(default):
    retained = [
        resource
        for resource in default.template["Resources"].values()
        if resource.get("DeletionPolicy", "Delete") != "Delete"
    ]

    assert {resource["Type"].split("::")[1] for resource in retained} == {"DynamoDB", "S3", "SQS", "Logs"}
    assert {table["BillingMode"] for table in default.list_properties("DynamoDB::Table")} == {"PAY_PER_REQUEST"}


def test_existing_servers_create_no_vpc_domain_or_cache(existing):
    resource_types = {resource["Type"].split("::")[1] for resource in existing.template["Resources"].values()}

    assert not resource_types & {"EC2", "OpenSearchService", "ElastiCache"}
    assert existing.get_function("sync")["VpcConfig"] == {
        "SubnetIds": ["subnet-0123abcd", "subnet-4567abcd"],
        "SecurityGroupIds": ["sg-0123abcd"],
    }


def test_the_assets_contain_only_the_handlers_and_libraries_for_lambdas_platform(default):
    code = default.directory / f"asset.{default.get_function('sync')['Code']['S3Key'].removesuffix('.zip')}"
    (libraries,) = (path.parent for path in default.directory.glob("asset.*/python/opensearchpy"))

    assert {path.relative_to(code) for path in code.rglob("*.*")} == {
        path.relative_to(PROJECT_ROOT / "lambda") for path in (PROJECT_ROOT / "lambda/search_sync").glob("*.py")
    }
    assert {path.name.partition(".")[2] for path in libraries.rglob("*.cpython-*.so")} == {
        "cpython-314-aarch64-linux-gnu.so"
    }


URLS = {"search_url": "https://search.example", "cache_url": "valkeys://cache.example", "index_name": "shop"}
IAM = {"cache_arn": "arn:aws:elasticache:us-east-1:123456789012:serverlesscache:shop", "cache_user": "app"}


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"search_url": "https://search.example"}, "search_url requires cache_url"),
        ({"cache_cluster": True}, "cache_cluster requires cache_url"),
        (URLS | {"search_url": "search.example"}, "must be https://HOST"),
        (URLS | {"cache_url": "valkeys://user:pass/word@cache.example"}, r"is '\*\*\*@cache.example'.*no password"),
        (URLS | {"cache_cluster": "yes"}, "is 'yes', but must be true or false"),
        (URLS | {"subnet_ids": "subnet-01"}, "requires security_group_ids"),
        ({"index_name": "Products*"}, "lower-case"),
        (URLS | {"index_name": ""}, "search_url requires index_name"),
        (URLS | IAM | {"cache_url": "valkey://cache.example"}, "requires valkeys://"),
        (URLS | {"adopt_index": "shop-*"}, "no wildcard"),
        (URLS | {"zones": 3}, "zones=3 applies only .* Omit it"),
        ({"zones": 4}, "must be 2 or 3"),
    ],
)
def test_an_invalid_context_value_raises_a_descriptive_error(context, message):
    with pytest.raises(SettingsError, match=message):
        Settings.from_context(App(context=context))


def test_an_invalid_context_value_exits_the_app_without_a_traceback():
    environment = os.environ | {"CDK_CONTEXT_JSON": '{"cache_cluster": "yes"}'}

    result = subprocess.run(
        [sys.executable, "app.py"], cwd=PROJECT_ROOT, env=environment, capture_output=True, text=True
    )

    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Context value cache_cluster is 'yes', but must be")
    assert "Traceback" not in result.stderr


def test_the_functions_bundle_the_versions_that_the_tests_use():
    bundled = {line for line in (PROJECT_ROOT / "lambda/requirements.txt").read_text().splitlines() if line[0] != "#"}
    assert bundled <= set((PROJECT_ROOT / "requirements-dev.txt").read_text().splitlines())
