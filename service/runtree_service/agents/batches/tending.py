"""One batch's next move, which follows from its row and from what its provider says."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import cache, partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import httpx2

from runtree.errors import Unavailable, refusal
from runtree.errors.masking import masked, without
from runtree.metered.replies import Tally
from runtree.metered.requests import ModelRequest
from runtree.v1.action_pb2 import Settle
from runtree_service.agents.batches.api import (
    SKEW_SECONDS,
    BatchApi,
    Line,
    Rejected,
    Unclear,
    error_body,
    not_run,
)
from runtree_service.agents.model import clients
from runtree_service.agents.model.pacing import Pace
from runtree_service.agents.model_book import ModelBook
from runtree_service.domain.calls import batched
from runtree_service.engine.secrets import SecretFinder
from runtree_service.engine.waiting import Bell
from runtree_service.settings import Settings
from runtree_service.store import batch_calls, batches
from runtree_service.store.batch_calls import FREE, Result, Route
from runtree_service.store.batches import Batch
from runtree_service.store.database import Database
from runtree_service.store.store import Store, unavailable

log = logging.getLogger("runtree")

P = ParamSpec("P")
T = TypeVar("T")

# A submission may still be on its way when its replica dies. So it counts as lost only after so many looks.
MISSES = 10
GIVE_UP_SECONDS = 2 * 86_400  # A batch ends within one day.
RESULTS_PER_COMMIT = 100


class Tender:
    """Shared by a replica's batches."""

    def __init__(self, settings: Settings, store: Store, secrets: SecretFinder, results: Bell) -> None:
        self._book, self._store, self._secrets, self._results = ModelBook(settings), store, secrets, results
        self._connect = cache(lambda model: clients.connect(model, self._book, Pace()))

    async def tend(self, batch: Batch) -> None:
        turn = _Turn(batch, self._store, self._results)
        try:
            await turn.take(await self._api(batch, turn))
        except (Unavailable, Unclear):
            return
        except Exception as error:
            await turn.failed(error)

    async def _api(self, batch: Batch, turn: "_Turn") -> BatchApi:
        route = turn.route
        model, keys = await asyncio.to_thread(self._connect, route.model)
        client: Any = model.client  # type: ignore[attr-defined]
        table = self._book.providers[route.model.partition(":")[0]]
        turn.keys += keys
        if table.secret:
            if not (key := await self._secrets.look(batch.whose, table.secret)):
                raise refusal("NO_MODEL", f"the secret {table.secret!r} is gone")
            turn.keys.append(key.strip())
            client = client.with_options(api_key=key.strip())
        if table.api == "anthropic":
            from runtree_service.agents.batches.anthropic_api import AnthropicBatches

            return AnthropicBatches(client, route, turn.fence)
        from runtree_service.agents.batches.openai_api import OpenAIBatches

        return OpenAIBatches(client, route, turn.fence)


class _Turn:
    """It can be cut off anywhere, and taken again by any replica."""

    def __init__(self, batch: Batch, store: Store, results: Bell) -> None:
        self.route, self.keys = Route.parse(batch.route), list[str]()
        self._batch, self._store, self._results = batch, store, results
        self._since = store.clock.now() / 1e6 - (batch.age or 0) - SKEW_SECONDS
        self._may_be_there = batch.age is not None

    async def take(self, api: BatchApi) -> None:
        batch, batch_id = self._batch, self._batch.provider_id
        try:
            if calls := await self._row(batches.open_calls):
                if self._may_be_there and not batch_id:
                    batch_id = await self._find(api, calls)
                    if not batch_id and batch.misses < MISSES:
                        return await self._row(batches.note_miss)
                if batch_id:
                    if not await api.has_ended(batch_id, cancel=not any(calls.values())):
                        return None
                    await self._collect(api, batch_id)
                elif any(calls.values()) and not self._may_be_there:
                    return await self._submit(api)
                # The provider never got the batch, or it was cancelled before it began.
                await self._finish(not_run(each, "no result") for each in await self._row(batches.open_calls))
        except Rejected as rejection:
            if rejection.is_too_large and len(calls) > 1:
                await self._row(batches.split, list(calls))
            else:
                await self._fail_all(rejection.status, str(rejection), FREE)
        if self._may_be_there and not await self._row(batches.open_calls):
            await api.delete(batch.id, batch_id, self._since)
        return await self._row(batches.remove)

    async def failed(self, error: Exception) -> None:
        """It is tried again at its next turn, unless that is of no use."""
        batch, why = self._batch, self._masked(f"{type(error).__name__}: {error}")
        is_gone = bool(batch.provider_id) and getattr(error, "status_code", 0) == 404
        has_calls = bool(await self._row(batches.open_calls))
        if has_calls or not is_gone:
            log.warning("the batch %s on %s: %s", batch.provider_id or batch.id, self.route.model, why)
        if not self._may_be_there:
            await self._fail_all(503, why, FREE)
        elif is_gone or (batch.age or 0) > GIVE_UP_SECONDS:
            await self._fail_all(500, f"its batch is lost, and may have been billed: {why}", Settle())
        else:
            return await self._row(batches.release)  # Another replica may have better luck, or the key.
        return await self._row(batches.remove)

    async def fence(self) -> None:
        """Just before the request that makes the batch."""
        lease = self._store.lease
        if not (lease.live and lease.id == self._batch.replica):
            raise unavailable("the batch may be another replica's by now")

    async def _submit(self, api: BatchApi) -> None:
        if bodies := await self._row(batches.intend):
            self._may_be_there = True
            await self._row(batches.record_id, await api.submit(self._batch.id, bodies))

    async def _find(self, api: BatchApi, calls: dict[str, bool]) -> str:
        others = await self._store.call(batches.provider_ids, self._store.db)
        if batch_id := await api.find(self._batch.id, calls, self._since, others):
            await self._row(batches.record_id, batch_id)
        return batch_id

    async def _collect(self, api: BatchApi, batch_id: str) -> None:
        lines = []
        async for line in api.results(batch_id):
            lines.append(line)
            if len(lines) == RESULTS_PER_COMMIT:
                await self._finish(lines)
                lines.clear()
        await self._finish(lines)

    async def _fail_all(self, status: int, why: str, bill: Settle) -> None:
        calls = await self._row(batches.open_calls)
        await self._finish((Line(each, status, error_body(self._masked(why))) for each in calls), bill)

    async def _finish(self, lines: Iterable[Line], bill: Settle | None = None) -> None:
        results = {}
        for call_id, status, body in lines:
            reply = json.dumps(body)
            results[call_id] = Result(status, bill or (self._bill(reply) if status == 200 else FREE), reply)
        if results:
            await self._store.call(batch_calls.finish, self._store.db, results)
            self._results.ring()

    def _bill(self, reply: str) -> Settle:
        """As the meter reads it. A run that has been stopped is charged without its reply being read."""
        tally = Tally(ModelRequest(httpx2.Request("POST", self.route.path, json={}), {}))
        tally.whole(reply.encode())
        bill = tally.settle()
        bill.tier = batched.TIER
        return bill

    def _masked(self, text: str) -> str:
        return masked(without(self.keys, text, "[key]"))

    def _row(
        self, work: Callable[Concatenate[Database, Batch, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]:
        return self._store.call(partial(work, self._store.db, self._batch, *args, **kwargs))
