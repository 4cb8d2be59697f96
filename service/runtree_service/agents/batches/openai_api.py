"""OpenAI's batch API, for Responses and Chat Completions. Requests and results are files."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import Literal

import openai

from runtree_service.agents.batches.api import Line, Rejected, is_rejection, not_run
from runtree_service.store.batch_calls import Route

ENDED = ("completed", "expired", "cancelled")
TOO_LARGE = ("token_limit_exceeded", "request_limit_exceeded", "maximum_requests_exceeded", "file_too_large")
INPUT_SECONDS = 3 * 86_400  # In case Runtree never comes back to delete it.


class OpenAIBatches:
    """A batch has its name in its metadata, and in the name of its file."""

    def __init__(
        self, client: openai.AsyncOpenAI, route: Route, fence: Callable[[], Awaitable[None]]
    ) -> None:
        self._client, self._fence = client, fence
        self._endpoint: Literal["/v1/responses", "/v1/chat/completions"] = (
            "/v1/responses" if route.path.endswith("/responses") else "/v1/chat/completions"
        )

    async def submit(self, name: str, bodies: Mapping[str, str]) -> str:
        lines = (
            f'{{"custom_id":"{call_id}","method":"POST","url":"{self._endpoint}","body":{body}}}\n'.encode()
            for call_id, body in bodies.items()
        )
        file = None
        try:
            file = await self._client.files.create(
                file=(_file_name(name), b"".join(lines)),
                purpose="batch",
                expires_after={"anchor": "created_at", "seconds": INPUT_SECONDS},
            )
            await self._fence()
            made = await self._client.batches.create(
                input_file_id=file.id,
                endpoint=self._endpoint,
                completion_window="24h",
                metadata={"runtree": name},
            )
        except openai.APIError as error:
            if file is None or is_rejection(error):
                raise Rejected.of(error) from None
            raise
        return made.id

    async def find(self, name: str, calls: Collection[str], since: float, others: Collection[str]) -> str:
        async for batch in self._client.batches.list(limit=100):
            if batch.created_at < since:
                break
            if (batch.metadata or {}).get("runtree") == name:
                return batch.id
        return ""

    async def has_ended(self, batch_id: str, cancel: bool) -> bool:
        batch = await self._client.batches.retrieve(batch_id)
        if batch.status == "failed":
            errors = (batch.errors and batch.errors.data) or []
            why = "; ".join(f"{error.code}: {error.message}" for error in errors[:3])
            is_too_large = any(error.code in TOO_LARGE for error in errors)
            raise Rejected(429 if is_too_large else 503, f"its batch failed: {why}", is_too_large)
        if cancel and batch.status in ("validating", "in_progress"):
            await self._client.batches.cancel(batch_id)
        return batch.status in ENDED

    async def results(self, batch_id: str) -> AsyncIterator[Line]:
        batch = await self._client.batches.retrieve(batch_id)
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            async with self._client.files.with_streaming_response.content(file_id) as response:
                async for line in _lines(response.iter_bytes()):
                    result = json.loads(line)
                    if answer := result.get("response"):
                        yield Line(result["custom_id"], answer["status_code"], answer["body"])
                    else:
                        yield not_run(result["custom_id"], (result.get("error") or {}).get("code"))

    async def delete(self, name: str, batch_id: str, since: float) -> None:
        files: list[str] = []
        if batch_id:
            batch = await self._client.batches.retrieve(batch_id)
            files += filter(None, [batch.input_file_id, batch.output_file_id, batch.error_file_id])
        else:
            async for file in self._client.files.list(purpose="batch", order="desc", limit=100):
                if file.created_at < since:
                    break
                files += [file.id] * (file.filename == _file_name(name))
        for file_id in files:
            with suppress(openai.NotFoundError):
                await self._client.files.delete(file_id)


def _file_name(name: str) -> str:
    return f"runtree-{name}.jsonl"


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The SDK's own lines also end at characters, such as U+2028, that JSON may hold as they are."""
    rest = b""
    async for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        for line in filter(bytes.strip, whole):
            yield line
    if rest.strip():
        yield rest
