"""Keeps messages within what a default gRPC client takes, and errors within what is quick to mask."""

from google.protobuf.message import Message

from runtree.errors.masking import masked
from runtree.v1.run_pb2 import Error
from runtree.v1.run_service_pb2 import PollChildrenResponse, SpawnChildrenResponse, WaitForChildrenResponse
from runtree.values import structs

MAX_MESSAGE_BYTES = 4 * 1024 * 1024 - 64 * 1024
BATCHES = (SpawnChildrenResponse, PollChildrenResponse)
MAX_ERROR_CHARS, MAX_SECRET_CHARS = 48 * 1024, 24 * 1024


def cut_error(error: Error) -> None:
    """In place. A secret that the cut splits is not recognised, so all that could be part of one goes too."""
    for field in ("message", "field", "traceback"):
        if len(text := getattr(error, field)) > MAX_ERROR_CHARS:
            setattr(error, field, masked(text[:MAX_ERROR_CHARS])[:-MAX_SECRET_CHARS] + " [cut]")


def add_views(response: Message) -> None:
    """To a response on its way out, as far as there is room for them."""
    if isinstance(response, WaitForChildrenResponse):
        add_views(response.spawn if response.HasField("spawn") else response.poll)
    elif isinstance(response, BATCHES):
        _fit(response)  # First, so that no view is made only to be dropped.
        structs.fill(response)
        _fit(response)
    elif structs.fill(response):
        structs.omit_views(response, MAX_MESSAGE_BYTES)


def _fit(response: SpawnChildrenResponse | PollChildrenResponse) -> None:
    """Leaves out the largest answers, marked, until the message fits."""
    if isinstance(response, PollChildrenResponse):
        results = list(response.results)
    else:
        results = [child.result for child in response.children if child.HasField("result")]
    excess = response.ByteSize() - MAX_MESSAGE_BYTES
    for result in sorted(results, key=lambda result: -result.ByteSize()) if excess > 0 else ():
        before = result.ByteSize()
        result.final_text, result.truncated = "", True
        for field in ("final_text_blob", "structured", "structured_payload", "state", "state_payload"):
            result.ClearField(field)
        if result.HasField("error"):
            result.error.message, result.error.traceback = result.error.message[:200], ""
        excess -= before - result.ByteSize()
        if excess <= 0:
            return
