"""New, existing and imported functions, in any runtime."""

import pytest
from aws_cdk import Duration, NestedStack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_ecr as ecr
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_

from resilient_stream_consumer import Delivery, runtime_layer
from tests.support import apps
from tests.support.configurations import CONFIGURATIONS, create_sibling_stack
from tests.support.nag_findings import list_consumer_findings

DIRECT = {"relay": False, "delivery": Delivery.LATEST_STATE}


def test_a_stack_has_one_layer_and_no_function_gets_it_twice():
    stack = apps.create_stack()
    user_function = apps.create_function(stack, layers=[runtime_layer(stack)])
    consumers = [
        apps.create_consumer(stack, "A"),
        *(apps.create_consumer(stack, id, function=user_function) for id in "BC"),
    ]
    synthesized = apps.SynthesizedStack(stack)
    [layer] = synthesized.find_by_type("Lambda::LayerVersion")
    assert [synthesized[consumer.function]["Layers"] for consumer in consumers] == 3 * [[{"Ref": layer}]]


def test_a_function_at_the_layer_limit_gets_a_warning():
    stack = apps.create_stack()
    arns = [f"arn:aws:lambda:us-east-1:111122223333:layer:l:{version}" for version in range(1, 6)]
    layers = [lambda_.LayerVersion.from_layer_version_arn(stack, arn, arn) for arn in arns]
    apps.create_consumer(stack, function=apps.create_function(stack, layers=layers))
    [warning] = apps.list_warnings(stack)
    assert "bundle that package" in warning


def test_a_non_python_function_is_unchanged():
    stack = apps.create_stack()
    function = apps.create_function(stack, runtime=lambda_.Runtime.NODEJS_24_X)
    apps.create_consumer(stack, function=function)
    synthesized = apps.SynthesizedStack(stack)
    assert not {"Layers", "Environment"} & synthesized[function].keys()
    assert synthesized.get_permissions(function.role) == {}


def test_statements_that_the_app_adds_to_the_empty_policy_reach_the_role():
    stack = apps.create_stack()
    consumer = apps.create_consumer(stack, function=apps.create_function(stack))
    consumer.function_policy.add_statements(iam.PolicyStatement(actions=["sns:Publish"], resources=["*"]))
    assert apps.SynthesizedStack(stack).get_permissions(consumer.function.role) == {"sns:Publish": {"*"}}
    assert "AwsSolutions-IAM5[Resource::*]" in dict(list_consumer_findings(stack.node.root))


def test_a_container_function_is_unchanged():
    stack = apps.create_stack()
    image = lambda_.DockerImageCode.from_ecr(ecr.Repository.from_repository_name(stack, "Images", "images"))
    function = lambda_.DockerImageFunction(stack, "Theirs", code=image)
    apps.create_consumer(stack, function=function)
    synthesized = apps.SynthesizedStack(stack)
    assert not {"Layers", "Environment"} & synthesized[function].keys()
    assert not [resource for resource in synthesized.resources.values() if resource["Type"].startswith("Custom::")]


def test_the_relay_replay_and_alarms_all_use_the_alias():
    stack = apps.create_stack()
    function = apps.create_function(stack)
    alias = function.add_alias("live")
    consumer = apps.create_consumer(stack, function=alias)
    synthesized = apps.SynthesizedStack(stack)
    assert (
        synthesized.read_settings(consumer.relay_function)[0]["function_arn"]
        == f"<{synthesized.get_logical_id(alias)}>"
    )
    assert (
        synthesized.read_settings(consumer.replay_function)[0]["consumer_arn"]
        == f"<{synthesized.get_logical_id(alias)}>"
    )
    for caller in consumer.relay_function, consumer.replay_function:
        assert synthesized.get_permissions(caller.role)["lambda:InvokeFunction"] == {
            f"<{synthesized.get_logical_id(alias)}>"
        }
    dimensions = {
        dimension["Name"]: apps.to_text(dimension["Value"])
        for dimension in synthesized[consumer.alarms["FunctionErrors"]]["Dimensions"]
    }
    assert dimensions["Resource"] == f"<{synthesized.get_logical_id(function)}>:live"


def test_an_imported_function_needs_no_role():
    stack = apps.create_stack()
    consumer = apps.create_consumer(
        stack, function=lambda_.Function.from_function_arn(stack, "Theirs", f"{apps.FUNCTION_ARN}:live")
    )
    synthesized = apps.SynthesizedStack(stack)
    assert synthesized.get_permissions(consumer.relay_function.role)["lambda:InvokeFunction"] == {
        f"{apps.FUNCTION_ARN}:live"
    }
    assert apps.list_warnings(stack) == []


