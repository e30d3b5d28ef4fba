"""Errors that an operator can resolve. Each message names the fix."""

from botocore.exceptions import BotoCoreError, ClientError

from resilient_stream_runtime.store.backend import UnknownFormat


class OperationError(Exception):
    """The operation failed."""


class BadRequest(OperationError, ValueError):
    """An argument or a file is invalid for this deployment. Nothing was changed."""


EXPECTED_ERRORS = (OperationError, UnknownFormat, OSError, BotoCoreError, ClientError)  # Any other is a bug.
