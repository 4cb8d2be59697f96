"""An `InMemorySaver` is not used in a run. So a call is refused where it would have remembered something.

Nor may a run write to an `InMemoryStore`.
"""

from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from langgraph.channels import EphemeralValue, UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from runtree import adapters
from runtree.langgraph.frames import NotDurable, divert, frame

# Keys that LangChain's agents set anew in each call.
EACH_CALLS_OWN = {"structured_response"}

# For each saver's threads, the key of the step that used it first.
_first_uses: WeakKeyDictionary[InMemorySaver, dict[str, str]] = WeakKeyDictionary()
_threads_of_run: WeakKeyDictionary[Any, set[object]] = WeakKeyDictionary()


def install() -> None:
    for name in ("put", "aput", "delete", "adelete"):
        divert(InMemoryStore, name, _refuse_write, lambda _: frame.get())


def _refuse_write(*_: object, **__: object) -> NoReturn:
    raise NotDurable("a restart would lose this change to an InMemoryStore: use a store in a database")


async def refuse_to_forget(graph: Any, input: Any, config: Any, carries_messages: bool) -> None:
    saver, ctx = graph.checkpointer, adapters.current()
    given = {**graph.config["configurable"], **(config or {}).get("configurable", {})}
    if not (ctx and isinstance(saver, InMemorySaver) and "thread_id" in given):
        return
    thread, first_uses = str(given["thread_id"]), _first_uses.setdefault(saver, {})
    if ctx.is_rehearsal:  # It stands for its original, and is no further use of the thread.
        first_uses = {}
    if (id(saver), thread) in (own := _threads_of_run.setdefault(ctx, set())):
        raise NotDurable("a thread_id does not carry state to a second call: use a conversation's turns")
    own.add((id(saver), thread))

    async def use() -> str:
        is_first = first_uses.setdefault(thread, key := ctx.step_key) == key
        if is_first and not any(saver.storage.get(thread, {}).values()):
            return key
        if not carries_messages:
            raise NotDurable(
                f"the thread {thread!r} has been used before, but an InMemorySaver keeps nothing in a run: "
                "carry its messages in a conversation, or compile without the checkpointer to begin afresh"
            )
        if lost := sorted(_lasting_keys(graph) - input.keys()):
            raise NotDurable(
                f"a conversation carries only the messages of the thread {thread!r}, not {', '.join(lost)}: "
                "give that in the input, or compile without the checkpointer to begin each turn without it"
            )
        return key

    # A step, since the process that replays this run may have seen other runs.
    first_uses.setdefault(thread, await adapters.step("use thread", use, read_only=True))


def _lasting_keys(graph: Any) -> set[str]:
    channels = graph.builder.channels
    passing = {key for key in channels if isinstance(channels[key], EphemeralValue | UntrackedValue)}
    return set(channels) - passing - EACH_CALLS_OWN
