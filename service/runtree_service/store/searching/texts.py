"""Which of an event's values a search looks through."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from runtree.runs import ENDS
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.payload_pb2 import Blob
from runtree.values.structs import lift

KINDS = (
    *("spawned", "continued", "message_arrived", *sorted(ENDS)),
    *("model_responded", "tool_started", "tool_finished", "step_finished"),
)


class Text(NamedTuple):
    value: str | Blob
    is_json: bool = False


def texts_of(event: RunEvent) -> Sequence[Text]:
    """At most three."""
    match kind := event.WhichOneof("kind"):
        case "spawned":
            spec = event.spawned.spec
            texts = _text_and_data(spec, "prompt", "params")
            return [*texts, Text(" ".join(file.name for file in spec.files))] if spec.files else texts
        case "continued":
            return _text_and_data(event.continued.input, "prompt", "params")
        case "message_arrived":
            return _text_and_data(event.message_arrived.message, "text", "data")
        case "model_responded":  # A call that was refused, or is reused, has no other event.
            calls = event.model_responded.tool_calls
            return [Text(" ".join(f"{call.name} {call.arguments}" for call in calls), is_json=True)]
        case "tool_started":  # A person may have edited its arguments.
            return [Text(f"{event.tool_started.name} {event.tool_started.arguments}", is_json=True)]
        case "tool_finished":
            content = event.tool_finished.content
            return [Text(content, is_json=content.startswith(("{", "[", '"')))]
        case "step_finished" if (step := event.step_finished).tool:
            value = step.value_blob if step.HasField("value_blob") else step.value.decode(errors="ignore")
            arguments = Text(_or_blob(step, "tool_arguments"), is_json=True)
            return [Text(f"{step.tool} {step.error.message}"), arguments, Text(value, is_json=True)]
        case "step_finished":
            return ()
        case _:
            texts = _text_and_data(end := getattr(event, str(kind)), "final_text", "structured")
            return (
                [*texts, Text(f"{end.error.reason} {end.error.message}")] if end.HasField("error") else texts
            )


def _text_and_data(message: Any, text: str, data: str) -> list[Text]:
    texts = [Text(_or_blob(message, text))]
    if message.HasField(data):  # Formats 1 and 2 held values as views.
        message = lift(message)
    if message.HasField(f"{data}_payload"):
        payload = getattr(message, f"{data}_payload")
        texts.append(Text(payload.json or payload.blob, is_json=True))
    return texts


def _or_blob(message: Any, name: str) -> str | Blob:
    found: str | Blob = getattr(message, name) or (
        getattr(message, f"{name}_blob") if message.HasField(f"{name}_blob") else ""
    )
    return found
