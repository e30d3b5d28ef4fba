"""The topic that alarms notify, and the app's own alarms."""

from __future__ import annotations

from aws_cdk import Aws, RemovalPolicy
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_sns as sns
from constructs import Construct


class Alerts(Construct):
    """An encrypted topic that CloudWatch can publish to."""

    def __init__(self, scope: Construct, id: str) -> None:
        super().__init__(scope, id)
        # The policy of the AWS-managed SNS key cannot grant CloudWatch access, so notifications would fail.
        key = kms.Key(self, "Key", enable_key_rotation=True, removal_policy=RemovalPolicy.DESTROY)
        self.topic = sns.Topic(self, "Topic", master_key=key, enforce_ssl=True)
        self.action = actions.SnsAction(self.topic)

        # An explicit topic policy replaces the default policy, which allows the account's alarms to publish.
        principal = iam.ServicePrincipal(
            "cloudwatch.amazonaws.com", conditions={"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}}
        )
        self.topic.add_to_resource_policy(
            iam.PolicyStatement(principals=[principal], actions=["sns:Publish"], resources=[self.topic.topic_arn])
        )
        key.grant(principal, "kms:Decrypt", "kms:GenerateDataKey*")

    def add_alarm(self, id: str, metric: cloudwatch.Metric, description: str) -> cloudwatch.Alarm:
        """Add an alarm that notifies the topic when `metric` is at least 1."""
        alarm = metric.create_alarm(
            self,
            id,
            threshold=1,
            evaluation_periods=1,
            treat_missing_data=cloudwatch.TreatMissingData.NOT_BREACHING,
            alarm_description=description,
        )
        alarm.add_alarm_action(self.action)
        return alarm
