"""Rejects combinations of props that would violate a delivery guarantee."""

import math

from aws_cdk import Duration
from constructs import Construct

from resilient_stream_runtime.model.protocol import Delivery, OrderBy
from resilient_stream_runtime.settings import MAX_FAN_OUT, STREAM_RETENTION_SECONDS

from .. import defaults
from .errors import build_validation_error
from .props import Props
from .values import is_token, to_known_seconds, validate_integer, validate_positive

_MIN_RECORDS_PER_SECOND = 0.1


def validate_delivery_props(scope: Construct, props: Props) -> None:
    if not props.relay and props.delivery is not Delivery.LATEST_STATE:
        raise build_validation_error(
            scope,
            f"relay is False, but {props.delivery} needs the relay to queue an item's later changes behind a failed "
            "one. Omit relay, or pass delivery=Delivery.LATEST_STATE if the sink mirrors the table.",
        )
    validate_integer(scope, "fan_out", props.fan_out, 1, MAX_FAN_OUT, "Omit it to use 1.")
    if props.fan_out != 1 and not props.relay:
        raise build_validation_error(scope, f"fan_out is {props.fan_out}, which needs the relay. Omit relay.")
    validate_positive(scope, "replay_records_per_second", props.replay_records_per_second)
    if props.max_records_per_second is not None:
        _validate_rate_limit(scope, props.max_records_per_second, has_relay=props.relay)


def _validate_rate_limit(scope: Construct, rate: float, *, has_relay: bool) -> None:
    if not has_relay:
        raise build_validation_error(scope, f"max_records_per_second is {rate}, which needs the relay. Omit relay.")
    if not _MIN_RECORDS_PER_SECOND <= rate < math.inf and not is_token(rate):
        raise build_validation_error(
            scope,
            f"max_records_per_second is {rate}, but must be a finite number of at least {_MIN_RECORDS_PER_SECOND}. "
            "Omit it for no limit.",
        )


def resolve_max_blocking_time(scope: Construct, props: Props) -> Duration:
    """`props.max_record_age` must be resolved. The relay needs its last tenth to park records before they expire."""
    blocking_time: Duration | None = props.max_blocking_time
    if blocking_time is None:
        return defaults.MAX_BLOCKING_TIME
    if not props.relay:
        raise build_validation_error(
            scope, f"max_blocking_time is {blocking_time.to_human_string()}, which needs the relay. Omit relay."
        )
    seconds = to_known_seconds(blocking_time)
    max_seconds = 9 * (to_known_seconds(props.max_record_age) or STREAM_RETENTION_SECONDS) / 10
    if seconds is not None and not 1 <= seconds <= max_seconds:
        raise build_validation_error(
            scope,
            f"max_blocking_time is {blocking_time.to_human_string()}, but must be from 1 second to nine tenths of "
            f"max_record_age ({max_seconds:g} seconds). Change it, or omit it to use "
            f"{defaults.MAX_BLOCKING_TIME.to_human_string()}.",
        )
    return blocking_time


def resolve_order_by(scope: Construct, props: Props) -> OrderBy:
    """A `parallelization_factor` that is a token counts as 1, so that the default order is never silently weakened."""
    is_parallel = props.parallelization_factor != 1 and not is_token(props.parallelization_factor)
    is_latest_state = props.delivery is Delivery.LATEST_STATE
    if props.order_by is OrderBy.PARTITION_KEY and is_latest_state:
        raise build_validation_error(
            scope,
            "order_by is PARTITION_KEY, but LATEST_STATE keeps no order between items. Omit order_by, or omit "
            "delivery to use EVERY_CHANGE.",
        )
    if props.order_by is OrderBy.PARTITION_KEY and is_parallel:
        raise build_validation_error(
            scope,
            f"order_by is PARTITION_KEY, but with a parallelization_factor of {props.parallelization_factor} Lambda "
            "keeps only each item's order. Omit parallelization_factor, or pass order_by=OrderBy.ITEM.",
        )
    return props.order_by or (OrderBy.ITEM if is_parallel or is_latest_state else OrderBy.PARTITION_KEY)
