"""Synthesizes the template that an incident's configuration needs."""

from __future__ import annotations

from functools import cache

from resilient_stream_tools.testing import default_template

from .incident import Configuration
from .simulation import Deployment


@cache
def synthesize_deployment(configuration: Configuration) -> Deployment:
    from aws_cdk import Duration  # The CDK takes seconds to load, and the worker processes do not need it.

    max_record_age = Duration.seconds(configuration.max_record_age) if configuration.max_record_age else None
    return Deployment(default_template(timeout=Duration.seconds(configuration.timeout), max_record_age=max_record_age))
