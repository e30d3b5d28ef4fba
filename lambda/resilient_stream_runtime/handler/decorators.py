"""The decorators that turn a function of changes into a Lambda handler."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, overload

from ..model.errors import ErrorTypes
from . import validation
from .change import Change
from .executor import Handler
from .invocation import handle_event

LambdaHandler = Callable[[Any, Any], dict[str, Any]]

ItemT = TypeVar("ItemT")
Model = Callable[[dict[str, Any]], ItemT] | type[ItemT]
Failures = Mapping[Change[ItemT], Exception] | None
RecordFunction = Callable[[Change[ItemT]], object]
BatchFunction = Callable[[list[Change[ItemT]]], Failures[ItemT] | Awaitable[Failures[ItemT]]]


@overload
def record_handler(function: RecordFunction[None], /) -> LambdaHandler: ...
@overload
def record_handler(
    *, poison: ErrorTypes = (), transient: ErrorTypes = (), model: None = None, concurrency: int = 1
) -> Callable[[RecordFunction[None]], LambdaHandler]: ...
@overload
def record_handler(
    *, poison: ErrorTypes = (), transient: ErrorTypes = (), model: Model[ItemT], concurrency: int = 1
) -> Callable[[RecordFunction[ItemT]], LambdaHandler]: ...
def record_handler(
    function: RecordFunction[Any] | None = None,
    /,
    *,
    poison: ErrorTypes = (),
    transient: ErrorTypes = (),
    model: Model[Any] | None = None,
    concurrency: int = 1,
) -> Any:
    """Decorate a `def` or an `async def` that takes one `Change`, and raises if it fails.

    :param poison: exception types that park the record at once, as `PoisonRecord` does. Default: none.
    :param transient: exception types that get more retries, as `RetryLater` does. Default: none.
    :param model: a Pydantic model, or any callable of the new image. Its result is `change.item`, and if it raises,
        the record is poison. Default: none, so `change.item` is None.
    :param concurrency: how many ordering keys run at once, each in its order. Default: 1.
    """
    decorate = _create_decorator(poison, transient, model, concurrency, takes_batches=False)
    return decorate if function is None else decorate(function)


@overload
def batch_handler(function: BatchFunction[None], /) -> LambdaHandler: ...
@overload
def batch_handler(
    *, poison: ErrorTypes = (), transient: ErrorTypes = (), model: None = None
) -> Callable[[BatchFunction[None]], LambdaHandler]: ...
@overload
def batch_handler(
    *, poison: ErrorTypes = (), transient: ErrorTypes = (), model: Model[ItemT]
) -> Callable[[BatchFunction[ItemT]], LambdaHandler]: ...
def batch_handler(
    function: BatchFunction[Any] | None = None,
    /,
    *,
    poison: ErrorTypes = (),
    transient: ErrorTypes = (),
    model: Model[Any] | None = None,
    concurrency: int = 1,  # Accepted only so that validation can explain its rejection.
) -> Any:
    """Decorate a `def` or an `async def` that takes a list of changes, and returns `{change: exception}` for failures.

    The list has at most one change per ordering key.

    :param poison: exception types that park the record at once, as `PoisonRecord` does. Default: none.
    :param transient: exception types that get more retries, as `RetryLater` does. Default: none.
    :param model: a Pydantic model, or any callable of the new image. Its result is `change.item`, and if it raises,
        the record is poison. Default: none, so `change.item` is None.
    """
    decorate = _create_decorator(poison, transient, model, concurrency, takes_batches=True)
    return decorate if function is None else decorate(function)


def _create_decorator(
    poison: ErrorTypes, transient: ErrorTypes, model: Model[Any] | None, concurrency: int, *, takes_batches: bool
) -> Callable[[Callable[[Any], Any]], LambdaHandler]:
    validation.check_exception_types("poison", poison)
    validation.check_exception_types("transient", transient)
    validation.check_model(model)
    validation.check_concurrency(concurrency, takes_batches=takes_batches)

    def decorate(function: Callable[[Any], Any]) -> LambdaHandler:
        validation.check_function(function, takes_batches=takes_batches)
        handler = Handler(
            function,
            takes_batches=takes_batches,
            is_async=validation.is_async(function),
            concurrency=concurrency,
            poison=poison,
            transient=transient,
            model=getattr(model, "model_validate", model),
        )

        @functools.wraps(function)
        def lambda_handler(event: Any, context: Any = None) -> dict[str, Any]:
            return handle_event(handler, event, context)

        del lambda_handler.__wrapped__  # Decorators above this one must see (event, context), not (change).
        return lambda_handler

    return decorate
