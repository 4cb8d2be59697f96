"""A passage is code that makes calls, and whose result is recorded as well, so that replay can skip it.

Its record is a draw, which holds the keys of those calls, the result and the changes to the run's state.
A draw is part of its event, so a large result is recorded by one last step instead.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict

from runtree.errors import RuntreeError, StepError
from runtree.replay import exceptions
from runtree.replay.arguments import NO_ARGUMENTS, PART_BYTES
from runtree.replay.calls import Call
from runtree.replay.journal import Journal
from runtree.replay.open_passages import Passage, innermost, passages
from runtree.runs import call_key
from runtree.v1.action_pb2 import Action, Outcome
from runtree.v1.event_pb2 import StepFinished
from runtree.v1.worker_service_pb2 import RecordedCall
from runtree.values import from_json, to_json, with_files, write
from runtree.values.secrets import refuse_secrets

STEP = "the step "
MAX_INLINE_CHARS = 16 * 1024


class _Versions(Counter[str]):
    """How often passages have set each key of the state. Replay may skip parallel ones in another order."""


async def run_or_skip(
    journal: Journal,
    name: str,
    body: Callable[[], Awaitable[object]],
    read_only: bool,
    set_state: Callable[[Mapping[str, Any]], None],
    signals: tuple[type[Exception], ...],
) -> Any:
    end = Call(f"the result of {name[:100]!r}")
    journal.keys.give(end)
    # Its key is this run's alone, so that a retry runs the passage again.
    failure = Call(f"the failure of {name[:100]!r}", key=call_key(end.key, journal.scope.run_id, b"", 1))
    done = journal.history.find(end.key) or _in_original(journal, end.key)
    token = passages.set((*passages.get(), passage := Passage(end.key, journal.keys.section_key)))
    try:
        if record := done or journal.history.find(failure.key):
            ending = await _restore(journal, record, set_state)
            journal.draw(end if done else failure, record.drawn)
            if not done:
                raise exceptions.rebuild(ParseDict(ending, StepFinished()))
            return ending
        if journal.assignment.rehearsal and not read_only:  # No record has this step, so the run ends at it.
            await journal.call(Call(f"the code of {name[:100]!r}", attempt=_never))
        try:
            value = await body()
        except Exception as error:
            if not isinstance(error, signals) and (step := _failure(error)):
                ending = to_json([MessageToDict(step), passage.state], failure.label)
                journal.draw(failure, f"[{_keys(passage)},{ending}]")
            raise
        ending = to_json([value, passage.state], end.label)
        if journal.secrets:
            refuse_secrets(journal.secrets, ending.encode(), end.label)
        if is_large := len(ending) > MAX_INLINE_CHARS:
            ending = await _store(journal, end.label, ending)
        keys = _keys(passage)
        journal.draw(end, f"[{keys}]" if is_large else f"[{keys},{ending}]", inherits=False)
        return from_json(ending)[0]
    finally:
        passages.reset(token)


def note_state(journal: Journal, changes: Mapping[str, Any]) -> None:
    for key, value in changes.items() if passages.get() else ():
        (versions := journal.kept(_Versions))[key] += 1
        for passage in passages.get():
            passage.state[key] = (versions[key], value)


async def call_once(journal: Journal, call: Call) -> Outcome:
    """In a passage that has started again from its top, a call gets the outcome that it had before."""
    if not (passage := innermost()) or passage.section != journal.keys.section_key:
        return await journal.call(call)
    what = (call.label, call.arguments.digest)
    if (occurrence := (what, passage.count(what))) not in passage.results:
        passage.results[occurrence] = await journal.call(call)
    outcome: Outcome = passage.results[occurrence]
    return outcome


def refuse_inside(what: str) -> None:
    if innermost():
        raise RuntimeError(
            f"a graph's node cannot use {what}, as a retry would skip it: call that from the @agent"
        )


def _keys(passage: Passage) -> str:
    return to_json([each if isinstance(each, str) else each.recorded_key for each in passage.made], "keys")


def _failure(error: Exception) -> StepFinished | None:
    """None if replay could not raise it as the same kind of error. Then the passage runs again."""
    exceptions.record(error, step := StepFinished())
    is_alike = isinstance(exceptions.rebuild(step), type(error))
    return (
        step if isinstance(error, StepError) or (is_alike and not isinstance(error, RuntreeError)) else None
    )


async def _restore(
    journal: Journal, record: RecordedCall, set_state: Callable[[Mapping[str, Any]], None]
) -> Any:
    keys, *inline = from_json(record.drawn)
    last = await _skip(journal, keys)
    value, state = inline[0] if inline else from_json(last.step.value)
    versions = journal.kept(_Versions)
    newer = {key: each for key, each in with_files(write(state)).items() if each[0] > versions[key]}
    for key, (version, _) in newer.items():
        versions[key] = version - 1  # Setting it counts once more.
    if newer:
        set_state({key: each[1] for key, each in newer.items()})
    return value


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
