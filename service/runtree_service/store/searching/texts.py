"""Which of an event's values a search looks through."""

from collections.abc import Sequence
from typing import Any

from runtree.runs import ENDS
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.payload_pb2 import Blob
from runtree.values.structs import lift
from runtree_projections import words

KINDS = (
    *("spawned", "continued", "message_arrived", *sorted(ENDS)),
    *("model_responded", "tool_started", "tool_finished", "step_finished"),
)

VALUE_WORD_BYTES = 2 * words.VALUE_BYTES

Text = tuple[str | Blob, bool]  # A value, and whether it is JSON.


def with_words(known: str, text: str, is_json: bool) -> str:
    """A row's words with those of one more value. No phrase goes on from one value to the next."""
    text = _cut(text, words.VALUE_BYTES)
    if not (found := words.of(words.unescaped(text) if is_json else text)):
        return known
    padded = f" {_cut(found, VALUE_WORD_BYTES).rstrip()} "
    return known if padded in known else f"{known}|{padded}"


def texts_of(event: RunEvent) -> Sequence[Text]:
    """At most three."""
    match kind := event.WhichOneof("kind"):
        case "spawned":
            spec = event.spawned.spec
            texts = _text_and_data(spec, "prompt", "params")
            return [*texts, (" ".join(file.name for file in spec.files), False)] if spec.files else texts
        case "continued":
            return _text_and_data(event.continued.input, "prompt", "params")
        case "message_arrived":
            return _text_and_data(event.message_arrived.message, "text", "data")
        case "model_responded":  # A call that was refused, or is reused, has no other event.
            calls = event.model_responded.tool_calls
            return [(" ".join(f"{call.name} {call.arguments}" for call in calls), True)]
        case "tool_started":  # A person may have edited its arguments.
            return [(f"{event.tool_started.name} {event.tool_started.arguments}", True)]
        case "tool_finished":
            content = event.tool_finished.content
            return [(content, content.startswith(("{", "[", '"')))]
        case "step_finished" if (step := event.step_finished).tool:
            value = step.value_blob if step.HasField("value_blob") else step.value.decode(errors="ignore")
            arguments = (_or_blob(step, "tool_arguments"), True)
            return [(f"{step.tool} {step.error.message}", False), arguments, (value, True)]
        case "step_finished":
            return ()
        case _:
            texts = _text_and_data(end := getattr(event, str(kind)), "final_text", "structured")
            return (
                [*texts, (f"{end.error.reason} {end.error.message}", False)]
                if end.HasField("error")
                else texts
            )


def _text_and_data(message: Any, text: str, data: str) -> list[Text]:
    texts = [(_or_blob(message, text), False)]
    if message.HasField(data):  # Formats 1 and 2 held values as views.
        message = lift(message)
    if message.HasField(f"{data}_payload"):
        payload = getattr(message, f"{data}_payload")
        texts.append((payload.json or payload.blob, True))
    return texts


def _or_blob(message: Any, name: str) -> str | Blob:
    found: str | Blob = getattr(message, name) or (
        getattr(message, f"{name}_blob") if message.HasField(f"{name}_blob") else ""
    )
    return found


def _cut(text: str, size: int) -> str:
    return text if 4 * len(text) <= size else text[:size].encode()[:size].decode(errors="ignore")
