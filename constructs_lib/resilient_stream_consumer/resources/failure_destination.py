"""The mapping's on-failure destination. Every kind of destination delivers to one queue."""

from enum import StrEnum
from typing import Any, cast

from aws_cdk import Duration, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from resilient_stream_runtime.settings import FAILURE_OBJECT_PREFIX

from ..cdk_support.nag_acknowledgements import acknowledge_rules
from ..iam.actions import ENCRYPT_AND_DECRYPT
from ..iam.permissions import allow_actions, allow_key_use, allow_service_key_use
from ..validation.props import Props
from ..validation.values import reject_props
from .context import ConsumerContext


class FailureDestination(StrEnum):
    """Where the mapping sends a batch that it abandons."""

    S3 = "S3"
    """The records themselves, in a bucket that notifies the dead-letter queue."""

    SQS = "SQS"
    """A pointer into the stream, in the dead-letter queue. The records are lost if intake is down until they expire."""

    SNS = "SNS"
    """The same pointer, through a topic that others can subscribe to."""


class FailureDestinationResources(Construct):
    """The dead-letter queue, and the bucket or topic in front of it."""

    def __init__(self, scope: Construct, id: str, context: ConsumerContext) -> None:
        props, destination = context.props, context.props.failure_destination
        if destination is not FailureDestination.S3:
            reason = f"with the {destination} destination, which has no bucket. Omit it."
            reject_props(scope, props, "access_logs_bucket", reason=reason)
        super().__init__(scope, id)
        self._key = props.encryption_key
        self._account = Stack.of(self).account
        self.queue = sqs.Queue(
            self,
            "Queue",
            retention_period=Duration.days(14),
            visibility_timeout=Duration.seconds(6 * context.replay_timeout_seconds),  # Lambda's recommended factor.
            encryption=sqs.QueueEncryption.KMS if self._key else sqs.QueueEncryption.SQS_MANAGED,
            encryption_master_key=self._key,
            enforce_ssl=True,
            removal_policy=props.removal_policy,
        )
        acknowledge_rules(self.queue, "AwsSolutions-SQS3", "Serverless-SQSRedrivePolicy")
        self.bucket = self._create_bucket(props) if destination is FailureDestination.S3 else None
        self.topic = self._create_topic() if destination is FailureDestination.SNS else None

    def allow_write(self, policy: iam.Policy) -> str:
        """Add write access to `policy`, and return the destination's ARN. The CDK's grant adds reads and deletes."""
        allow_key_use(policy, ENCRYPT_AND_DECRYPT, self._key)
        if self.bucket:
            arn = self.bucket.bucket_arn
            same_account = {"StringEquals": {"s3:ResourceAccount": self._account}}
            reason = "Lambda names the failure objects, and checks this permission on the whole bucket."
            allow_actions(policy, ["s3:ListBucket"], arn, conditions=same_account)
            allow_actions(policy, ["s3:PutObject"], f"{arn}/*", conditions=same_account, wildcard_reason=reason)
        elif self.topic:
            allow_actions(policy, ["sns:Publish"], arn := self.topic.topic_arn)
        else:
            allow_actions(policy, ["sqs:SendMessage"], arn := self.queue.queue_arn)
        return arn

    def _create_bucket(self, props: Props) -> s3.Bucket:
        # No versioning and no expiry: intake deletes each object once stored, and a discard must be permanent.
        bucket = s3.Bucket(
            self,
            "Bucket",
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            encryption=s3.BucketEncryption.KMS if self._key else s3.BucketEncryption.S3_MANAGED,
            encryption_key=self._key,
            bucket_key_enabled=True if self._key else None,
            enforce_ssl=True,
            server_access_logs_bucket=props.access_logs_bucket,
            server_access_logs_prefix=f"dead-letters-{self.node.addr[-8:]}/" if props.access_logs_bucket else None,
            removal_policy=props.removal_policy,
        )
        if not props.access_logs_bucket:
            acknowledge_rules(bucket, "AwsSolutions-S1")
        # add_event_notification would deploy a custom resource.
        resource = cast(s3.CfnBucket, bucket.node.default_child)
        notification = {
            "Event": "s3:ObjectCreated:*",
            "Queue": self.queue.queue_arn,
            "Filter": {"S3Key": {"Rules": [{"Name": "prefix", "Value": FAILURE_OBJECT_PREFIX}]}},
        }
        resource.add_property_override("NotificationConfiguration", {"QueueConfigurations": [notification]})
        # S3 tests the queue when it creates the bucket, so the queue policy comes first and cannot name the bucket.
        resource.node.add_dependency(self._allow_sender("s3", {"StringEquals": {"aws:SourceAccount": self._account}}))
        return bucket

    def _create_topic(self) -> sns.Topic:
        topic = sns.Topic(self, "Topic", master_key=self._key, enforce_ssl=True)
        subscription = sns.Subscription(
            self,
            "Subscription",
            topic=topic,
            protocol=sns.SubscriptionProtocol.SQS,
            endpoint=self.queue.queue_arn,
            raw_message_delivery=True,
        )
        subscription.node.add_dependency(self._allow_sender("sns", {"ArnEquals": {"aws:SourceArn": topic.topic_arn}}))
        acknowledge_rules(subscription, "Serverless-SNSRedrivePolicy")
        return topic

    def _allow_sender(self, service: str, conditions: dict[str, dict[str, str]]) -> Any:
        """Allow `service` to send to the queue, and return the policy to depend on."""
        principal = f"{service}.amazonaws.com"
        allow_service_key_use(self, self._key, principal)
        statement = iam.PolicyStatement(
            principals=[iam.ServicePrincipal(principal)],
            actions=["sqs:SendMessage"],
            resources=[self.queue.queue_arn],
            conditions=conditions,
        )
        return self.queue.add_to_resource_policy(statement).policy_dependable
