"""Runs cdk-nag's packs."""

from cdk_nag import AwsSolutionsChecks, ServerlessChecks

from resilient_stream_consumer import ResilientStreamConsumer
from resilient_stream_consumer.nag import StreamResilienceChecks


def list_findings(app, *packs):
    """Return each finding's rule and construct path."""
    reports = [pack().validate_scope(app) for pack in packs or (AwsSolutionsChecks, ServerlessChecks)]
    return {
        (violation.rule_name, resource.construct_path)
        for report in reports
        for violation in report.violations
        for resource in violation.violating_resources
    }


def list_consumer_findings(app, *packs):
    """Return the findings on resources that a consumer created, in any scope of `app`."""
    consumers = [node for node in app.node.find_all() if isinstance(node, ResilientStreamConsumer)]
    constructs = [
        construct
        for consumer in consumers
        for construct in (consumer, consumer.dead_letter_table, consumer.event_source_mapping)
    ]
    path_prefixes = tuple(f"{construct.node.path}/" for construct in constructs)
    findings = list_findings(app, *packs or (AwsSolutionsChecks, ServerlessChecks, StreamResilienceChecks))
    return {(rule, path) for rule, path in findings if path.startswith(path_prefixes) or "/Operate" in path}
