"""Errors, and the one table that ties each stable reason to a class and a gRPC status."""

from typing import Any, ClassVar

from runtree.errors.masking import masked
from runtree.v1.run_pb2 import Error

MAX_MESSAGE_CHARS, MAX_TRACEBACK_CHARS = 2000, 8000


class SetupError(Exception):
    """A setting, an agent file or the database is wrong. The message says how."""


class RuntreeError(Exception):
    """A refusal or failure, with a stable `reason` and, if one is at fault, the request's `field`.

    The error of a run whose code raised also has the `traceback`, as text.
    """

    code: ClassVar[str] = "INTERNAL"

    def __init__(self, reason: str, message: str, field: str = "", traceback: str = "") -> None:
        super().__init__(reason, message, field)
        self.reason = reason
        self.message = _short(message)
        self.field = _short(field)
        self.traceback = traceback and _without_middle(masked(traceback))

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message

    def to_proto(self) -> Error:
        """The error as it is recorded, with credentials masked."""
        message, field = storable(self.message), storable(self.field)
        return Error(reason=self.reason, message=message, field=field, traceback=self.traceback)


class InvalidRequest(RuntreeError):
    """The request is wrong in itself."""

    code = "INVALID_ARGUMENT"


class NotFound(RuntreeError):
    """What the request names is not there."""

    code = "NOT_FOUND"


class Conflict(RuntreeError):
    """The key or name is taken."""

    code = "ALREADY_EXISTS"


class WrongState(RuntreeError):
    """The run, or the server's set-up, does not allow this now."""

    code = "FAILED_PRECONDITION"


class LimitExceeded(RuntreeError):
    """A cap is reached."""

    code = "RESOURCE_EXHAUSTED"


class AccessDenied(RuntreeError):
    """The caller may not do this."""

    code = "PERMISSION_DENIED"


class Declined(RuntreeError):
    """A person refused a question, or nobody answered it in time."""

    code = "ABORTED"


class _Unauthenticated(AccessDenied):
    code = "UNAUTHENTICATED"


class Unavailable(RuntreeError):
    """The server or its database is away, or it has too much to do. Retry with the same key."""

    code = "UNAVAILABLE"
    retry_after: float = 0  # In seconds, if the server has said.


REASONS: dict[str, type[RuntreeError]] = {
    reason: kind
    for kind, reasons in {
        InvalidRequest: "INVALID_FIELD TOO_LARGE UNKNOWN_TOOL UNKNOWN_MODEL SCHEMA_MISMATCH NOT_A_CHILD "
        "SPAWN_POLICY UNKNOWN_LIMIT SECRET_IN_VALUE FILE_UNREADABLE",
        NotFound: "UNKNOWN_AGENT RUN_NOT_FOUND SCHEDULE_NOT_FOUND QUESTION_NOT_FOUND FILE_NOT_FOUND",
        Conflict: "KEY_REUSED SCHEDULE_EXISTS ALREADY_ANSWERED",
        WrongState: "RUN_ENDED RUN_PAUSED NOT_EXTERNAL NOTHING_TO_REJOIN NO_MODEL UNPRICED_MODEL CLAIM_LOST "
        "QUESTION_CLOSED TREE_LIVE BATCH_HELD UNMETERED NOT_COMPLETED NOT_A_ROOT EVENTS_PRUNED "
        "FILE_DAMAGED NO_SECRETS_KEY SECRET_UNREADABLE COUNT_FIRST DIVERGED",
        LimitExceeded: "CHILD_LIMIT DEPTH_LIMIT TREE_LIMIT EVENT_LIMIT TENANT_LIMIT MAILBOX_FULL",
        AccessDenied: "FORBIDDEN",
        _Unauthenticated: "UNAUTHENTICATED",
        Declined: "REFUSED NO_ANSWER",
        Unavailable: "UNAVAILABLE OVERLOADED",
    }.items()
    for reason in reasons.split()
}


def refusal(reason: str, message: str, field: str = "") -> RuntreeError:
    return REASONS.get(reason, RuntreeError)(reason, message, field)


def from_proto(error: Error) -> RuntreeError:
    return REASONS.get(error.reason, RuntreeError)(error.reason, error.message, error.field, error.traceback)


class StepError(Exception):
    """What a step raised, rebuilt from its record. It is also of the original class, if that imports."""

    __setattr__ = Exception.__setattr__  # The original may be frozen.

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the step did not record {type(self).__name__}.{name}: an exception keeps only its plain data"
        )


def storable(text: str) -> str:
    """An error's text as it is recorded: masked, cut to size, and valid Unicode."""
    return _cut(masked(text), MAX_MESSAGE_CHARS)


def _short(text: str) -> str:
    """Most errors are never recorded, so masking waits, unless a cut could split a secret."""
    return storable(text) if len(text) > MAX_MESSAGE_CHARS else _cut(text, MAX_MESSAGE_CHARS)


def _cut(text: str, limit: int) -> str:
    if len(text) > limit:
        text = text[: limit - 6] + " [cut]"
    return text.encode(errors="backslashreplace").decode()


def _without_middle(traceback: str) -> str:
    lines = "\n".join(_cut(line, 300) for line in traceback.splitlines())
    half = MAX_TRACEBACK_CHARS // 2 - 4
    return lines if len(lines) <= MAX_TRACEBACK_CHARS else f"{lines[:half]}\n[cut]\n{lines[-half:]}"
