"""A passage is code that makes calls, and whose result is recorded as well, so that replay can skip it.

Its record is a draw, which holds the result and the keys of those calls. A draw is part of its event, so
a large result is recorded by one last step instead.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from runtree.replay import exceptions
from runtree.replay.arguments import NO_ARGUMENTS, PART_BYTES
from runtree.replay.calls import Call
from runtree.replay.exchange import passages
from runtree.replay.journal import Journal
from runtree.v1.action_pb2 import Action, Outcome
from runtree.v1.event_pb2 import StepFinished
from runtree.v1.worker_service_pb2 import RecordedCall
from runtree.values import from_json, to_json
from runtree.values.secrets import refuse_secrets

STEP = "the step "
MAX_INLINE_CHARS = 16 * 1024


async def run_or_skip(
    journal: Journal, name: str, body: Callable[[], Awaitable[object]], read_only: bool
) -> Any:
    end = Call(f"the result of {name[:100]!r}")
    journal.keys.give(end)
    if record := journal.history.find(end.key) or _in_original(journal, end.key):
        keys, *inline = from_json(text := record.drawn)
        last = await _skip(journal, keys)
        journal.draw(end, text)
        return inline[0] if inline else from_json(last.step.value)
    if journal.assignment.rehearsal and not read_only:  # No record has this step, so the run ends at it.
        await journal.call(Call(f"the code of {name[:100]!r}", attempt=_never))
    made: list[Call | str] = []
    token = passages.set((*passages.get(), made))
    try:
        result = to_json(await body(), end.label)
        if journal.secrets:
            refuse_secrets(journal.secrets, result.encode(), end.label)
        if is_large := len(result) > MAX_INLINE_CHARS:
            result = await _store(journal, end.label, result)
    finally:
        passages.reset(token)
    keys = to_json([each if isinstance(each, str) else each.recorded_key for each in made], "keys")
    journal.draw(end, f"[{keys}]" if is_large else f"[{keys},{result}]", inherits=False)
    return from_json(result)


def _in_original(journal: Journal, key: str) -> RecordedCall | None:
    """A rehearsal is not given the records of model and tool calls, and skips no passage that made one."""
    if not (originals := journal.originals) or not (record := originals.find(key)):
        return None
    is_whole = not journal.assignment.rehearsal or all(map(originals.find, from_json(record.drawn)[0]))
    return record if is_whole else None


async def _never(call: Call) -> Action:
    raise RuntimeError(f"{call.label} must not run, and yet it is due")


async def _store(journal: Journal, name: str, result: str) -> str:
    async def give(call: Call) -> Action:
        return Action(step=StepFinished(name=name[:100], value=result.encode()))

    # Opaque, so that a fork in which the passage has run again does not get the old result.
    call = Call(f"{STEP}for {name}", NO_ARGUMENTS._replace(opaque=True), attempt=give, read_only=True)
    if (step := (await journal.call(call)).step).HasField("error"):
        raise exceptions.rebuild(step)
    return step.value.decode()


async def _skip(journal: Journal, keys: list[str]) -> Outcome:
    """It waits for the last outcome, to keep the log's order. A fork takes the steps over into its log."""
    awaited = [record for key in keys if (record := journal.history.find(key)) and record.answered][-1:]
    for key in keys:
        twin = journal.originals and journal.originals.find(key)
        if twin and twin.answered and twin.call_label.startswith(STEP) and journal.history.lacks_outcome(key):
            awaited.append(twin)
    journal.pass_over(set(keys) - {record.call_key for record in awaited})
    outcomes = [await journal.call(_again(record)) for record in awaited]
    return outcomes[-1] if outcomes else Outcome()


def _again(record: RecordedCall) -> Call:
    looks, parts = record.call_digest[:PART_BYTES], record.call_digest[PART_BYTES:]
    arguments = NO_ARGUMENTS._replace(looks=looks, parts=parts)
    return Call(record.call_label, arguments, attempt=_never, key=record.call_key)
