"""`resilient-stream template`: the construct as a CloudFormation template that needs no CDK."""

from .command import run_template_command, write_template

__all__ = ["run_template_command", "write_template"]
