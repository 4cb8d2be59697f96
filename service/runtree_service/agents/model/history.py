"""A run's transcript as a provider's messages, and back."""

import json
import math
from collections.abc import Sequence

from pydantic_ai import messages as m
from pydantic_ai.usage import RequestUsage

from runtree.runs import SUMMARY_HEADING
from runtree.v1.event_pb2 import RUNNER_MODEL, ModelResponded, ToolCall, ToolFinished
from runtree.v1.run_pb2 import SPAWN_MODE_INLINE
from runtree.values import from_payload
from runtree_service.agents.model import attachments, images
from runtree_service.agents.model.at_hand import whole
from runtree_service.agents.model.replies import cut
from runtree_service.domain import views
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.children import family
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree.run import Run

FORMAT = "pydantic-ai/2"
# What a provider may add around one message part, in tokens.
PART_OVERHEAD = 16
BYTES_PER_TOKEN = 3  # Prose has about four.
SENT_FIELDS = ("content", "args", "tool_name", "tool_call_id", "signature")  # Of a part.
STOPPED = "that turn ended during this call, so its outcome is unknown"
NEVER_BEGUN = "that turn ended before this call was made"
WITHHELD = "[left out: the model's provider refused it]"


# One event of a run's transcript, as messages that must stay together, with its sequence.
Exchange = tuple[float, list[m.ModelMessage]]


def of(run: Run, earlier_turns: Sequence[m.ModelMessage], reply_bytes: int) -> list[m.ModelMessage]:
    """All that a run's model is shown. `earlier_turns` are those of its `head`."""
    if run[Transcript].summary is not None:
        return since_summary(run, reply_bytes)
    return inherited(run, earlier_turns, reply_bytes) + own(run, reply_bytes)


def head(run: Run) -> Run:
    """The run whose earlier turns this one is shown: an inline child continues its parent's transcript."""
    return next(each for each in run.lineage() if each.terms.mode != SPAWN_MODE_INLINE)


def inherited(run: Run, earlier_turns: Sequence[m.ModelMessage], reply_bytes: int) -> list[m.ModelMessage]:
    if run.parent and run.terms.mode == SPAWN_MODE_INLINE:
        return of(run.parent, earlier_turns, reply_bytes)
    return list(earlier_turns)


def since_summary(run: Run, reply_bytes: int) -> list[m.ModelMessage]:
    """The run's own part, with its latest summary in place of what that stands for."""
    messages = [message for _, exchange in unsummarised(run, reply_bytes) for message in exchange]
    if (event := run[Transcript].summary) is None:
        return [prompt(run), *messages]
    summary = said(SUMMARY_HEADING + event.summarized.text)
    return (
        [prompt(run), summary, *messages]
        if event.summarized.through_sequence
        else [summary, prompt(run), *messages]
    )


def unsummarised(run: Run, reply_bytes: int) -> list[Exchange]:
    event = run[Transcript].summary
    kept = _exchanges(run, reply_bytes, event.summarized.through_sequence if event else 0)
    for message in (
        message for at, exchange in kept if event and at < event.sequence for message in exchange
    ):
        if isinstance(message, m.ModelResponse):
            message.usage = RequestUsage()  # It counted what the summary has replaced.
    return kept


def own(run: Run, reply_bytes: int) -> list[m.ModelMessage]:
    """All that the run and its inline children have added."""
    return [prompt(run), *(message for _, exchange in _exchanges(run, reply_bytes) for message in exchange)]


def prompt(run: Run) -> m.ModelMessage:
    if not run[Transcript].withheld_after:
        return said(WITHHELD)
    spec = whole(run.terms.spec)
    given = from_payload(spec.params_payload)
    params = json.dumps(given, ensure_ascii=False) if given else ""
    words = "\n\n".join(filter(None, [spec.prompt, params and f"Parameters: {params}"]))
    return attachments.prompt(words or "Begin.", spec.files)


def said(text: str) -> m.ModelMessage:
    return m.ModelRequest([m.UserPromptPart(text)])


def tokens(messages: Sequence[m.ModelMessage]) -> int:
    """An estimate: the provider's latest count, and a guess at what came after."""
    for at in reversed(range(len(messages))):
        if isinstance(last := messages[at], m.ModelResponse) and last.usage.input_tokens:
            return last.usage.total_tokens + size(messages[at + 1 :]) // BYTES_PER_TOKEN
    return size(messages) // BYTES_PER_TOKEN


def size(messages: Sequence[m.ModelMessage], model: str = "") -> int:
    """An upper bound in tokens, but for files: no tokenizer makes more of them than there are bytes."""
    parts = [part for message in images.without(messages) for part in message.parts]
    texts = (str(getattr(part, field, None) or "") for part in parts for field in SENT_FIELDS)
    return (
        sum(len(text.encode()) for text in texts)
        + PART_OVERHEAD * len(parts)
        + images.tokens(messages, model)
        + attachments.size(messages)
    )


