"""A tree's spans, each made from the event that ends it. Their ids are the same on any replica."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from runtree.runs import ENDS
from runtree.tasks.tracing import span_id_after
from runtree.v1 import run_pb2 as pb
from runtree.v1.event_pb2 import ModelResponded, RunEvent, StepFinished, ToolCall, ToolFinished
from runtree_service.domain.budgets.reservations import Reservation, Reserved
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tracing import steps_key, tool_key
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree, micros

Attributes = dict[str, str | int | bool | list[str]]

# A model can name any tool, at any length.
NAME_CHARS = 64
STEP_LABEL = "the step "
MODEL_CALL_ENDS = frozenset({"model_responded", "model_failed", "summarized", "reservation_ended"})


@dataclass(slots=True)
class Span:
    id: int
    parent_id: int  # Zero for the root's.
    name: str
    start: int  # Microseconds since the epoch.
    end: int
    attributes: Attributes
    # Only ever a reason: an error's message may quote a prompt.
    error: str = ""
    remote: bool = False


def derive_id(key: str, size: int = 8) -> int:
    """A hash, because ratio samplers need evenly spread ids. Zero is not a valid one."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=size).digest()) or 1


class TreeSpans:
    """Follows one tree's commits. All that it keeps is the model calls in flight."""

    def __init__(self) -> None:
        self._model_calls: dict[tuple[str, str], Span] = {}  # By run and reservation.

    def resume(self, tree: Tree) -> None:
        """For a tree that another owner has begun."""
        for run in (run for run in tree.runs.values() if Reserved in run.slices):
            for name, reservation in run[Reserved].own.items():
                self._model_calls[run.id, name] = _model_call(run, reservation, tree.version)

    def ended_by(self, tree: Tree, events: Sequence[RunEvent]) -> list[Span]:
        spans = list[Span]()
        unbilled: dict[str, Span] = {}  # By run. A model call's usage follows its end.
        for event in events:
            run, kind = tree.runs[event.run_id], event.WhichOneof("kind")
            if kind in ENDS:
                spans += [*_cut_short(run, event), _run(run)]
            elif event.reused:
                continue  # It did not happen again.
            elif kind == "step_finished":
                spans.append(_step(run, event, event.call, event.step_finished))
            elif kind == "call_cancelled":
                call = run[Calls].numbered.get(event.call)
                if call and call.answer is None and call.label.startswith(STEP_LABEL):
                    spans.append(_unfinished_step(run, event, event.call, ""))
            elif kind == "tool_finished":
                error = "TOOL_ERROR" if event.tool_finished.is_error else ""
                spans.append(_tool_call(run, event, event.tool_finished, error))
            elif kind in ("model_requested", "reserved"):
                self._begin_model_call(run, event)
            elif kind in MODEL_CALL_ENDS and (span := self._end_model_call(event)):
                spans.append(span)
                unbilled[run.id] = span
            elif kind == "usage_reported" and not event.report:
                span = unbilled.pop(run.id, None) or self._model_calls.get((run.id, ""))
                if span:
                    span.attributes |= _usage(event.usage_reported)
        return spans

    def _begin_model_call(self, run: Run, event: RunEvent) -> None:
        own, of_step = event.model_requested, event.reserved
        usage = of_step.usage if event.HasField("reserved") else own.reserved
        made = Reservation(usage, of_step.model or own.model, event.call, micros(event.time))
        self._model_calls[run.id, of_step.id] = _model_call(run, made, event.sequence)

    def _end_model_call(self, event: RunEvent) -> Span | None:
        if span := self._model_calls.pop((event.run_id, event.reservation_ended.id), None):
            span.id = derive_id(f"{event.run_id}/{event.sequence}")
            span.end, span.error = micros(event.time), event.model_failed.reason
            if event.HasField("model_responded"):
                span.attributes["gen_ai.response.finish_reasons"] = [_finish_reason(event.model_responded)]
        return span


def _run(run: Run) -> Span:
    assert run.result is not None and run.ended_at is not None
    terms, result = run.terms, run.result
    attributes: Attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": terms.spec.agent,
        "runtree.run.id": run.id,
        "runtree.run.status": pb.RunStatus.Name(result.status).removeprefix("RUN_STATUS_").lower(),
        "runtree.run.stop_reason": result.stop_reason,
        "runtree.tenant": terms.tenant,
        **_model(terms.spec.model),
        **_usage(result.usage),
    }
    error = ""
    if result.status in (pb.RUN_STATUS_FAILED, pb.RUN_STATUS_TIMED_OUT):
        error = result.error.reason or result.stop_reason.upper()
    parent = derive_id(run.parent.id) if run.parent else 0
    name = f"invoke_agent {terms.spec.agent}"
    return Span(derive_id(run.id), parent, name, run.spawned_at, run.ended_at, attributes, error)


