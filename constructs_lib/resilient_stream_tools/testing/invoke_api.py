"""Lambda's Invoke API, through which the relay and the replay function call a `ModelFunction`."""

import json
import math
import traceback
from dataclasses import dataclass

from resilient_stream_runtime.ports import (
    INVOKE_MARGIN_SECONDS,
    AccountConcurrencyExceeded,
    FunctionThrottled,
    InvokeResponse,
)

from .function import ACCOUNT_THROTTLE, InitError, ModelFunction, ReportedError
from .lanes import Outcome


@dataclass
class InvokeApi:
    function: ModelFunction

    def invoke(self, event: bytes, wait_seconds: int) -> InvokeResponse:
        if self.function.timeout <= wait_seconds:
            return to_invoke_response(self.function(json.loads(event)))
        # The caller's read timeout can expire first. The invocation then continues.
        clock = self.function.clock
        task = clock.start(lambda: self.function(json.loads(event)), timeout=wait_seconds + INVOKE_MARGIN_SECONDS)
        clock.wait(task)
        if task.is_timed_out:
            raise TimeoutError("Read timeout on the Invoke endpoint.")
        return to_invoke_response(task.result)

    def read_timeout_seconds(self) -> int:
        return math.ceil(self.function.timeout)


def to_invoke_response(outcome: Outcome) -> InvokeResponse:
    """Convert `outcome` to Lambda's response, with errors in the format of its Python runtime."""
    stack: list[str] = []
    match outcome:
        case Outcome("returned", payload):
            return InvokeResponse(payload)
        case Outcome("throttled", reason):
            raise (AccountConcurrencyExceeded if reason == ACCOUNT_THROTTLE else FunctionThrottled)("Rate Exceeded.")
        case Outcome("error", SystemExit()):
            name, message = "Runtime.ExitError", "Runtime exited without providing a reason"
        case Outcome("error", ReportedError() as error):
            return InvokeResponse(error.payload, is_function_error=True)
        case Outcome("error", InitError() as error):
            name, message = "Runtime.ImportModuleError", str(error)
        case Outcome("error", error):
            name, message, stack = type(error).__name__, str(error), traceback.format_tb(error.__traceback__)
        case _:
            name, message = "Sandbox.Timedout", "Task timed out"
    return InvokeResponse({"errorType": name, "errorMessage": message, "stackTrace": stack}, is_function_error=True)
