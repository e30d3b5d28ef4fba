"""Runs cfn-lint."""

import json
from functools import cache

from cfnlint.api import lint
from cfnlint.config import ConfigMixIn
from cfnlint.runner import Runner


@cache
def _load_rules():
    """Loading them takes half as long as checking a template."""
    return Runner(ConfigMixIn(regions=["us-east-1"])).rules


def list_lint_errors(template):
    return [match for match in lint(json.dumps(template), rules=_load_rules()) if match.rule.severity == "error"]
