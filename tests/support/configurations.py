"""Configurations of the construct. Each `build_*` function adds one to `stack`."""

from aws_cdk import CfnParameter, Duration, NestedStack, RemovalPolicy, Stack
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_events as events
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sns as sns

from resilient_stream_consumer import Delivery, FailureDestination
from tests.support import apps
from tests.support.apps import KEY

CONFIGURATIONS = {}


def register_configuration(build):
    CONFIGURATIONS[build.__name__.removeprefix("build_")] = build
    return build


def create_sibling_stack(stack, id):
    return Stack(stack.node.scope, id)


def create_isolated_vpc(scope):
    subnets = ec2.SubnetConfiguration(name="Isolated", subnet_type=ec2.SubnetType.PRIVATE_ISOLATED)
    return ec2.Vpc(scope, "Vpc", subnet_configuration=[subnets], restrict_default_security_group=False)


def create_consumer_with_resync(stack, operator=None, **props):
    consumer = apps.create_consumer(stack, delivery=Delivery.LATEST_STATE, **props)
    consumer.add_resync(schedule=events.Schedule.rate(Duration.days(7)))
    consumer.grant_operate(operator or apps.create_role(stack, "OnCall", "ec2"))
    return consumer


@register_configuration
def build_defaults(stack):
    apps.create_consumer(stack)


@register_configuration
def build_every_option(stack):
    create_consumer_with_resync(
        stack,
        dashboard=True,
        tracing=True,
        filters=(apps.build_key_filter(),),
        layers=(
            lambda_.LayerVersion.from_layer_version_arn(stack, "L", "arn:aws:lambda:us-east-1:111122223333:layer:l:1"),
        ),
        max_batching_window=Duration.seconds(5),
        alarm_actions=(actions.SnsAction(sns.Topic(stack, "Pager")),),
        removal_policy=RemovalPolicy.DESTROY,
    )


@register_configuration
def build_regulated(stack):
    vpc = create_isolated_vpc(stack)
    create_consumer_with_resync(
        stack,
        encryption_key=kms.Key(stack, "Key"),
        vpc=vpc,
        security_groups=(ec2.SecurityGroup(stack, "Group", vpc=vpc),),
        role=apps.create_role(stack),
        access_logs_bucket=s3.Bucket(stack, "AccessLogs"),
    )


@register_configuration
def build_each_destination_with_one_key(stack):
    key = kms.Key(stack, "Key")
    for destination in FailureDestination:
        apps.create_consumer(stack, destination.name, failure_destination=destination, encryption_key=key)


@register_configuration
def build_pointer_destinations_on_one_table(stack):
    table = dynamodb.TableV2(stack, "Orders", partition_key=KEY)
    apps.create_consumer(stack, "Queued", table=table, failure_destination=FailureDestination.SQS)
    apps.create_consumer(stack, "Published", table=table, failure_destination=FailureDestination.SNS)


@register_configuration
def build_shared_parts_in_other_stacks(stack):
    data = create_sibling_stack(stack, "Data")
    key = kms.Key(data, "Key")
    create_consumer_with_resync(
        stack,
        operator=apps.create_role(create_sibling_stack(stack, "People"), "OnCall", "ec2"),
        table=apps.create_table(data, encryption_key=key),
        encryption_key=key,
        failure_destination=FailureDestination.SNS,
        vpc=create_isolated_vpc(data),
        role=apps.create_role(data),
    )
    apps.create_consumer(stack, "Logged", encryption_key=key, access_logs_bucket=s3.Bucket(data, "AccessLogs"))


@register_configuration
def build_table_v2_in_another_stack(stack):
    table = dynamodb.TableV2(create_sibling_stack(stack, "Data"), "Orders", partition_key=KEY)
    apps.create_consumer(stack, table=table, failure_destination=FailureDestination.SQS)


@register_configuration
def build_table_in_a_nested_stack(stack):
    apps.create_consumer(
        stack, table=apps.create_table(NestedStack(stack, "Data")), failure_destination=FailureDestination.SQS
    )


@register_configuration
def build_consumer_in_a_nested_stack(stack):
    create_consumer_with_resync(
        NestedStack(stack, "Inner"),
        operator=apps.create_role(stack, "OnCall", "ec2"),
        table=apps.create_table(stack),
        function=apps.create_function(stack),
        failure_destination=FailureDestination.SQS,
    )


@register_configuration
def build_function_in_a_nested_stack(stack):
    apps.create_consumer(stack, function=apps.create_function(NestedStack(stack, "Compute")))


@register_configuration
def build_alias_in_another_stack(stack):
    table = apps.create_table(create_sibling_stack(stack, "Data"))
    function = apps.create_function(create_sibling_stack(stack, "Compute"))
    table.grant_read_data(function)
    apps.create_consumer(stack, table=table, function=function.add_alias("live"))


