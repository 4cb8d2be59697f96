"""Asks a provider for the tokens of a request with PDFs, which their bytes do not tell. It is free."""

import math
from typing import cast

import httpx2

from runtree.metered.requests import ModelRequest
from runtree.metered.rules import RULES, at


async def count(asked: ModelRequest, wire: httpx2.AsyncBaseTransport) -> httpx2.Response | None:
    """Bounds the request anew. It returns a refusal or an outage, which the request would have met too."""
    response = await wire.handle_async_request(asked.for_counting())
    if not (response.is_success or response.status_code in RULES["cannot_count"]):
        return response
    try:
        await response.aread()
        tokens = at(response.json(), "input_tokens") if response.is_success else None
    except ValueError:
        tokens = None
    finally:
        await response.aclose()
    is_count = type(tokens) is int and 0 < tokens <= RULES["usage"]["most"]
    margin = asked.endpoint["counting"]["margin_percent"]
    asked.take_count(math.ceil(cast(int, tokens) * (100 + margin) / 100) if is_count else None)
    return None
