"""Errors and warnings that name the construct."""

from aws_cdk import Annotations
from constructs import Construct


def build_validation_error(scope: Construct, message: str) -> ValueError:
    return ValueError(f"{scope.node.path}: {message}")


def add_warning(scope: Construct, warning_id: str, message: str) -> None:
    Annotations.of(scope).add_warning_v2(f"resilient-stream-consumer:{warning_id}", message)
