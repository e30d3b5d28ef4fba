"""The cause of a record's failure, and the classification of exceptions."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from .cause_labels import build_label

ErrorTypes = tuple[type[BaseException], ...]

MAX_MESSAGE_LENGTH = 500
MAX_TRACEBACK_LENGTH = 4000
MAX_NAME_LENGTH = 200
_MAX_ERRORS_EXAMINED = 20
_MAX_RETRY_AFTER_SECONDS = 86_400
_LIBRARY_PACKAGE = __name__.partition(".")[0]

# The `at` of a cause that was assigned during an outage, although the handler did not receive the record.
NOT_RECEIVED = "before the handler"


class PoisonRecord(Exception):
    """This record cannot succeed as it is. Park it without a retry."""


class RetryLater(Exception):
    """The sink is unavailable. Retry this record with backoff, and its key not within `retry_after_seconds`."""

    retry_after_seconds: float = 0

    def __init__(self, *args: object, retry_after_seconds: float | str | None = None) -> None:
        super().__init__(*args)
        self.retry_after_seconds = parse_retry_after(retry_after_seconds)


def parse_retry_after(value: object) -> float:
    """Return zero unless `value` is a positive number of seconds, which may be a header's text."""
    try:
        seconds = float(str(value))
    except ValueError:
        return 0
    return min(seconds, _MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0


class CauseKind(StrEnum):
    POISON = "poison"
    TRANSIENT = "transient"  # the handler asked for a retry, or the function could not run
    ERROR = "error"  # any other exception
    TIMEOUT = "timeout"  # its invocation timed out, or was left running
    UNTRIED = "untried"  # it was parked without a delivery attempt
    BLOCKED = "held"  # behind an earlier change to its ordering key
    UNEXPLAINED = "unexplained"  # its event failed as a whole, and was not bisected
    ABANDONED = "abandoned"  # Lambda sent it to the on-failure destination
    UNRECOVERABLE = "unrecoverable"  # the stream no longer has the records
    UNREADABLE = "unreadable"  # intake could not parse a message
    KEY_SCHEMA_MISMATCH = "misfit"  # it is from an earlier table with other key attributes


class Cause(NamedTuple):
    kind: str
    type: str
    message: str = ""
    at: str = ""
    traceback: str = ""
    retry_after_seconds: float = 0  # The store keeps it as a time, in the retry schedule.

    @property
    def is_record_error(self) -> bool:
        """True if the handler ran and rejected this record."""
        return self.kind in (CauseKind.POISON, CauseKind.ERROR)

    @property
    def may_be_outage(self) -> bool:
        return self.kind not in (CauseKind.POISON, CauseKind.BLOCKED)

    @property
    def is_unverified(self) -> bool:
        """True if the handler has not been seen to fail on this record, which may therefore be healthy."""
        return self.at == NOT_RECEIVED or self.kind in (CauseKind.UNTRIED, CauseKind.UNEXPLAINED, CauseKind.ABANDONED)

    @property
    def label(self) -> str:
        """`type` and `message` with values masked, for grouping failures."""
        return build_label(self.type, self.message)


STILL_RUNNING_CAUSE = Cause(CauseKind.TIMEOUT, "StillRunning", "the invocation ran much longer than usual")
BLOCKED_CAUSE = Cause(CauseKind.BLOCKED, "Held", "waiting behind an earlier change to this key")


def build_cause(error: BaseException, kind: CauseKind) -> Cause:
    # The traceback module would read and parse source files, which is too slow for a batch of 10,000 bad records.
    lines: list[str] = []
    at = ""
    for link in reversed(list(_iter_chain(error))):
        entry = link.__traceback__
        while entry is not None:
            code = entry.tb_frame.f_code
            if not str(entry.tb_frame.f_globals.get("__name__")).startswith(_LIBRARY_PACKAGE):
                at = f"{code.co_filename}:{entry.tb_lineno}"
                lines.append(f'  File "{code.co_filename}", line {entry.tb_lineno}, in {code.co_name}')
            entry = entry.tb_next
        lines.append(f"{type(link).__name__}: {_get_message(link)}")
    traceback = "\n".join(lines)[-MAX_TRACEBACK_LENGTH:]
    name = type(error).__name__[:MAX_NAME_LENGTH]
    return Cause(
        kind,
        name,
        _find_message(error),
        _replace_surrogates(at[-MAX_NAME_LENGTH:]),
        _replace_surrogates(traceback),
        find_retry_after(error),
    )


def find_retry_after(error: BaseException) -> float:
    return max((link.retry_after_seconds for link in _iter_chain(error) if isinstance(link, RetryLater)), default=0)


def _find_message(error: BaseException) -> str:
    """Return the first message in the chain of `error`, since `raise RetryLater from cause` has none."""
    for link in _iter_chain(error):
        if message := _get_message(link):
            return message if link is error else f"{type(link).__name__}: {message}"[:MAX_MESSAGE_LENGTH]
    return ""


def _get_message(error: BaseException) -> str:
    try:
        return _replace_surrogates(str(error)[:MAX_MESSAGE_LENGTH])
    except Exception:  # A broken __str__ must not stall the shard.
        return ""


def _replace_surrogates(text: str) -> str:
    """Lambda fails an invocation whose response contains a lone surrogate."""
    return text.encode(errors="replace").decode()


def _iter_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and its causes, as a traceback lists them. For an exception group, follow the first member."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen and len(seen) < _MAX_ERRORS_EXAMINED:
        seen.add(id(link))
        yield link
        if isinstance(link, BaseExceptionGroup):
            link = link.exceptions[0]
        else:
            link = link.__cause__ if link.__suppress_context__ else link.__context__


def classify_error(error: BaseException, poison: ErrorTypes = (), transient: ErrorTypes = ()) -> CauseKind:
    """Use the outermost exception whose type is in `poison` or `transient`, or is one of the library's signals."""
    errors = [error]
    for link in errors:
        for base in type(link).__mro__:
            if base is PoisonRecord or base in poison:
                return CauseKind.POISON
            if base is RetryLater or base in transient:
                return CauseKind.TRANSIENT
        errors += _list_wrapped_errors(link)[: _MAX_ERRORS_EXAMINED - len(errors)]
    return CauseKind.ERROR


def _list_wrapped_errors(error: BaseException) -> list[BaseException]:
    """`raise ... from None` suppresses the context, but does not remove it."""
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else error.args
    wrapped = (*members, error.__context__ if error.__cause__ is None else error.__cause__)
    return [member for member in wrapped if isinstance(member, BaseException)]
