"""Large values at the API: whole in a request, and in a response as far as its reader takes them."""

from typing import Any, TypeVar

from google.protobuf.message import Message

from runtree.errors import refusal
from runtree.v1.event_pb2 import StepFinished
from runtree.v1.payload_pb2 import Payload
from runtree.v1.run_pb2 import RunResult
from runtree.v1.run_service_pb2 import WaitForChildrenResponse
from runtree.values.structs import lift_request
from runtree_service.api.sizes import BATCHES, MAX_MESSAGE_BYTES
from runtree_service.domain.commands.access import Caller
from runtree_service.domain.tree import large
from runtree_service.domain.tree.large import Slot
from runtree_service.engine.values import Values

M = TypeVar("M", bound=Message)

LEAD_TO_RESULTS = ("result", "results", "children", "spawn", "poll")


def taken_in(request: M) -> M:
    """With each value as a payload."""
    for slot in large.left_out(request):
        raise refusal("INVALID_FIELD", "is only for responses: send the value itself", slot.blob_name)
    return lift_request(request)


async def put_back(values: Values, slots: list[Slot], request: Any, response: Any, caller: Caller) -> None:
    """The smallest first. What stays out says so."""
    is_batch = isinstance(response, (*BATCHES, WaitForChildrenResponse))
    room = max(MAX_MESSAGE_BYTES, 0 if is_batch else caller.max_message_bytes) - response.ByteSize()
    is_event = "event" in response.DESCRIPTOR.fields_by_name and response.HasField("event")
    fitting = []
    for slot in sorted(slots, key=lambda slot: slot.blob.size):
        is_step = isinstance(slot.message, StepFinished)
        is_wanted = not is_event or (request.include_step_values if is_step else request.include_values)
        if is_wanted and (room := room - slot.blob.size) >= 0:
            fitting.append(slot)
        elif not (is_batch or is_step or isinstance(slot.message, Payload)):  # A payload's view says it.
            note = f"{slot.blob.beginning} [{slot.blob.size:,} bytes in all: read {slot.blob_name}]"
            setattr(slot.message, slot.name, note)
    await values.fill(caller.tenant, fitting)
    for result in _results(response):
        result.truncated |= bool(large.left_out(result))


def _results(response: Any) -> list[RunResult]:
    if isinstance(response, RunResult):
        return [response]
    below = (value for field, value in response.ListFields() if field.name in LEAD_TO_RESULTS)
    parts = (each for value in below for each in ([value] if isinstance(value, Message) else value))
    return [result for part in parts for result in _results(part)]
