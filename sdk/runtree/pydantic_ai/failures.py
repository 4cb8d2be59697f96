"""What a failed model request means: whether it was billed, and whether to try again."""

from pydantic_ai import exceptions as e

from runtree import adapters


class Unfinished(e.ModelConnectionError, adapters.Unfinished):
    """A reply broke off. Only a new attempt at its step takes back the text that watchers have seen."""


def was_free(error: BaseException) -> bool:
    """For a request that the meter did not see, and whose stream never opened."""
    if isinstance(error, e.ModelHTTPError) and not error.in_stream:
        return adapters.was_free(error.status_code)
    unserved = isinstance(error, e.UserError | e.ModelOverloadedError | e.ModelRateLimitError)
    return unserved or getattr(error, "phase", None) in ("connect", "pool")


def pause_after(error: Exception, failures: int) -> float | None:
    """The seconds before the next try. None if another would be of no use."""
    retry_after = getattr(error, "retry_after", None)
    if isinstance(error, e.ModelHTTPError) and not error.in_stream:
        return adapters.pause_before_retry(failures, error.status_code, error.headers, retry_after)
    is_passing = isinstance(error, e.ModelConnectionError | e.ModelUnavailableError | e.ModelServerError)
    return adapters.pause_before_retry(failures, retry_after=retry_after) if is_passing else None
