"""Runs and events for a terminal. Agents' text is shown as text, never as markup or control codes."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy

from google.protobuf.text_format import MessageToString
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from runtree.agents.results import STATUSES, Status
from runtree.runs import lineage
from runtree.v1.event_pb2 import HOLD_UP_BATCH, HOLD_UP_NO_HOST, HOLD_UP_QUEUE, Announced, HeldUp, RunEvent
from runtree.v1.run_pb2 import Reuse, Run, Usage
from runtree.v1.talk_pb2 import Answer, Verdict
from runtree.values.structs import lift

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
FRAME = re.compile(r'^[ |]+File "(.+)", line (\d+)', re.MULTILINE)
LOOKS = {
    Status.QUEUED: ("○", "dim"),
    Status.RUNNING: ("●", "cyan"),
    Status.AWAITING_CHILDREN: ("◐", "blue"),
    Status.PAUSED: ("‖", "yellow"),
    Status.COMPLETED: ("✓", "green"),
    Status.FAILED: ("✗", "red"),
    Status.CANCELLED: ("⊘", "dim"),
    Status.TIMED_OUT: ("!", "red"),
}
SKIPPED = "skipped: the run was parked, no host came in time, or cleanup_seconds ran out"
HOLD_UPS = {
    HOLD_UP_QUEUE: "waits for a shared limit or a permit",
    HOLD_UP_NO_HOST: "no server has its agent",
    HOLD_UP_BATCH: "waits for a provider's batch",
}


def printable(text: str) -> str:
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def shell_word(text: str) -> str:
    return printable(shlex.quote(text))


def last_frame(traceback: str) -> str:
    """As FILE:LINE, or empty."""
    frames = FRAME.findall(traceback)
    return ":".join(frames[-1]) if frames else ""


def spent(usage: Usage) -> str:
    tokens = usage.input_tokens + usage.output_tokens
    cost = f"${usage.cost_micros / 1e6:.4f}{'+' * usage.cost_incomplete}" if usage.cost_micros else ""
    if usage.plain_cost_micros and not cost.startswith(plain := f"${usage.plain_cost_micros / 1e6:.4f}"):
        cost += f" (plain {plain})"
    return " ".join(filter(None, ["~" * usage.estimated + f"{tokens:,} tokens" if tokens else "", cost]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def origin(run: Run) -> str:
    """How it came from another tree, if it did."""
    if run.rehearsal and run.forked_from:
        return f"rehearsal of {run.forked_from}"
    if run.forked_at_sequence:
        return f"fork of {run.forked_from} at {run.forked_at_sequence}"
    return f"retry of {run.forked_from}" if run.forked_from else "reused" * run.reused


def reuse(reused: Reuse) -> str:
    saved = spent(reused.saved)
    counts = f"{counted(reused.runs, 'run')} and {counted(reused.calls, 'call')}"
    return f"{counts}{saved and f', which saved {saved}'}" if reused.ByteSize() else ""


def status_text(run: Run) -> Text:
    status = STATUSES[run.status]
    mark, style = LOOKS[status]
    notes = [waits(run), "cleaning up" * is_cleaning_up(run), "retried" * bool(run.retried_by)]
    note = ", ".join(filter(None, notes))
    return Text(f"{mark} {status}", style).append(note and f" ({note})", "yellow")


def is_cleaning_up(run: Run) -> bool:
    return STATUSES[run.status].ended and not run.HasField("end_time")


def waits(run: Run) -> str:
    """Its own wait for a person or a batch, and the questions in it and below it."""
    count = run.open_questions
    questions = f"{count:,} open question{'s' * (count != 1)}" * bool(count)
    own = ["awaiting input" * run.awaiting_input, "awaiting a provider's batch" * run.awaiting_batch]
    return ", ".join(filter(None, [*own, questions]))


def verdict(answer: Answer) -> str:
    word = Verdict.Name(answer.verdict).removeprefix("VERDICT_").lower()
    word = "answered" if answer.HasField("value_payload") else word
    return one_line(f"{word}{answer.user and f' by {answer.user}'}{answer.comment and f': {answer.comment}'}")


def event_line(event: RunEvent) -> str:
    event, kind = lift(deepcopy(event)), event.WhichOneof("kind") or "unknown"
    detail = (
        MessageToString(getattr(event, kind), as_one_line=True, as_utf8=True) if kind != "unknown" else ""
    )
    if kind == "spawned":
        detail = f"{event.spawned.spec.agent}: {event.spawned.spec.prompt}"
    elif kind == "state_changed":
        detail = event.state_changed_payload.json or event.state_changed_payload.blob.beginning
    elif kind == "labelled":
        detail = " ".join(f"{name}={value}" for name, value in sorted(event.labelled.labels.items()))
    elif kind == "announced":
        detail = _announcement(event.announced)
    elif kind == "question_asked":
        detail = f"{event.question_asked.question_id} {event.question_asked.text}"
    elif kind == "question_closed":
        detail = f"{event.question_closed.answer.question_id} {verdict(event.question_closed.answer)}"
    elif kind == "message_arrived":
        message = event.message_arrived.message
        detail = f"from {message.sender}{message.topic and f' on {message.topic}'}: {message.text}"
    elif kind == "stopping":
        detail = stopping(event)
    elif kind == "cleaned_up":
        detail = "skipped" * event.cleaned_up.skipped
    elif kind == "drawn":
        detail = f"{event.call_label}: {event.drawn.value}"
    elif kind == "held_up":
        detail = _hold_up(event.held_up)
    elif kind == "continuing":
        detail = event.continuing.params_payload.json or event.continuing.prompt
    elif kind == "continued":
        detail = f"as new, with {counted(len(event.continued.unread_sequences), 'unread message')}"
    elif kind == "queued":
        detail = event.queued.reason
    elif kind == "admitted":
        detail = event.admitted.continues_run_id and f"after {event.admitted.continues_run_id}"
    elif kind == "parked":
        detail = event.parked.error.message
    elif kind == "unparked":
        detail = (
            verdict(event.unparked.answer) if event.unparked.HasField("answer") else "its code matches again"
        )
    elif kind == "model_responded":
        detail = " ".join(
            [event.model_responded.text, *(f"{c.name}()" for c in event.model_responded.tool_calls)]
        )
    return f"{event.sequence:>5} {event.run_id} {kind} {one_line(detail[:400])[:160]}".rstrip()


def stopping(event: RunEvent) -> str:
    stop = event.stopping
    until = f"until {stop.deadline.ToDatetime():%H:%M:%S} UTC at most"
    who = f"its code cleans up, {until}" if stop.HasField("deadline") else "its children clean up"
    return f"{STATUSES[stop.status]} ({stop.end.stop_reason}); {who}"


def tree(runs: Iterable[Run], height: int | None = None) -> RenderableType:
    """If it is too tall, live runs and the latest to end stay in view."""
    ordered = sorted(runs, key=lambda run: [int(n) for n in run.run_id.split(".")[1:]])
    shown = ordered
    if height and len(ordered) > height:
        rank = sorted(ordered, key=lambda run: (STATUSES[run.status] == Status.QUEUED, _seconds_ago(run)))
        keep = {ancestor for run in rank[: height - 1] for ancestor in lineage(run.run_id)}
        shown = [run for run in ordered if run.run_id in keep][: height - 1]
    lines = [_line(run, run.run_id.count(".") - ordered[0].run_id.count(".")) for run in shown]
    if len(shown) < len(ordered):
        ended = sum(run.HasField("end_time") for run in ordered)
        lines.append(
            Text(f"  … {len(ordered) - len(shown)} more; {ended} of {len(ordered)} have ended", "dim")
        )
    return Group(*lines)


@contextmanager
def live_tree(console: Console, runs: Mapping[str, Run]) -> Iterator[None]:
    """Redraws `runs` while the block changes them, if the console is a terminal."""
    if not console.is_terminal:
        yield
        return
    height = max(min(console.height - 6, 24), 4)
    with Live(
        console=console, refresh_per_second=15, get_renderable=lambda: tree(list(runs.values()), height)
    ):
        yield


def _announcement(batch: Announced) -> str:
    expected = batch.estimate
    usage = Usage(
        input_tokens=expected.tokens,
        cost_micros=expected.cost_micros,
        cost_incomplete=expected.cost_incomplete,
    )
    agents = ", ".join(dict.fromkeys(child.agent for child in batch.children))
    takes = " and ".join(filter(None, [f"{expected.wall_seconds:,.1f} s", spent(usage)]))
    bound, held = "at most" if expected.upper_bound else "about", "; held for approval" * batch.held
    return f"{expected.children} children, {bound} {takes}{held} ({agents})"


def _hold_up(held: HeldUp) -> str:
    seconds = held.uncounted.ToMilliseconds() / 1000
    return HOLD_UPS.get(held.cause, "no longer") + f"; {seconds:g} s were no work" * bool(seconds)


def _seconds_ago(run: Run) -> float:
    return -run.end_time.ToMicroseconds() if run.HasField("end_time") else float("-inf")


def _line(run: Run, depth: int) -> Text:
    line = Text("  " * depth, no_wrap=True, overflow="ellipsis")
    line.append_text(status_text(run))
    line.append(f" {one_line(run.agent)}", "bold")
    notes = ["." + run.run_id.partition(".")[2] if depth else run.run_id, origin(run), spent(run.total_usage)]
    if run.HasField("end_time") and run.HasField("start_time"):
        notes.append(f"{(run.end_time.ToMicroseconds() - run.start_time.ToMicroseconds()) / 1e6:.2f} s")
    line.append(f" {' · '.join(filter(None, notes))}", "dim")
    line.append(run.park_reason and f"  parked: {one_line(run.park_reason)}", "yellow")
    line.append(run.queue_reason and f"  {one_line(run.queue_reason)}", "yellow")
    return line.append(f"  {one_line(run.title)}")
