"""Customer keys, VPCs, custom roles and the other destinations get all the permissions that AWS checks."""

import pytest
from aws_cdk import RemovalPolicy
from aws_cdk import aws_kms as kms
from aws_cdk import aws_logs as logs

from resilient_stream_consumer import FailureDestination
from tests.support import apps
from tests.support.configurations import create_consumer_with_resync, create_isolated_vpc

ENCRYPTION_PROPERTIES = {
    "DynamoDB::Table": "SSESpecification",
    "Lambda::Function": "KmsKeyArn",
    "Logs::LogGroup": "KmsKeyId",
    "S3::Bucket": "BucketEncryption",
    "SNS::Topic": "KmsMasterKeyId",
    "SQS::Queue": "KmsMasterKeyId",
    "StepFunctions::StateMachine": "EncryptionConfiguration",
}
WRITE_ACTIONS = {"S3": "s3:PutObject", "SQS": "sqs:SendMessage", "SNS": "sns:Publish"}


class RegulatedApp:
    def __init__(self, destination):
        stack = apps.create_stack()
        self.destination, self.key, self.role = destination, kms.Key(stack, "Key"), apps.create_role(stack)
        self.consumer = create_consumer_with_resync(
            stack,
            failure_destination=destination,
            encryption_key=self.key,
            vpc=create_isolated_vpc(stack),
            role=self.role,
            log_retention=logs.RetentionDays.ONE_YEAR,
            removal_policy=RemovalPolicy.DESTROY,
        )
        self.synthesized = apps.SynthesizedStack(stack)


@pytest.fixture(scope="module", params=FailureDestination)
def app(request):
    return RegulatedApp(request.param)


def test_the_key_encrypts_every_resource_that_stores_data(app):
    for kind, setting in ENCRYPTION_PROPERTIES.items():
        for id, properties in app.synthesized.find_by_type(kind).items():
            assert app.synthesized.get_logical_id(app.key) in str(properties[setting]), id


def test_the_key_policy_allows_each_required_service_for_this_account_only(app):
    statements = [
        statement
        for statement in app.synthesized[app.key]["KeyPolicy"]["Statement"]
        if "Service" in statement["Principal"]
    ]
    services = {
        apps.to_text(service) for statement in statements for service in apps.to_list(statement["Principal"]["Service"])
    }
    senders = {"S3": {"s3.amazonaws.com"}, "SNS": {"sns.amazonaws.com"}, "SQS": set()}[app.destination]
    assert services == {"logs.<AWS::Region>.<AWS::URLSuffix>", "delivery.logs.amazonaws.com", *senders}
    assert all("AWS::AccountId" in str(statement["Condition"]) for statement in statements)


def test_each_role_can_use_the_key(app):
    key = {app.synthesized.resolve_text(app.key.key_arn)}
    for writer in app.consumer.relay_function.role, app.consumer.resync.state_machine.role:
        assert (
            app.synthesized.get_permissions(writer)["kms:GenerateDataKey"]
            == app.synthesized.get_permissions(writer)["kms:Decrypt"]
            == key
        )
    assert app.synthesized.get_permissions(app.consumer.replay_function.role)["kms:Decrypt"] == key


def test_each_function_depends_on_its_vpc_permissions(app):
    for function in app.consumer.function, app.consumer.relay_function, app.consumer.replay_function:
        assert app.synthesized[function]["VpcConfig"]["SubnetIds"]
        assert {"ec2:CreateNetworkInterface", "ec2:DescribeSubnets"} <= app.synthesized.get_permissions(
            function.role
        ).keys()
        assert app.synthesized.find_policies(function.role).keys() <= app.synthesized.list_dependencies(function)


def test_the_relay_can_write_only_to_its_destination_and_the_queue(app):
    destination = apps.to_text(
        app.synthesized[app.consumer.event_source_mapping]["DestinationConfig"]["OnFailure"]["Destination"]
    )
    permissions = app.synthesized.get_permissions(app.consumer.relay_function.role)
    assert permissions.keys() & WRITE_ACTIONS.values() == {WRITE_ACTIONS[app.destination], "sqs:SendMessage"}
    assert permissions["sqs:SendMessage"] == {app.synthesized.resolve_text(app.consumer.dead_letter_queue.queue_arn)}
    assert {arn.removesuffix("/*") for arn in permissions[WRITE_ACTIONS[app.destination]]} == {destination}