def test_without_a_relay_an_imported_function_keeps_its_qualifier_and_gets_stream_permissions():
    stack = apps.create_stack()
    function = apps.import_function(stack, f"{apps.FUNCTION_ARN}:live")
    consumer = apps.create_consumer(stack, table=apps.import_table(stack), function=function, **DIRECT)
    synthesized = apps.SynthesizedStack(stack)
    mapping = synthesized[consumer.event_source_mapping]
    assert (mapping["FunctionName"], consumer.relay_function) == (f"{apps.FUNCTION_ARN}:live", None)
    assert (mapping["MaximumRetryAttempts"], mapping["BatchSize"]) == (5, 100)
    assert synthesized.get_permissions(function.role)["dynamodb:GetRecords"] == {apps.STREAM_ARN}
    assert "dynamodb:PutItem" not in synthesized.get_permissions(function.role)
    assert synthesized.get_logical_id(consumer.function_policy) in synthesized.list_dependencies(
        consumer.event_source_mapping
    )
    assert apps.list_warnings(stack) == []


@pytest.mark.parametrize(
    "props",
    [
        lambda stack: {"function": lambda_.Function.from_function_arn(stack, "Theirs", apps.FUNCTION_ARN)},
        lambda stack: {"function": apps.import_function(stack, mutable=False)},
        lambda stack: {"role": iam.Role.from_role_arn(stack, "Theirs", apps.ROLE_ARN, mutable=False)},
    ],
    ids=["no role", "immutable role", "immutable role for our function"],
)
def test_an_unknown_or_immutable_role_gets_a_warning_with_the_required_actions(props):
    stack = apps.create_stack()
    consumer = apps.create_consumer(stack, **props(stack), **DIRECT)
    [warning] = apps.list_warnings(stack)
    assert "dynamodb:GetRecords" in warning
    assert "s3:PutObject" in warning
    synthesized = apps.SynthesizedStack(stack)
    assert synthesized.get_logical_id(consumer.function_policy) not in synthesized.resources


def test_the_stack_of_the_function_gets_no_consumer_resources():
    stack = apps.create_stack()
    compute = create_sibling_stack(stack, "Compute")
    consumer = apps.create_consumer(stack, function=apps.create_function(compute))
    synthesized, compute_template = apps.SynthesizedStack(stack), apps.SynthesizedStack(compute)
    assert synthesized.get_logical_id(consumer.dead_letter_table) in synthesized.resources
    assert (
        compute_template.find_by_type("DynamoDB::Table"),
        compute_template.find_by_type("IAM::Policy"),
        compute.dependencies,
    ) == ({}, {}, [])


def test_an_existing_store_is_reused():
    stack = apps.create_stack()
    store = dynamodb.Table.from_table_name(stack, "Letters", "letters")
    consumer = apps.create_consumer(stack, table=apps.import_table(stack), dead_letter_table=store)
    synthesized = apps.SynthesizedStack(stack)
    assert synthesized.find_by_type("DynamoDB::Table") == {}
    for function in consumer.relay_function, consumer.replay_function:
        assert synthesized.read_settings(function)[0]["store"] == "letters"
        assert (
            synthesized.resolve_text(store.table_arn) in synthesized.get_permissions(function.role)["dynamodb:PutItem"]
        )


@pytest.mark.parametrize(
    ("props", "seconds"),
    [
        (lambda stack: {}, (60, 360, 300)),
        (lambda stack: {"timeout": Duration.minutes(5)}, (300, 900, 720)),
        (lambda stack: {"timeout": Duration.minutes(13)}, (780, 900, 900)),
        (lambda stack: {"function": apps.create_function(stack, timeout=None)}, (3, 303, 300)),
        (lambda stack: {"function": apps.import_function(stack)}, (900, 1200, 1200)),
        (lambda stack: {"function": apps.import_function(stack), "timeout": Duration.seconds(100)}, (100, 420, 320)),
    ],
)
def test_relay_replay_and_visibility_timeouts_exceed_the_function_timeout(props, seconds):
    stack = apps.create_stack()
    consumer = apps.create_consumer(stack, **props(stack))
    synthesized = apps.SynthesizedStack(stack)
    function = synthesized.read_settings(consumer.relay_function)[0]["function_timeout"]
    assert (
        function,
        synthesized[consumer.relay_function]["Timeout"],
        synthesized[consumer.replay_function]["Timeout"],
    ) == seconds
    assert synthesized.read_settings(consumer.replay_function)[0]["consumer_timeout"] == function
    assert seconds[-1] < synthesized[consumer.dead_letter_queue]["VisibilityTimeout"]


def test_any_construct_id_gives_a_distinct_ascii_name():
    stack = apps.create_stack()
    inner = NestedStack(stack, "Inner")
    names = [apps.create_consumer(inner, id).name for id in ('Größe "1"', 'Grüße "1"')]
    assert names == ["Shop/Inner/Gr%C3%B6%C3%9Fe%20%221%22", "Shop/Inner/Gr%C3%BC%C3%9Fe%20%221%22"]


def test_a_singleton_python_function_gets_the_layer():
    stack = apps.create_stack()
    CONFIGURATIONS["singleton_function"](stack)
    synthesized = apps.SynthesizedStack(stack)
    [function] = [
        properties
        for id, properties in synthesized.find_by_type("Lambda::Function").items()
        if id.startswith("Singleton")
    ]
    assert function["Layers"] == [{"Ref": id} for id in synthesized.find_by_type("Lambda::LayerVersion")]
