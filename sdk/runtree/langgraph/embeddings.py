"""Each request for embeddings is a step, under the meter."""

from functools import partial
from typing import Any

from langchain_core.embeddings import Embeddings

from runtree import adapters
from runtree.langgraph import values
from runtree.langgraph.frames import divert, frame, here, setting
from runtree.langgraph.models import name_of

SYNC_METHODS = ("embed_documents", "embed_query")
ASYNC_METHODS = ("aembed_documents", "aembed_query")


async def _recorded(method: str, model: Embeddings, *args: Any, **kwargs: Any) -> Any:
    client = _client_of(model)
    name = f"a{method}" if client and method in SYNC_METHODS else method

    async def send() -> object:
        request = partial(getattr(model, name), *args, **kwargs)
        with setting(frame, None):  # Its methods call one another.
            async with adapters.Meter(client, name_of(model)):
                vectors = await (adapters.in_thread(request) if name in SYNC_METHODS else request())
        return _plain(vectors)

    asked = values.gist([method.removeprefix("a"), list(args), kwargs])
    known_by = {"model": name_of(model), "texts": asked}
    call = partial(adapters.model_call, "embeddings", send, streams=False, known_by=known_by)
    return await here().once(("embeddings", name_of(model), hash(asked)), lambda _: call())


def _from_thread(method: str, *args: Any, **kwargs: Any) -> Any:
    return adapters.from_thread(partial(_recorded, method, *args, **kwargs))


def _client_of(model: Embeddings) -> object:
    """None for a subclass with methods of its own, whose async one may not do what its sync one does."""
    homes = {getattr(type(model), name).__module__ for name in SYNC_METHODS + ASYNC_METHODS}
    if homes != {"langchain_openai.embeddings.base"}:
        return None
    return getattr(getattr(model, "async_client", None), "_client", None)


def _plain(vectors: Any) -> Any:
    """Local models often give NumPy's arrays and floats."""
    return [_plain(each) for each in vectors] if hasattr(vectors, "__iter__") else float(vectors)


def _is_recorded(model: Embeddings) -> bool:
    """A cache is not, since the model behind it is."""
    return bool(frame.get()) and not hasattr(model, "underlying_embeddings")


def _divert(kind: type[Embeddings]) -> None:
    for name in SYNC_METHODS + ASYNC_METHODS:
        divert(kind, name, partial(_from_thread if name in SYNC_METHODS else _recorded, name), _is_recorded)
    for each in kind.__subclasses__():
        _divert(each)


def install() -> None:
    """The base class has no code that all requests pass, so each subclass is diverted, later ones too."""

    def on_subclass(kind: Any, /, **options: Any) -> None:
        super(Embeddings, kind).__init_subclass__(**options)
        _divert(kind)

    Embeddings.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment,method-assign]
    for kind in Embeddings.__subclasses__():
        _divert(kind)
