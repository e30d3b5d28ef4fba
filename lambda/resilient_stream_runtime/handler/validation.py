"""Rejects, at decoration time, a function or an option that would fail on every record."""

import inspect
from collections.abc import Callable
from typing import Any

from .scheduler import MAX_CONCURRENCY


def check_exception_types(option: str, types: object) -> None:
    if not isinstance(types, tuple) or not all(
        isinstance(member, type) and issubclass(member, Exception) for member in types
    ):
        raise TypeError(f"{option}={types!r} is not a tuple of exception types, such as (KeyError,).")


def check_model(model: object) -> None:
    if model is not None and (not callable(model) or is_async(model)):
        raise TypeError(
            f"model={model!r} cannot be used. Pass a Pydantic model class, or a function that is not async."
        )


def check_concurrency(concurrency: object, *, takes_batches: bool) -> None:
    if type(concurrency) is not int or not 1 <= concurrency <= MAX_CONCURRENCY:
        raise TypeError(f"concurrency={concurrency!r} is not a whole number from 1 to {MAX_CONCURRENCY}.")
    if takes_batches and concurrency > 1:
        raise TypeError("concurrency is for @record_handler. A batch handler may run the changes of its list at once.")


def check_function(function: Any, *, takes_batches: bool) -> None:
    if not callable(function):
        raise TypeError(f"{function!r} is not a function. Give the decorator's options by name, as in concurrency=8.")
    name = getattr(function, "__name__", repr(function))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name} has a yield, so calling it would run none of its code. Remove the yield.")
    try:
        # A wrapper may add arguments, so its own signature is the one that applies.
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind(None)
    except TypeError:
        argument = "a list of changes" if takes_batches else "a Change"
        raise TypeError(
            f"{name}{signature} must take one argument, {argument}. The decorator takes the event and the context."
        ) from None


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
