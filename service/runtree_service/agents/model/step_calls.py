"""The model calls that a run's steps made, as far as its log tells of them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import messages as m

from runtree.metered.records import MALFORMED
from runtree.v1.event_pb2 import RunEvent
from runtree_service.agents.model import inputs, wire_messages

NO_REQUEST = "its request is not on record"
PARTS_MISSING = "a part of its request was too large to record"
FREE = "the provider did not take it, so it cost nothing"
LOST = "its outcome is not known, so it cost all that it had reserved"


@dataclass
class StepCall:
    """One attempt. Its request is read only when asked for: a run's requests are far larger than its log."""

    sequence: int
    model: str = ""
    key: str = ""  # Of its step.
    is_reused: bool = False
    reply: inputs.Plain | None = None
    error: str = ""
    charged: str = ""
    ranges: Sequence[int] = ()
    parts: list[str] = field(default_factory=list)  # All that its run has.

    def request(self) -> dict[str, Any]:
        pairs = zip(self.ranges[::2], self.ranges[1::2], strict=True)
        lines = [line for start, count in pairs for line in self.parts[start : start + count]]
        with suppress(ValueError, *MALFORMED):  # A worker may send anything.
            if len(lines) == sum(self.ranges[1::2]) > 0:
                fields = wire_messages.request(json.loads(line) for line in lines if line)
                return fields | {"incomplete": "" if all(lines) else PARTS_MISSING}
        return {"incomplete": NO_REQUEST + self.charged}


def of(events: Sequence[RunEvent]) -> list[StepCall]:
    """A step that a fork has reused is one call here, with only its key: the original has the rest."""
    calls, parts = list[StepCall](), list[str]()
    open_ones: dict[str, StepCall] = {}
    answered: dict[int, StepCall] = {}  # Each step's last.
    keys: dict[int, str] = {}
    ended = None
    for event in events:
        keys |= {step.call: step.original_key or step.call_key for step in event.steps_requested.steps}
        if event.HasField("continued"):  # Its steps and parts count from the start again.
            answered, parts = {}, []
        elif event.HasField("reserved"):
            sent = event.reserved.request
            parts += sent.parts.split("\n")[:-1]
            call = StepCall(event.sequence, event.reserved.model, keys.get(event.call, ""))
            call.ranges, call.parts, open_ones[event.reserved.id] = sent.ranges, parts, call
            calls.append(call)
        elif ended and event.HasField("usage_reported") and event.model:  # It follows the end at once.
            used = event.usage_reported
            ended.model, ended.error = event.model, LOST * (used.estimated and not ended.reply)
            ended.charged = f". It was charged {used.input_tokens:,} tokens in and {used.output_tokens:,} out"
            answered[event.call] = ended
        elif event.HasField("step_finished"):
            if event.reused:
                key = event.call_key or keys.get(event.call, "")
                calls.append(
                    answered.setdefault(event.call, StepCall(event.sequence, key=key, is_reused=True))
                )
            if (last := answered.pop(event.call, None)) and not (last.reply or last.ranges):
                _read_old_reply(last, event.step_finished.value)
        if ended := open_ones.pop(event.reservation_ended.id, None):
            with suppress(ValueError, *MALFORMED):
                ended.reply = wire_messages.messages(json.loads(event.reservation_ended.reply))[0]
            ended.error = "" if ended.reply else FREE
    return calls


def _read_old_reply(call: StepCall, value: bytes) -> None:
    """Format 2 has the reply to `Durable()` only as the value of its step."""
    with suppress(AttributeError, ValueError):
        found = json.loads(value)
        [message] = m.ModelMessagesTypeAdapter.validate_json(json.dumps([found.get("response", found)]))
        if isinstance(message, m.ModelResponse):
            call.reply, call.error = inputs.plain([message])[0], ""
            call.model = call.model or f"{message.provider_name}:{message.model_name}"
