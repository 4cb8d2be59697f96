"""A run's calls. Steps, tool calls and model calls are requested, attempted and settled.
The other calls are opened and answered."""

from dataclasses import dataclass, field
from typing import Any

from google.protobuf.duration_pb2 import Duration

from runtree.errors import RuntreeError
from runtree.runs import ENDS
from runtree.v1 import event_pb2 as ev
from runtree.v1.action_pb2 import Action
from runtree.v1.run_pb2 import Error
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree, micros

# Names work that has an effect: a step by its number, a tool call by its id.
Key = int | str
MODEL_CALL: Key = "model"


@dataclass(slots=True, eq=False)
class Call:
    """Any call but a model's or a tool's has a number."""

    number: int
    label: str
    digest: bytes
    key: str  # Its identity. Only code's calls have one, and none from before format 3.
    original_key: str
    opened: ev.RunEvent
    answer: ev.RunEvent | None = None
    cancelled: ev.CallCancelled | None = None
    step_key: str = ""  # If a retry has inherited it.
    approved_arguments: tuple[str, ...] = ()  # Those that may change, and leave it the same call.
    in_cleanup: bool = False
    request: ev.StepsRequested.Step | None = None


@dataclass(slots=True)
class Calls:
    """A run's calls, as the log has them."""

    numbered: dict[int, Call] = field(default_factory=dict)
    waits: dict[int, Call] = field(default_factory=dict)  # Those that the tree itself will answer.
    news: list[tuple[Call, ev.RunEvent]] = field(default_factory=list)  # For the code, in log order.
    unsettled: dict[Key, int] = field(default_factory=dict)  # Work, with its attempts on record.
    working: set[int] = field(default_factory=set)  # The unsettled steps that do not wait.
    asks_again: bool = False  # Replay waits at a changed question, and the steps behind it cannot run.


def is_over(run: Run, number: int) -> bool:
    call = run[Calls].numbered.get(number)
    return call is not None and (call.answer is not None or call.cancelled is not None)


def identity(named: Action | ev.RunEvent) -> dict[str, Any]:
    """The fields that tie an event to the code's call."""
    return {
        "call": named.call,
        "call_label": named.call_label,
        "call_digest": named.call_digest,
        "call_key": named.call_key,
        "original_key": named.original_key,
    }


def next_identity(run: Run, label: str = "") -> dict[str, Any]:
    """The same for a model or an outside caller, which do not number their calls."""
    return {"call": len(run[Calls].numbered) + 1, "call_label": label}


def request_steps(
    tree: Tree, run: Run, request: ev.StepsRequested, rules: Rules
) -> list[ev.StepsRequested.Step]:
    """Returns those that are new."""
    if not run.cleaning:
        tree.require_room(rules.limits)
    steps = {step.call: step for step in request.steps if step.call and step.call not in run[Calls].numbered}
    for step in () if run.terms.rehearsal else steps.values():
        step.ClearField("about")
    if steps:
        tree.record(run, steps_requested=ev.StepsRequested(steps=steps.values()))
    return list(steps.values())


def settle_step(tree: Tree, run: Run, action: Action, rules: Rules) -> None:
    step = action.step
    try:
        checks.size(len(step.value), rules.limits.max_result_bytes, f"the value of step {step.name!r}")
        checks.size(len(step.exception), rules.limits.max_turn_bytes, f"the value of step {step.name!r}")
    except RuntreeError as error:
        step.value = step.exception = b""
        step.error.CopyFrom(Error(reason=error.reason, message=str(error)))
    if len(step.tool_arguments) > rules.limits.max_result_bytes:
        step.tool_arguments = ""
    tree.record(run, **identity(action), step_finished=step)


def sleep(tree: Tree, run: Run, duration: Duration, rules: Rules, call: dict[str, Any]) -> None:
    tree.require_room(rules.limits)
    sleeping = ev.Sleeping()
    sleeping.deadline.FromMicroseconds(tree.now + checks.duration(duration, "seconds"))
    tree.record(run, **call, sleeping=sleeping)


def draw(tree: Tree, run: Run, action: Action, rules: Rules) -> None:
    if not run.cleaning:
        tree.require_room(rules.limits)
    checks.size(action.draw.ByteSize(), rules.limits.max_result_bytes, "draw.value")
    tree.record(run, **identity(action), drawn=action.draw)


def cancel(tree: Tree, run: Run, action: Action, rules: Rules) -> None:
    """Recorded even if the call has its answer by now: the code never saw that."""
    call = run[Calls].numbered.get(action.call)
    if call is None and not run.cleaning:
        tree.require_room(rules.limits)
    if call is None or call.cancelled is None or action.cancel.superseded:
        tree.record(run, **identity(action), call_cancelled=action.cancel)


def requested(run: Run, key: Key) -> None:
    made = run[Calls]
    made.unsettled.setdefault(key, 0)
    if isinstance(key, int) and key not in made.waits:
        made.working.add(key)


def attempted(run: Run, key: Key) -> None:
    unsettled = run[Calls].unsettled
    unsettled[key] = unsettled.get(key, 0) + 1


def settled(run: Run, key: Key) -> None:
    made = run[Calls]
    if made.unsettled.pop(key, None) is not None and isinstance(key, int):
        made.working.discard(key)
    run.stalls = 0


def opened(run: Run, event: ev.RunEvent) -> Call:
    numbered, number = run[Calls].numbered, event.call
    run.stalls = 0
    if number not in numbered:
        _add(run, event, event)
    return numbered[number]


def _add(run: Run, named: ev.RunEvent | ev.StepsRequested.Step, event: ev.RunEvent) -> None:
    identity = named.call, named.call_label, named.call_digest, named.call_key, named.original_key
    run[Calls].numbered[named.call] = Call(*identity, event, in_cleanup=run.cleaning)


def waiting(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    call = run[Calls].waits[event.call] = opened(run, event)
    run[Calls].working.discard(event.call)
    if run.is_forked and call.opened is event:  # Its code's next calls wait for word of it.
        run[Calls].news.append((call, event))


def answered(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    call = _closed(run, event)
    call.answer = event
    if event.WhichOneof("kind") in ("question_closed", "step_finished"):
        run[Calls].asks_again = False
    run[Calls].news.append((call, event))


def _closed(run: Run, event: ev.RunEvent) -> Call:
    call = opened(run, event)
    run[Calls].waits.pop(call.number, None)
    settled(run, call.number)
    return call


def _cancelled(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    _closed(run, event).cancelled = event.call_cancelled
    run[Calls].asks_again |= event.call_cancelled.superseded


def _steps_requested(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    for step in event.steps_requested.steps:
        _add(run, step, event)
        run[Calls].numbered[step.call].request = step
        requested(run, step.call)


def _sleeping(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    waiting(tree, run, event)
    tree.set_deadline(micros(event.sleeping.deadline), run, event.call, _wake)


def _wake(tree: Tree, run: Run, number: int) -> None:
    if number in run[Calls].waits:
        tree.record(run, call=number, woke=ev.Woke())


def _drawn(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    _add(run, event, event)


def _stopping(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    if run.cleaning:
        run[Calls].news.append((Call(0, "", b"", "", "", event), event))


def _ended(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run[Calls].waits.clear()


APPLY: dict[str, Apply] = {
    "steps_requested": _steps_requested,
    "call_cancelled": _cancelled,
    "sleeping": _sleeping,
    "drawn": _drawn,
    "stopping": _stopping,
    **dict.fromkeys(("step_finished", "woke", "refused"), answered),
    **dict.fromkeys(ENDS, _ended),
}
