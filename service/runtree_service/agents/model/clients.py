"""Makes the pydantic-ai model for a provider, with only the credentials that are meant for it."""

import os
from functools import partial
from http.cookiejar import DefaultCookiePolicy
from typing import Any, NamedTuple

import httpx2
from pydantic_ai.models import Model

from runtree.errors import refusal
from runtree.metered import transport
from runtree_service.agents.model.pacing import Pace, Paced
from runtree_service.agents.model_book import BUILT_IN, ModelBook
from runtree_service.settings.tables import ProviderTable

# A shorter header value is no secret, and hiding it would garble messages.
MIN_SECRET = 8


class Client(NamedTuple):
    """A model, and what its errors must not quote."""

    model: Model
    secrets: list[str]


def connect(model_id: str, book: ModelBook, pace: Pace) -> Client:
    """Call it in a thread: it imports the one SDK that it needs, which takes a second or two."""
    provider, _, name = model_id.partition(":")
    table = book.providers.get(provider)
    if table is None:
        raise refusal("UNKNOWN_MODEL", f"the provider {provider!r} is no longer configured")
    maker, is_maker = table.api.removesuffix("-chat").upper(), provider in BUILT_IN
    # A maker's key is never sent to a provider of another name.
    variable = table.api_key_env or (f"{maker}_API_KEY" if is_maker else "")
    key = "" if table.secret else os.environ.get(variable, "").strip()
    needs_key = table.api_key_env or not (table.base_url or os.environ.get(f"{maker}_BASE_URL"))
    is_own_account = is_maker and not table.secret
    if needs_key and not (key or table.secret):
        raise refusal("NO_MODEL", f"{model_id} needs a key: set {variable} for the server")
    # Retries are ours: each one needs its own reservation and its own reset.
    options: dict[str, Any] = {"base_url": table.base_url, "api_key": key or "none", "max_retries": 0}
    if table.api == "anthropic":
        import anthropic

        from runtree_service.agents.model import anthropic_api

        claude = anthropic.AsyncAnthropic(**options, http_client=_metered(anthropic, pace, table))
        headers = _own_headers(claude, is_own_account)
        return Client(anthropic_api.model(name, claude, table, is_maker), _secrets(key, headers))
    import openai

    from runtree_service.agents.model import openai_api

    client = openai.AsyncOpenAI(**options, http_client=_metered(openai, pace, table))
    if not is_own_account:
        client.organization = client.project = None
    headers = [*_own_headers(client, is_own_account), client.organization, client.project]
    known = provider if provider in openai_api.KNOWN else book.seller(model_id)
    return Client(openai_api.model(name, client, table, is_maker, known), _secrets(key, headers))


def key_header(table: ProviderTable, key: str) -> dict[str, str]:
    """A user's key goes with each of their requests, so that the shared client holds nobody's."""
    if not ((key := key.strip()).isascii() and key.isprintable()):
        raise refusal("NO_MODEL", f"the secret {table.secret!r} is no API key: a header cannot hold it")
    return {"X-Api-Key": key} if table.api == "anthropic" else {"Authorization": f"Bearer {key}"}


def _metered(sdk: Any, pace: Pace, table: ProviderTable) -> httpx2.AsyncClient:
    """The SDK's own client, for its proxies and socket options."""
    client: httpx2.AsyncClient = sdk.DefaultAsyncHttpxClient()
    if table.secret:  # One user's cookie must not go with another's request.
        client.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))
    transport.install(client, below=partial(Paced, pace))
    return client


def _own_headers(client: Any, is_own_account: bool) -> list[object]:
    """Both SDKs read their maker's headers from the environment, with no option to stop them.

    The private name is read first: if an SDK drops it, that raises, and no header goes astray.
    """
    headers = list(client._custom_headers.values())
    if not is_own_account:
        client._custom_headers = {}
    return headers


def _secrets(key: str, headers: list[object]) -> list[str]:
    words = [word for value in headers if isinstance(value, str) for word in (value, *value.split())]
    return list(filter(None, [key, *(word for word in words if len(word) >= MIN_SECRET)]))