def _cut_short(run: Run, end: RunEvent) -> Iterator[Span]:
    """The steps and tool calls that were under way when their run ended."""
    unsettled = run[Calls].unsettled
    for number in (key for key in unsettled if isinstance(key, int)):
        yield _unfinished_step(run, end, number, "ABORTED")
    events = run[Transcript].events if unsettled else ()
    for call in {
        e.tool_started.id: e.tool_started for e in events if e.tool_started.id in unsettled
    }.values():
        yield _tool_call(run, end, call, "ABORTED")


def _step(run: Run, end: RunEvent, number: int, step: StepFinished) -> Span:
    """One span covers all its attempts. A quick step is not on record before its end."""
    start = micros(end.time) - max(step.elapsed.seconds * 10**6 + step.elapsed.nanos // 1000, 0)
    if end.sequence > run.first_sequence and (call := run[Calls].numbered.get(number)):
        start = min(start, micros(call.opened.time))
    name = step.name[:NAME_CHARS]
    attributes: Attributes = {"runtree.run.id": run.id, "runtree.step.name": name}
    name = f"step {name}"
    if step.tool:  # A framework's.
        name = f"execute_tool {step.tool[:NAME_CHARS]}"
        attributes |= _tool(step.tool, step.tool_call_id)
    span_id, start = _step_id(run, number, end.sequence), max(start, run.spawned_at)
    return Span(span_id, derive_id(run.id), name, start, micros(end.time), attributes, step.error.reason)


def _unfinished_step(run: Run, end: RunEvent, number: int, reason: str) -> Span:
    name = run[Calls].numbered[number].label.removeprefix(STEP_LABEL).strip("'\"")
    return _step(run, end, number, StepFinished(name=name, error=pb.Error(reason=reason)))


def _step_id(run: Run, number: int, sequence: int) -> int:
    segment = run.segment - (sequence < run.first_sequence)  # The tree can be ahead of its commits.
    return span_id_after(derive_id(steps_key(run.id, segment)), number)


def _tool_call(run: Run, end: RunEvent, call: ToolCall | ToolFinished, error: str) -> Span:
    start = micros(end.time)  # A refused call never starts, and a crash can start one twice.
    for event in reversed(run[Transcript].events):
        if event.tool_started.id == call.id:
            start = micros(event.time)
        elif event.HasField("model_responded") and event.sequence < end.sequence:
            break
    span_id, name = derive_id(tool_key(run.id, call.id)), f"execute_tool {call.name[:NAME_CHARS]}"
    attributes = _tool(call.name, call.id) | {"runtree.run.id": run.id}
    return Span(span_id, derive_id(run.id), name, start, micros(end.time), attributes, error)


def _model_call(run: Run, made: Reservation, sequence: int) -> Span:
    """It gets its id and its end when it ends."""
    attributes: Attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.max_tokens": made.usage.output_tokens,
        "runtree.run.id": run.id,
        **_model(made.model),
    }
    parent = _step_id(run, made.step, sequence) if made.step else derive_id(run.id)
    name = f"chat {made.model.partition(':')[2][:NAME_CHARS]}"
    return Span(0, parent, name, made.since, made.since, attributes, remote=True)


def _tool(name: str, call_id: str) -> Attributes:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name[:NAME_CHARS],
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.type": "function",
    }


def _finish_reason(response: ModelResponded) -> str:
    if response.cut_by:
        return "content_filter" if response.cut_by == "error" else "length"
    return "tool_call" if response.tool_calls else "stop"


def _model(model: str) -> Attributes:
    provider, _, name = model.partition(":")
    if not name:
        return {}
    provider = "openai" if provider == "openai-chat" else provider
    return {"gen_ai.provider.name": provider, "gen_ai.request.model": name}


def _usage(usage: pb.Usage) -> Attributes:
    if not usage.ByteSize():
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "runtree.usage.cost_micros": usage.cost_micros,
        "runtree.usage.plain_cost_micros": usage.plain_cost_micros,
        "runtree.usage.estimated": usage.estimated,
        "runtree.usage.cost_incomplete": usage.cost_incomplete,
    }