def test_the_mapping_depends_on_every_policy_of_the_failure_destination(app):
    kinds = ("SQS::QueuePolicy", "S3::BucketPolicy", "SNS::TopicPolicy", "SNS::Subscription")
    expected_dependencies = {
        id for kind in kinds for id in app.synthesized.find_by_type(kind)
    } | app.synthesized.find_policies(app.consumer.relay_function.role).keys()
    assert expected_dependencies <= app.synthesized.list_dependencies(app.consumer.event_source_mapping)


def test_replay_reads_either_the_bucket_or_the_stream(app):
    permissions, has_bucket = (
        app.synthesized.get_permissions(app.consumer.replay_function.role),
        app.destination is FailureDestination.S3,
    )
    reads_earlier_streams = any(arn.endswith("/stream/*") for arn in permissions["dynamodb:GetRecords"])
    assert ("s3:GetObject" in permissions, reads_earlier_streams) == (has_bucket, not has_bucket)
    assert bool(app.synthesized.read_settings(app.consumer.replay_function)[0]["bucket"]) is has_bucket
    assert (app.consumer.dead_letter_bucket is not None) is has_bucket


def test_retention_and_removal_apply_throughout(app):
    assert [group["RetentionInDays"] for group in app.synthesized.find_by_type("Logs::LogGroup").values()] == [365] * 4
    retained = [id for id, resource in app.synthesized.resources.items() if resource.get("DeletionPolicy") == "Retain"]
    assert retained == [app.synthesized.get_logical_id(app.key)]


def test_the_relay_and_replay_can_stay_outside_the_vpc():
    stack = apps.create_stack()
    consumer = apps.create_consumer(stack, vpc=create_isolated_vpc(stack), replay_in_vpc=False)
    synthesized = apps.SynthesizedStack(stack)
    assert [
        "VpcConfig" in synthesized[function]
        for function in (consumer.function, consumer.relay_function, consumer.replay_function)
    ] == [
        True,
        False,
        False,
    ]


def test_tracing_covers_every_function():
    stack = apps.create_stack()
    consumer = apps.create_consumer(stack, tracing=True)
    synthesized = apps.SynthesizedStack(stack)
    for function in consumer.function, consumer.relay_function, consumer.replay_function:
        assert synthesized[function]["TracingConfig"] == {"Mode": "Active"}
        assert "xray:PutTraceSegments" in synthesized.get_permissions(function.role)


def test_the_relay_can_send_to_a_queue_under_an_imported_key():
    """Log encryption has the same actions, but its condition excludes SQS."""
    stack = apps.create_stack()
    consumer = apps.create_consumer(stack, encryption_key=kms.Key.from_key_arn(stack, "Key", apps.KEY_ARN))
    synthesized = apps.SynthesizedStack(stack)
    [policy] = synthesized.find_policies(consumer.relay_function.role).values()
    unconditional_actions = {
        action
        for statement in policy["PolicyDocument"]["Statement"]
        if statement["Resource"] == apps.KEY_ARN and "Condition" not in statement
        for action in apps.to_list(statement["Action"])
    }
    assert synthesized[consumer.dead_letter_queue]["KmsMasterKeyId"] == apps.KEY_ARN
    assert unconditional_actions == {"kms:Decrypt", "kms:GenerateDataKey"}


def test_an_imported_key_gets_a_warning_that_names_the_services():
    stack = apps.create_stack()
    apps.create_consumer(stack, encryption_key=kms.Key.from_key_arn(stack, "Key", apps.KEY_ARN))
    warnings = str(apps.list_warnings(stack))
    assert "service s3.amazonaws.com to call kms:Decrypt, kms:GenerateDataKey" in warnings
    assert "service logs.<region>.amazonaws.com to call" in warnings