@register_configuration
def build_node_function_in_another_stack(stack):
    apps.create_consumer(
        stack,
        function=apps.create_function(create_sibling_stack(stack, "Compute"), runtime=lambda_.Runtime.NODEJS_24_X),
    )


@register_configuration
def build_one_function_for_two_tables(stack):
    function = apps.create_function(stack, timeout=Duration.minutes(15))
    apps.create_consumer(stack, "First", function=function)
    apps.create_consumer(stack, "Second", function=function.current_version)


@register_configuration
def build_all_imported(stack):
    key = kms.Key.from_key_arn(stack, "Key", apps.KEY_ARN)
    create_consumer_with_resync(
        stack,
        operator=iam.Role.from_role_name(stack, "OnCall", "on-call"),
        table=apps.import_table(stack, encryption_key=key),
        function=apps.import_function(stack, f"{apps.FUNCTION_ARN}:live"),
        encryption_key=key,
        failure_destination=FailureDestination.SQS,
    )


@register_configuration
def build_function_with_no_role(stack):
    apps.create_consumer(stack, function=lambda_.Function.from_function_name(stack, "Theirs", "theirs"))


@register_configuration
def build_immutable_role(stack):
    apps.create_consumer(stack, role=iam.Role.from_role_arn(stack, "TheirRole", apps.ROLE_ARN, mutable=False))


@register_configuration
def build_no_relay(stack):
    key = kms.Key(stack, "Key")
    create_consumer_with_resync(stack, relay=False, dashboard=True, encryption_key=key)
    function = apps.create_function(create_sibling_stack(stack, "Compute"), runtime=lambda_.Runtime.NODEJS_24_X)
    apps.create_consumer(stack, "Theirs", relay=False, delivery=Delivery.LATEST_STATE, function=function)


@register_configuration
def build_existing_store(stack):
    create_consumer_with_resync(stack, dead_letter_table=dynamodb.Table.from_table_name(stack, "Letters", "letters"))


@register_configuration
def build_adopted(stack):
    apps.create_consumer(
        stack,
        table=apps.create_table(stack, stream=dynamodb.StreamViewType.NEW_IMAGE),
        function=apps.create_function(stack),
        adopt_existing_mapping=True,
        starting_position=lambda_.StartingPosition.LATEST,
    )


@register_configuration
def build_nested_stacks_whose_table_already_refers_to_the_function(stack):
    data, compute = NestedStack(stack, "Data"), NestedStack(stack, "Compute")
    function = apps.create_function(compute)
    table = apps.create_table(data)
    apps.create_function(data, "Neighbour", environment={"NEXT": function.function_arn})
    apps.create_consumer(stack, table=table, function=function)
    apps.create_consumer(data, "BesideTheTable", table=table, function=function)


@register_configuration
def build_single_table_in_another_account(stack):
    arn = "arn:aws:dynamodb:us-east-1:444455556666:table/orders"
    table = apps.import_table(stack, table_arn=arn, table_stream_arn=f"{arn}/stream/2026-01-01T00:00:00.000")
    create_consumer_with_resync(
        stack, table=table, filters=[apps.build_entity_filter()], encryption_key=kms.Key(stack, "Key")
    )


@register_configuration
def build_ten_minute_version_with_a_long_japanese_id(stack):
    function = apps.create_function(stack, timeout=Duration.minutes(10))
    create_consumer_with_resync(
        stack, id="注文の変更を検索に同期する" * 3 + "Sync", function=function.current_version, dashboard=True
    )


@register_configuration
def build_singleton_function(stack):
    props = {"runtime": lambda_.Runtime.PYTHON_3_13, "code": apps.create_code(), "handler": "index.handler"}
    apps.create_consumer(stack, function=lambda_.SingletonFunction(stack, "Theirs", uuid="theirs", **props))


@register_configuration
def build_parameters(stack):
    def create_number_parameter(name):
        return CfnParameter(stack, name, type="Number").value_as_number

    consumer = apps.create_consumer(
        stack,
        table=apps.import_table(stack, table_stream_arn=CfnParameter(stack, "StreamArn").value_as_string),
        delivery=Delivery.LATEST_STATE,
        filters=[{"pattern": CfnParameter(stack, "Pattern").value_as_string}],
        timeout=Duration.seconds(create_number_parameter("Timeout")),
        max_blocking_time=Duration.seconds(create_number_parameter("BlockingTime")),
        max_records_per_second=create_number_parameter("RateLimit"),
        retry_attempts=create_number_parameter("Retries"),
        batch_size=create_number_parameter("BatchSize"),
        backlog_threshold=create_number_parameter("Backlog"),
        iterator_age_critical=Duration.millis(create_number_parameter("Critical")),
        replay_records_per_second=create_number_parameter("Rate"),
    )
    consumer.add_resync(segments=create_number_parameter("Segments"))
