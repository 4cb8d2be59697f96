"""What OpenAI's and Anthropic's batch APIs have in common."""

from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any, NamedTuple, Protocol, Self

from runtree.metered.rules import RULES
from runtree.metered.transport import NEVER_SENT

# How far the provider's clock may be behind the database's.
SKEW_SECONDS = 900


class Line(NamedTuple):
    """One call's result, as a response to a call by itself."""

    call_id: str
    status: int
    body: Any


class Rejected(Exception):
    """The provider has run none of a batch, and never will."""

    def __init__(self, status: int, message: str, is_too_large: bool = False) -> None:
        super().__init__(message)
        self.status, self.is_too_large = status, is_too_large or status == 413

    @classmethod
    def of(cls, error: Exception) -> Self:
        return cls(getattr(error, "status_code", 503), f"its batch was not taken: {error}")


class Unclear(Exception):
    """One of the provider's batches may be the one that is looked for. That shows when it ends."""


class BatchApi(Protocol):
    """For one route, and one key. `name` is Runtree's id for a batch, and `batch_id` the provider's."""

    async def submit(self, name: str, bodies: Mapping[str, str]) -> str:
        """After any error but `Rejected`, the provider may have the batch."""

    async def find(self, name: str, calls: Collection[str], since: float, others: Collection[str]) -> str:
        """Its id, or "" if the provider does not have it. `others` are known to be other batches."""

    async def has_ended(self, batch_id: str, cancel: bool) -> bool:
        """Raises `Rejected` for one that has failed as a whole."""

    def results(self, batch_id: str) -> AsyncIterator[Line]: ...

    async def delete(self, name: str, batch_id: str, since: float) -> None:
        """All that the provider keeps of its content. Without an id, what a submission may have left."""


def error_body(message: str) -> dict[str, Any]:
    return {"type": "error", "error": {"type": "api_error", "message": message}}


def not_run(call_id: str, why: object) -> Line:
    """It is not billed, and is worth another try."""
    return Line(call_id, 503, error_body(f"its batch did not run it: {why}"))


def is_rejection(error: Exception) -> bool:
    """Otherwise the request may have been carried out."""
    status = getattr(error, "status_code", 500)
    return (status < 500 and status not in RULES["perhaps_billed"]) or isinstance(error.__cause__, NEVER_SENT)
