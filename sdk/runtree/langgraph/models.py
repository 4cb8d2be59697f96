"""Each request to a chat model is a step, under the meter."""

from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackHandler, CallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.tracers.context import register_configure_hook

from runtree import adapters
from runtree.langgraph import values
from runtree.langgraph.frames import NotDurable, divert, frame, here, setting

CLAUDES_FALLBACK_CAP = 4096  # What ChatAnthropic asks for, from a model that it does not know.

_agenerate = BaseChatModel.agenerate


class _Writer(BaseCallbackHandler):
    """Streams the text of one request to watchers."""

    run_inline = raise_error = True
    has_written = False

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        """Without it, LangChain would turn all the messages into text for `on_llm_start`."""

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        self.has_written |= adapters.write(str(chunk.text if chunk else token))


listener: ContextVar[Any] = ContextVar("langgraph_listener", default=None)


async def request(model: BaseChatModel, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> LLMResult:
    """Inside a model call."""
    client = getattr(model, "root_async_client", None) or getattr(model, "_async_client", None)
    default_cap = (model.profile or {}).get("max_output_tokens", CLAUDES_FALLBACK_CAP)
    is_made_up = "max_tokens" not in kwargs and getattr(model, "max_tokens", None) == default_cap
    with setting(listener, writer := _Writer()):
        async with adapters.Meter(client, name_of(model), cap_is_made_up=is_made_up) as meter:
            result = await _agenerate(model, [messages], *args, **kwargs)
            reply = result.generations[0][0]
            if not meter.sees and (used := getattr(getattr(reply, "message", None), "usage_metadata", None)):
                usage = adapters.Usage(input_tokens=used["input_tokens"], output_tokens=used["output_tokens"])
                meter.settle(usage)
    if not writer.has_written:
        adapters.write(str(reply.text))
    return result


async def _recorded(model: BaseChatModel, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> Any:
    async def send() -> object:
        result = await request(model, messages, *args, **kwargs)
        replies: list[Any] = result.generations[0]
        return values.dump([[[each.message, each.generation_info] for each in replies], result.llm_output])

    said = values.gist([each for each in messages if each.type != "system"])
    # Instructions may be edited under a live run, or hold the time.
    unseen = [name_of(model), values.gist([each for each in messages if each.type == "system"])]
    call = partial(adapters.model_call, "model", send, known_by={"messages": said}, unseen=unseen)
    return values.load(await here().once(("model", hash(said)), lambda _: call()))


async def agenerate(
    model: BaseChatModel, messages: list[list[BaseMessage]], *args: Any, **kwargs: Any
) -> Any:
    generations: list[Any] = []
    output = None
    for each in messages:
        replies, output = await _recorded(model, each, *args, **kwargs)
        generations.append([ChatGeneration(message=reply, generation_info=info) for reply, info in replies])
    return LLMResult(generations=generations, llm_output=output)


def _generate(model: BaseChatModel, *args: Any, **kwargs: Any) -> Any:
    return adapters.from_thread(partial(agenerate, model, *args, **kwargs))


async def _astream(model: BaseChatModel, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    """In one piece, as LangChain gives it from any model that does not stream."""
    yield await model.ainvoke(*args, **kwargs)


def _stream(model: BaseChatModel, *args: Any, **kwargs: Any) -> Iterator[Any]:
    yield model.invoke(*args, **kwargs)


def _refuse(manager: object, serialized: dict[str, Any] | None, *args: Any, **kwargs: Any) -> NoReturn:
    """A request that has not come through `request` would escape the log and the budget."""
    name = (serialized or {}).get("name", "a model")
    raise NotDurable(f"this call of {name} cannot be recorded: use a chat model's invoke, stream or batch")


def name_of(model: object) -> str:
    return str(getattr(model, "model_name", None) or getattr(model, "model", None) or type(model).__name__)


def install() -> None:
    register_configure_hook(listener, inheritable=False)
    methods: dict[str, Any] = {
        "agenerate": agenerate,
        "generate": _generate,
        "astream": _astream,
        "stream": _stream,
    }
    for name, method in methods.items():
        divert(BaseChatModel, name, method, lambda _: frame.get())
    for manager in (CallbackManager, AsyncCallbackManager):  # A handler would slow every node down.
        for name in ("on_llm_start", "on_chat_model_start"):
            divert(manager, name, _refuse, lambda _: frame.get() and not listener.get())
