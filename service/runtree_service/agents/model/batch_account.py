"""One attempt through a provider's batch. Its request is made twice: to be queued, and to get its reply."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2

from runtree.metered.stand_ins import stand_in
from runtree.v1.action_pb2 import Grant, Reserve, Settle
from runtree.v1.event_pb2 import HOLD_UP_BATCH, HeldUp, ModelRequested
from runtree.v1.run_pb2 import Error
from runtree_service.agents.model.account import UNSENT, AgentAccount
from runtree_service.domain.calls import batched, text
from runtree_service.domain.lifecycle import wall
from runtree_service.engine.values import through_outages
from runtree_service.store import batch_calls
from runtree_service.store.batch_calls import Call, Result, Route
from runtree_service.store.blobs.holds import Whose

SHARED_HEADERS = ("anthropic-beta", "anthropic-version")
OTHER_MODEL = Error(reason="INTERRUPTED", message="the run no longer asks the model that had the call")


class Queued(BaseException):
    """It passes through the provider's SDK, which would take an Exception for a failure."""


class BatchAccount(AgentAccount):
    """Entering it waits for the run's open call, if it has one. That wait holds no permit."""

    result: Result | None = None  # Until the SDK has been given it.
    is_as_sent = True  # The agent's instructions and tools have not changed since.

    async def __aenter__(self) -> None:
        execution = self._execution
        if call := batched.of(execution.run):
            result = await self._wait(call)
            self.grant = Grant(granted=True, max_output_tokens=call.reserved.output_tokens)
            self.grant.lowered_by, self.bill = call.batch.lowered_by, result.bill
            self.most = call.reserved.input_tokens + call.reserved.output_tokens
            if result.status != batch_calls.UNSENT and self._is_own(call):
                return self._take(call, result)
            self.close(UNSENT if result.status == batch_calls.UNSENT else OTHER_MODEL)
        return await super().__aenter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._permits.aclose()  # Whatever has cut it short, its row says what it cost.

    async def reserve(self, request: Reserve) -> Grant:
        return self.grant if self.result and self.grant else await super().reserve(request)

    async def try_again(self) -> None:
        if self.put_off or not batched.of(self._execution.run):
            return await super().try_again()
        await self._permits.aclose()
        return await self.__aenter__()

    def settle(self, settle: Settle) -> None:
        if self.result:
            settle, self.result = self.result.bill, None
        super().settle(settle)
        self.bill.tier = batched.TIER

    @contextmanager
    def in_place_of_provider(self) -> Iterator[None]:
        """Below the meter, so that a request is queued with its granted cap."""
        simulated = stand_in.get()

        async def answer(host: str, request: httpx2.Request | None) -> httpx2.Response:
            assert request
            if result := self.result:
                headers = {"content-type": "application/json"}
                if not result.bill.HasField("usage"):  # It may have been billed.
                    headers["x-should-retry"] = "false"
                return httpx2.Response(result.status, headers=headers, content=result.reply)
            if simulated and (response := await simulated(host, request)):
                return response
            await self._queue(request)
            raise Queued

        token = stand_in.set(answer)
        try:
            yield
        finally:
            stand_in.reset(token)

    async def _queue(self, request: httpx2.Request) -> None:
        store, terms = self._execution.store, self._execution.run.terms
        headers = {name: request.headers[name] for name in SHARED_HEADERS if name in request.headers}
        route, body = Route(self.call.model, request.url.path, headers), (await request.aread()).decode()
        row = self._row(), Whose(terms.tenant, terms.user), route, body
        await through_outages(lambda: store.call(batch_calls.add, store.db, store.lease.id, *row))

    async def _wait(self, call: ModelRequested) -> Result:
        execution, store, row = self._execution, self._execution.store, self._row()
        while True:
            await execution.until(lambda: not execution.run.awaits_batch)
            result = await through_outages(lambda: store.call(batch_calls.result, store.db, row))
            if execution.run.done:
                await asyncio.Future()  # Its task is about to be cancelled, and the call is settled for it.
            if result:
                return result
            execution.decide(wall.hold_up, HeldUp(cause=HOLD_UP_BATCH))

    def _is_own(self, call: ModelRequested) -> bool:
        own = self.call.batch
        return own is not None and (own.model_index, self.call.model) == (call.batch.model_index, call.model)

    def _take(self, call: ModelRequested, result: Result) -> None:
        self.result, said = result, self._execution.run[text.Text]
        self.is_as_sent = (
            self.call.sent is not None and self.call.sent.setup_digest == call.input.setup_digest
        )
        if not self.is_as_sent:
            self.counts = {}  # The provider has counted another request than the one that is now made.
        if said.pieces and not said.stale:  # It was written just before a crash.
            self._execution.decide(text.take_back)

    def _row(self) -> Call:
        run = self._execution.run
        call = batched.of(run)
        assert call
        return Call(call.batch.id, self._execution.live.tree.id, run.id)
