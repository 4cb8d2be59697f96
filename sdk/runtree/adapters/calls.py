"""A framework's work as steps. Each is known by its section, its name, `known_by`, and its order."""

import hashlib
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any, TypedDict, Unpack

from runtree.adapters.sections import in_step
from runtree.adapters.threads import in_thread
from runtree.agents.policies import Policy, marks_of
from runtree.errors import RuntreeError, refusal
from runtree.replay import passages
from runtree.replay.calls import Call
from runtree.replay.old_digests import OldDigest
from runtree.replay.open_passages import innermost
from runtree.running.invoke import running
from runtree.v1.event_pb2 import StepFinished

ONCE = Policy()
DEFAULT_RETRIES = 2  # As OpenAI's and Anthropic's SDKs have it.
NOTHING: Mapping[str, object] = MappingProxyType({})

_streams: ContextVar[bool] = ContextVar("streams", default=False)


class Unfinished(Exception):
    """A reply broke off or was cut short. `model_call` takes back its text, and tries again."""


class Identity(TypedDict, total=False):
    """The keyword arguments that all steps take."""

    known_by: Mapping[str, object]
    unseen: Sequence[object]
    old_digest: Callable[[], OldDigest]  # For an adapter that has records in store format 2.


async def step(
    name: str,
    body: Callable[[], Any],
    *,
    read_only: bool = False,
    reads: str = "",
    **identity: Unpack[Identity],
) -> Any:
    """For work that is neither a model's nor a tool's. It gives what `body` does, as JSON decodes that.

    `reads` names a thing that it only reads. A rehearsal gets what was read of that, whatever came before.
    """
    about = StepFinished(reads=hashlib.sha256(_storable(reads).encode()).hexdigest()[:20]) if reads else None
    return await _record(name, body, Policy(read_only=read_only), about, identity)


async def passage(
    name: str,
    body: Callable[[], Awaitable[object]],
    *,
    read_only: bool = False,
    signals: tuple[type[Exception], ...] = (),
) -> Any:
    """For code that makes steps and asks questions. Once it has given its JSON data, replay skips it.

    Replay also skips one that has raised, unless that was one of the framework's `signals`.
    `read_only` says that it has no effect but through its calls, so a rehearsal may run it.
    """
    if in_step():
        return await body()
    ctx, journal = running.get()
    return await passages.run_or_skip(journal, name, body, read_only, ctx.update_state, signals)


def from_the_top() -> None:
    """The passage's code is about to start again. What it has done through `ctx` is then not done twice."""
    if not in_step() and (passage := innermost()):
        passage.counts.clear()


async def model_call(
    name: str,
    send: Callable[[], Awaitable[object]],
    *,
    retries: int = DEFAULT_RETRIES,
    streams: bool = True,
    **identity: Unpack[Identity],
) -> Any:
    """`send` makes the request under a `Meter`, and gives the whole reply as JSON data."""
    streams = streams and not in_step()

    async def attempt() -> object:
        token = _streams.set(streams)
        try:
            return await send()
        finally:
            _streams.reset(token)

    # With no retries, a reply that a budget cut is still asked for again, once a person has raised it.
    policy = Policy(attempts=1 + max(retries, 1), retry_on=Unfinished)
    try:
        return await _record(name, attempt, policy, StepFinished(model_call=True), identity)
    except RuntreeError as error:  # So that the run fails with this reason, and not with STEP_ERROR.
        raise refusal(error.reason, error.message, error.field) from error


def write(text: str) -> bool:
    """Streams a piece of a reply to watchers, from within its `model_call`. Returns whether it has."""
    if is_written := bool(text and _streams.get()):
        running.get().ctx.emit(_storable(text))
    return is_written


async def tool_call(
    tool: str,
    arguments: object,
    run: Callable[[], Any],
    *,
    call_id: str = "",
    function: Callable[..., Any] | None = None,
    name: str = "",
    **identity: Unpack[Identity],
) -> Any:
    """`run` gives the result as JSON data. What @step says on the user's `function` applies.

    The step is named after the tool, and known by the tool, the arguments and the id, unless told otherwise.
    """
    text = running.get().journal.secrets.masked(arguments_as_json(arguments))
    about = StepFinished(tool=_storable(tool), tool_call_id=_storable(call_id), tool_arguments=text)
    identity.setdefault("known_by", {"tool": tool, "arguments": arguments, "id": call_id})
    policy = marks_of(function).policy if function else ONCE
    # Inside a step it has no step of its own, at which a rehearsal would stop it.
    if in_step() and running.get().ctx.is_rehearsal and not policy.read_only:
        raise running.get().journal.diverge(
            f"it would have run the tool {tool} with {text}, which is not read_only"
        )
    return await _record(name or tool, run, policy, about, identity)


def is_read_only(function: Callable[..., Any] | None) -> bool:
    """Whether @step says so of a user's function."""
    return function is not None and marks_of(function).policy.read_only


def arguments_as_json(arguments: object) -> str:
    return _storable(json.dumps(arguments, ensure_ascii=False, separators=(",", ":"), default=str))


async def _record(
    name: str, body: Callable[[], Any], policy: Policy, about: StepFinished | None, identity: Identity
) -> Any:
    is_async = inspect.iscoroutinefunction(body)
    if in_step():
        value = body() if is_async else await in_thread(body)
        return await value if inspect.isawaitable(value) else value
    ctx, journal = running.get()
    known = journal.digester.of_values(identity.get("known_by", NOTHING).items(), identity.get("unseen", ()))
    # Opaque, since what a framework asks follows from all that came before.
    call = Call("", known._replace(opaque=True), old_digest=identity.get("old_digest"), about=about)
    return await ctx._step(call, name, partial(policy.attempt, body, is_async), policy, None)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
