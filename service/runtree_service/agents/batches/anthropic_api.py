"""Anthropic's Message Batches API."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping
from contextlib import aclosing
from typing import Any

import anthropic

from runtree_service.agents.batches.api import Line, Rejected, Unclear, is_rejection, not_run
from runtree_service.store.batch_calls import Route

# A failed request has only its error's type. Any other is the provider's own fault.
STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


class AnthropicBatches:
    """A batch has no name there, so it is known only by the ids in its results."""

    def __init__(
        self, client: anthropic.AsyncAnthropic, route: Route, fence: Callable[[], Awaitable[None]]
    ) -> None:
        self._batches, self._fence = (
            client.with_options(default_headers=route.headers).messages.batches,
            fence,
        )

    async def submit(self, name: str, bodies: Mapping[str, str]) -> str:
        requests: Any = [{"custom_id": each, "params": json.loads(body)} for each, body in bodies.items()]
        await self._fence()
        try:
            return (await self._batches.create(requests=requests)).id
        except anthropic.APIError as error:
            if is_rejection(error):
                raise Rejected.of(error) from None
            raise

    async def find(self, name: str, calls: Collection[str], since: float, others: Collection[str]) -> str:
        is_unclear = False
        async for batch in self._batches.list(limit=100):
            if batch.created_at.timestamp() < since:
                break
            if batch.id in others or sum(batch.request_counts.model_dump().values()) != len(calls):
                continue
            if batch.processing_status != "ended":
                is_unclear = True
                continue
            async with aclosing(self.results(batch.id)) as lines:
                if (await anext(lines)).call_id in calls:
                    return batch.id
        if is_unclear:
            raise Unclear
        return ""

    async def has_ended(self, batch_id: str, cancel: bool) -> bool:
        status = (await self._batches.retrieve(batch_id)).processing_status
        if cancel and status == "in_progress":
            await self._batches.cancel(batch_id)
        return status == "ended"

    async def results(self, batch_id: str) -> AsyncGenerator[Line]:
        lines = await self._batches.results(batch_id)
        async with aclosing(lines.http_response):
            async for line in lines:
                result: Any = line.result.to_dict(mode="json", warnings=False)
                if result["type"] == "succeeded":
                    yield Line(line.custom_id, 200, result["message"])
                elif result["type"] == "errored":
                    status = STATUSES.get(result["error"]["error"]["type"], 500)
                    yield Line(line.custom_id, status, result["error"])
                else:
                    yield not_run(line.custom_id, result["type"])

    async def delete(self, name: str, batch_id: str, since: float) -> None:
        if batch_id:
            await self._batches.delete(batch_id)
