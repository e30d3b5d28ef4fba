"""Range and exclusion checks for prop values. Unresolved tokens pass."""

import math

from aws_cdk import Duration, Token
from constructs import Construct

from .errors import build_validation_error
from .props import Props


def to_known_seconds(duration: Duration) -> float | None:
    """Return `duration` in seconds, or None if it is a token."""
    return None if duration.is_unresolved() else duration.to_seconds(integral=False)


def is_token(value: float) -> bool:
    return math.isfinite(value) and Token.is_unresolved(value)  # jsii exits on a number that JSON cannot represent.


def validate_integer(scope: Construct, name: str, value: float, minimum: int, maximum: int, fix: str) -> None:
    if not (minimum <= value <= maximum and value == int(value)) and not is_token(value):
        raise build_validation_error(
            scope, f"{name} is {value}, but must be an integer from {minimum} to {maximum}. {fix}"
        )


def validate_positive(scope: Construct, name: str, value: float) -> None:
    if not 0 < value < math.inf and not is_token(value):
        raise build_validation_error(
            scope, f"{name} is {value}, but must be a finite number above zero. Omit it to use the default."
        )


def validate_duration_below(scope: Construct, name: str, value: Duration, limit_name: str, limit: Duration) -> None:
    seconds, limit_seconds = to_known_seconds(value), to_known_seconds(limit)
    if seconds is not None and limit_seconds is not None and not 0 < seconds < limit_seconds:
        raise build_validation_error(
            scope,
            f"{name} is {value.to_human_string()}, but must be above zero and below {limit_name} "
            f"({limit.to_human_string()}), or its alarm fires too late. Change or omit {name}.",
        )


def reject_props(scope: Construct, props: Props, *names: str, reason: str) -> None:
    """Raise if any of `names` is set. `reason` completes the sentence "<names> cannot be used "."""
    if provided := [name for name in names if getattr(props, name) is not None]:
        raise build_validation_error(scope, f"{', '.join(provided)} cannot be used {reason}")
