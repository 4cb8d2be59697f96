"""The options that pick runs, which `list` shares with the commands that act on many."""

import functools
import inspect
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from runtree import Status
from runtree_service.cli.common import UNIT_SECONDS, fail, pairs

Which = dict[str, Any]  # Fields of a RunFilter.


def _option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Filters", show_default=False)


def filters(
    status: Annotated[list[Status] | None, _option("Repeat for more.")] = None,
    agent: Annotated[str | None, _option("Only this agent's.")] = None,
    schedule: Annotated[str | None, _option("Only those that this schedule started.")] = None,
    conversation: Annotated[str | None, _option("Only the turns of this conversation.")] = None,
    has_questions: Annotated[
        bool, _option("Only those with an open question, in them or below.", "--has-questions")
    ] = False,
    parked: Annotated[bool, _option("Only those that are parked.", "--parked")] = False,
    label: Annotated[list[str] | None, _option("NAME=VALUE. Repeat for more.")] = None,
    search: Annotated[str | None, _option("Only those that have all of these words.")] = None,
    error_reason: Annotated[str | None, _option("Only those whose error has this reason.")] = None,
    retried: Annotated[
        bool | None, _option("Only those that have, or have not, been retried.", "--retried/--not-retried")
    ] = None,
    since: Annotated[
        str | None, _option("Spawned from then: 2h or 3d ago, or an ISO time, in UTC by default.")
    ] = None,
    until: Annotated[str | None, _option("Spawned before then.")] = None,
) -> Which:
    """Those that were given."""
    which: Which = {"agent": agent, "schedule": schedule, "conversation": conversation, "text": search}
    which |= {"statuses": status or None, "labels": pairs(label, "--label") or None}
    which |= {"has_questions": has_questions or None, "error_reason": error_reason, "retried": retried}
    which |= {"parked": parked or None}
    which |= {"spawned_after": _time(since, "--since"), "spawned_before": _time(until, "--until")}
    return {name: value for name, value in which.items() if value is not None}


def with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `filters`, in place of its parameter `which`."""
    options = inspect.signature(filters).parameters
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "which"]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(which=filters(**{name: given.pop(name) for name in options}), **given)

    run.__signature__ = inspect.Signature([*own, *options.values()])  # type: ignore[attr-defined]
    return run


def _time(text: str | None, flag: str) -> datetime | None:
    if text is None:
        return None
    try:
        if ago := re.fullmatch(r"([0-9]+)([smhd])", text):
            return datetime.now(UTC) - timedelta(seconds=int(ago[1]) * UNIT_SECONDS[ago[2]])
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        fail(f"{flag} takes an age such as 2h, or a time such as 2026-03-01T14:00, not {text!r}")