def storable(text: str) -> str:
    """Half a surrogate pair is valid JSON but not valid text, so it is spelled out."""
    return text.encode(errors="backslashreplace").decode()


def to_event(response: m.ModelResponse, turn: int) -> ModelResponded:
    event = ModelResponded(input_tokens=response.usage.input_tokens, message_format=FORMAT)
    for part in response.parts:
        if isinstance(part, m.TextPart | m.ThinkingPart):
            part.content = storable(part.content)
        if isinstance(part, m.TextPart):
            event.text += part.content
        elif isinstance(part, m.ToolCallPart):
            part.args = (
                storable(part.args if isinstance(part.args, str) else json.dumps(part.args or {})) or "{}"
            )
            part.tool_name = storable(part.tool_name)
            # Providers reuse their own ids, or leave them out.
            call_id = f"{turn}.{len(event.tool_calls) + 1}"
            event.tool_calls.append(ToolCall(id=call_id, name=part.tool_name, arguments=part.args))
    event.message = m.ModelMessagesTypeAdapter.dump_json([response], exclude_none=True)
    return event


def response_of(event: ModelResponded) -> m.ModelResponse:
    [response] = m.ModelMessagesTypeAdapter.validate_json(event.message)
    assert isinstance(response, m.ModelResponse)
    return response


def _exchanges(run: Run, reply_bytes: int, after: int = 0) -> list[Exchange]:
    events, exchanges = run[Transcript].events, list[Exchange]()
    inline = [c for c in run.children if c.terms.mode == SPAWN_MODE_INLINE and c.ended and c.started_at]
    results = {e.tool_finished.id: e.tool_finished for e in events if e.HasField("tool_finished")}
    withheld_after = run[Transcript].withheld_after
    for event in events:
        if event.HasField("tool_finished") and event.sequence > withheld_after:
            results[event.tool_finished.id] = ToolFinished(
                content=WITHHELD, is_error=event.tool_finished.is_error
            )
    for event in events:
        if event.sequence > withheld_after:
            break
        if event.HasField("prompted") and event.sequence > after:
            exchanges.append((event.sequence, [said(event.prompted.text)]))
        elif event.HasField("model_responded"):
            # Nothing may come between a call and its result, so inline children go before the turn
            # that spawned them. That is also where they joined the conversation.
            calls, spawned = {call.id for call in event.model_responded.tool_calls}, []
            while inline and run[Calls].numbered[inline[0].terms.parent_call].label in calls:
                spawned.append(inline.pop(0))
            if event.sequence > after:
                messages = [message for child in spawned for message in own(child, reply_bytes)]
                if run.ended or calls <= results.keys():
                    messages += _turn(run, event.model_responded, results)
                exchanges.append((event.sequence, messages))
    last = [message for child in inline for message in own(child, reply_bytes)]
    if words := _last_words(run, reply_bytes):
        last.append(m.ModelResponse([m.TextPart(words)]))
    return [*exchanges, (math.inf, last)] if last else exchanges


def _last_words(run: Run, reply_bytes: int) -> str:
    """What an ended run said that is in no response: code's answer, or a reply that was stopped."""
    if run.result is None or run[Transcript].withheld_after < math.inf:
        return ""
    if run.terms.runner != RUNNER_MODEL:
        return _code_reply(run, reply_bytes)
    text = whole(run.result).final_text
    is_new = text and all(text != event.model_responded.text for event in run[Transcript].events)
    return f"{cut(text, reply_bytes)}\n[stopped here]" if is_new else ""


def _code_reply(run: Run, reply_bytes: int) -> str:
    """No token limit holds back code, so the replies of its batch share the room of one."""
    assert run.result
    batch = len(family.batch_of(run).announced.children) if run.parent else 1
    text = views.reply(whole(run.result)) or "Done."
    kept = cut(text, reply_bytes // batch)
    return text if kept == text else f"{kept}\n[cut at character {len(kept)} of {len(text)}]"


def _turn(run: Run, event: ModelResponded, results: dict[str, ToolFinished]) -> list[m.ModelMessage]:
    response = response_of(event)
    asked = [part for part in response.parts if isinstance(part, m.ToolCallPart)]
    returns = []
    for part, call in zip(asked, event.tool_calls, strict=True):
        began = run[Calls].unsettled.get(call.id)
        result = results.get(call.id) or ToolFinished(
            content=STOPPED if began else NEVER_BEGUN, is_error=True
        )
        content = f"Error: {result.content}" if result.is_error else result.content
        returns.append(images.tool_return(part, content, result.images))
    return [response, m.ModelRequest(returns)] if returns else [response]
