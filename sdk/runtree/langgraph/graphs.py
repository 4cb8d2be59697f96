"""Inside a run, a durable graph and every graph that it calls are replaced by twins with recorded nodes."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar
from uuid import uuid4
from weakref import WeakKeyDictionary, WeakSet

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph.message import add_messages
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.types import Command

from runtree import adapters
from runtree.langgraph import embeddings, models, savers, tools, values
from runtree.langgraph.conversation import Dialect, Keeper
from runtree.langgraph.frames import Frame, NotDurable, divert, frame, here, setting
from runtree.langgraph.nodes import Progress, Recorded, is_the_frameworks, progress, with_messages
from runtree.langgraph.reach import reached_from

Graph = TypeVar("Graph", bound=Pregel[Any, Any, Any, Any])

# In the graph's config, so that its copies have it too.
OPTIONS = "__runtree"
STATE_METHODS = ("get_state", "get_state_history", "update_state", "bulk_update_state")

_twin_of: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_twins: WeakSet[Any] = WeakSet()


def durable(graph: Graph, *, remember: bool = True, summarizer: BaseChatModel | None = None) -> Graph:
    """A copy of a compiled graph, whose nodes, model requests and tool calls are recorded inside a run.

    `summarizer` shortens a long conversation. The default is the first model that the nodes refer to.
    """
    _require_state_graph(graph)
    _install()
    return graph.with_config(configurable={OPTIONS: {"remember": remember, "summarizer": summarizer}})


def _options(graph: Any) -> Any:
    return (graph.config or {}).get("configurable", {}).get(OPTIONS)


def _is_diverted(graph: Any) -> bool:
    return bool(frame.get() or (_options(graph) and adapters.current())) and graph not in _twins


async def _run(graph: Any, input: Any, config: Any, given: Any, work: Callable[..., Awaitable[Any]]) -> Any:
    """Calls `work` with the twin and its input."""
    _refuse_what_cannot_be_replayed(graph, input, given)
    outer, name, keys = frame.get(), graph.get_name(), _message_keys(graph)
    input = with_messages(input, keys)
    said = input.get("messages") if isinstance(input, dict) and "messages" in keys else None

    async def run(keeper: Keeper | None) -> Any:
        gist = values.gist(input)
        unseen = [] if outer else [values.gist([given.get("context"), (config or {}).get("configurable")])]
        own = Frame(here().next_path((name, hash(gist))), here().outcomes)
        with (
            adapters.section(f"a run of {name}", {"input": gist}, unseen),
            setting(frame, own),
            setting(progress, state := Progress(keeper)),
        ):
            if not outer:
                await savers.refuse_to_forget(graph, input, config, carries_messages=bool(keeper))
            first = await _with_ids(input, keys)
            if keeper:
                first = first | {"messages": keeper.begin(first["messages"])}
            result = await work(_twin(graph), first)
            state.save()
            return result

    if outer or not isinstance(said, list) or not _options(graph)["remember"]:
        return await run(None)
    found = (
        each for each in reached_from(_options(graph)["summarizer"], graph) if not isinstance(each, Pregel)
    )
    dialect, has_history = (
        Dialect(functools.cache(lambda: next(found, None))),
        any(m.type == "ai" for m in said),
    )
    async with adapters.remember(name, dialect, agent=graph.builder, has_history=has_history) as memory:
        return await run(Keeper(memory) if memory else None)


async def _with_ids(input: Any, keys: list[str]) -> Any:
    """The ids that `add_messages` would give differ on replay, and a recorded result may name them."""

    async def draw() -> str:
        return uuid4().hex

    for key in keys if isinstance(input, dict) else ():
        if isinstance(said := input.get(key), list) and not all(each.id for each in said):
            mark = await here().once("ids", lambda _: adapters.passage("ids", draw, read_only=True))
            named = [each.model_copy(update={"id": each.id or f"{mark}-{n}"}) for n, each in enumerate(said)]
            input = input | {key: named}
    return input


def _require_state_graph(graph: object) -> None:
    if not isinstance(graph, CompiledStateGraph):
        raise NotDurable(
            f"only a compiled StateGraph can be durable, not a {type(graph).__name__} or @entrypoint"
        )


def _refuse_what_cannot_be_replayed(graph: Any, input: Any, given: dict[str, Any]) -> None:
    _require_state_graph(graph)
    if tool := tools.stepping.get():
        raise NotDurable(
            f"the tool {tool} runs a graph that its function does not name: keep that in a variable"
        )
    for option in ("interrupt_before", "interrupt_after"):
        if given.get(option) or getattr(graph, f"{option}_nodes"):
            raise NotDurable(
                f"{option} needs a checkpointer: call interrupt() in a node, which asks a question"
            )
    if input is None or isinstance(input, Command):
        raise NotDurable("a durable graph resumes by itself, so its input cannot be None or a Command")
    if graph.checkpointer is True:
        raise NotDurable(
            "a subgraph with checkpointer=True would forget its state: keep that in its parent's"
        )
    if isinstance(saver := graph.checkpointer, BaseCheckpointSaver) and not isinstance(saver, InMemorySaver):
        raise NotDurable(f"the run's log takes the place of {type(saver).__name__}: compile without it")


def _message_keys(graph: Any) -> list[str]:
    reducers = {key: getattr(channel, "operator", None) for key, channel in graph.channels.items()}
    return [key for key, each in reducers.items() if each is add_messages or _is_partial_add_messages(each)]


def _is_partial_add_messages(reducer: object) -> bool:
    return isinstance(reducer, functools.partial) and reducer.func.__name__ == "add_messages"


def _twin(graph: Any) -> Any:
    if graph not in _twin_of:
        keys, nodes = _message_keys(graph), {}
        for name, node in graph.nodes.items():
            policies = node.retry_policy or graph.retry_policy
            # A timeout is for one attempt, so there LangGraph has to count them.
            ours, theirs = ((), policies) if node.timeout else (policies, None)
            writers = [_recorded_edge(name, each, ours) for each in node.writers]
            changes: dict[str, Any] = {"writers": writers, "retry_policy": theirs}
            if name in graph.builder.nodes:
                changes["bound"] = Recorded(name, node.bound, keys, ours, waits=True)
            nodes[name] = node.copy(changes)
        # A cache's hit would hide a node from replay.
        _twin_of[graph] = twin = graph.copy(
            {"nodes": nodes, "checkpointer": False, "cache": None, "retry_policy": ()}
        )
        _twins.add(twin)
    return _twin_of[graph]


def _recorded_edge(source: str, writer: Any, policies: Any) -> Any:
    branch = getattr(writer.func, "__self__", None)
    if branch is None or not hasattr(branch, "path") or is_the_frameworks(branch.path):
        return writer
    path = Recorded(f"the edge from {source}", branch.path, (), policies, waits=False)
    return branch._replace(path=path).run(**writer.kwargs)


async def _ainvoke(graph: Any, input: Any, config: RunnableConfig | None = None, **given: Any) -> Any:
    return await _run(graph, input, config, given, lambda twin, first: twin.ainvoke(first, config, **given))


async def _astream(graph: Any, input: Any, config: Any = None, **given: Any) -> AsyncIterator[Any]:
    """The graph runs in a task of its own, so that its sections do not take in the code that reads it."""
    chunks: asyncio.Queue[Any] = asyncio.Queue()

    async def feed(twin: Any, first: Any) -> None:
        async for chunk in (stream := twin.astream(first, config, **given)):
            chunks.put_nowait(chunk)
            try:
                await chunks.join()
            except BaseException:
                await stream.aclose()
                raise

    task = asyncio.create_task(_run(graph, input, config, given, feed))
    task.add_done_callback(chunks.put_nowait)
    try:
        while (chunk := await chunks.get()) is not task:
            yield chunk
            chunks.task_done()
        task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])


def _invoke(graph: Any, *args: Any, **given: Any) -> Any:
    return adapters.from_thread(functools.partial(_ainvoke, graph, *args, **given))


def _stream(graph: Any, *args: Any, **given: Any) -> Iterator[Any]:
    stream: Any = _astream(graph, *args, **given)
    try:
        while (chunk := adapters.from_thread(lambda: anext(stream, stream))) is not stream:
            yield chunk
    except GeneratorExit:
        adapters.from_thread(stream.aclose)
        raise


def _refuse_state(*args: object, **kwargs: object) -> None:
    raise NotDurable(f"a durable graph has no checkpoints, and so no {', '.join(STATE_METHODS)}")


@functools.cache
def _install() -> None:
    embeddings.install()
    models.install()
    savers.install()
    tools.install()
    methods: dict[str, Any] = {"ainvoke": _ainvoke, "astream": _astream, "invoke": _invoke, "stream": _stream}
    methods |= {prefix + name: _refuse_state for name in STATE_METHODS for prefix in ("", "a")}
    for name, method in methods.items():
        divert(Pregel, name, method, _is_diverted)
