"""Follows a run to its end, and reports how it went."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing

import typer

from runtree import File, Result, RunHandle, Status
from runtree.agents.results import to_result
from runtree.errors import from_proto
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_pb2 import Run, RunResult
from runtree_projections import summaries
from runtree_service.cli import render
from runtree_service.cli.common import EXIT_CODES, print_json, warn


class Refusals:
    """The children that a tree was refused. Their parents go on without them, and may well complete."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()  # By reason.
        self._first: dict[str, str] = {}

    def note(self, event: RunEvent) -> None:
        for child in event.announced.children:
            if reason := child.error.reason:
                self._counts[reason] += 1
                self._first.setdefault(reason, f"the first in run {event.run_id}: {from_proto(child.error)}")

    def warn(self) -> None:
        for reason, count in self._counts.items():
            children = "1 child was" if count == 1 else f"{count:,} children were"
            warn(render.one_line(f"{children} refused, {self._first[reason]} [{reason}]"))


async def follow(
    handle: RunHandle, runs: dict[str, Run], on_event: Callable[[RunEvent], None] = lambda _: None
) -> Refusals:
    """Keeps `runs` current until the run ends. Detached runs may go on."""
    refusals = Refusals()
    async with aclosing(handle.events(include_descendants=True)) as events:
        async for event in events:
            summaries.fold(runs, event)
            refusals.note(event)
            on_event(event)
            if runs[handle.run_id].HasField("end_time"):
                break
    return refusals


async def conclude(handle: RunHandle, as_json: bool) -> None:
    """Prints the answer of a run that has ended, and exits with the code for its status."""
    proto = (await handle.get()).result
    result = to_result(proto)
    if as_json:
        print_json(proto)
    elif text := answer(result):
        print(render.printable(text) if sys.stdout.isatty() else text)
    warn_of_loose_ends(proto)
    if result.status in EXIT_CODES:
        print(trouble(proto), file=sys.stderr)
        if result.status != Status.CANCELLED and "." not in result.run_id:
            print(_how_to_retry(result), file=sys.stderr)
        raise typer.Exit(EXIT_CODES[result.status])


def _how_to_retry(result: Result) -> str:
    flags = {"token_budget": "--max-tokens", "cost_budget": "--max-cost-micros"}
    retry = f"`runtree retry {result.run_id}`"
    if flag := flags.get(result.stop_reason):
        return f"{retry} goes on from there, with a fresh budget that {flag} can raise."
    return f"After a fix, {retry} redoes only what failed."


def warn_of_loose_ends(result: RunResult) -> None:
    if result.cleanup_skipped:
        warn(f"the run's clean-up was {render.SKIPPED}")
    if unread := result.unread_messages:
        warn(f"the run ended with {unread:,} unread message{'s' * (unread != 1)}")


def trouble(proto: RunResult) -> str:
    """Why a run that has ended did not complete, or nothing."""
    result, frame = to_result(proto), render.last_frame(proto.error.traceback)
    why = f"{result.error or result.stop_reason}{f' (at {frame})' if frame else ''}"
    return f"{result.status}: {render.printable(why)}" if result.status in EXIT_CODES else ""


def answer(result: Result) -> str:
    if result.final_text or result.structured is None:
        return result.final_text
    return json.dumps(result.structured, indent=2, default=File.to_json)
