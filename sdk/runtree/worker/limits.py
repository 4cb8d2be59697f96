"""Holds the server's shared limits for a worker's steps, with one stream for each."""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from functools import partial

from runtree.admission.queues import LimitQueues, Start
from runtree.client.connection import Connection
from runtree.errors import RuntreeError, refusal
from runtree.v1.worker_service_pb2 import HoldLimitRequest
from runtree.v1.worker_service_pb2_grpc import WorkerServiceStub

RETRY_SECONDS = 0.3


class RemoteLimits:
    """Those of one line. `lost` gives an error if a step's hold ends before the step does."""

    def __init__(self, connection: Connection, worker_id: Callable[[], str]) -> None:
        self._queues = LimitQueues()
        self.lost: asyncio.Future[RuntreeError] = asyncio.get_running_loop().create_future()
        self._connection = connection
        self._worker_id = worker_id

    def hold(
        self, name: str, key: str, run_id: str, wanted: Callable[[], bool]
    ) -> AbstractAsyncContextManager[Start | None]:
        """The key only keeps this worker's queues apart. The server takes its own from the run."""
        return self._queues.hold((name, key), partial(self._ask, name, run_id), wanted)

    @asynccontextmanager
    async def _ask(self, name: str, run_id: str, since: float) -> AsyncIterator[int]:
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[int] = loop.create_future()
        # A fresh context: the stream's tasks must not count as branches of the run's code.
        holding = loop.create_task(self._hold(name, run_id, since, turn), context=contextvars.Context())
        try:
            yield await turn
        finally:
            holding.cancel()

    async def _hold(self, name: str, run_id: str, since: float, turn: asyncio.Future[int]) -> None:
        def ask() -> tuple[str, HoldLimitRequest]:
            request = HoldLimitRequest(worker_id=self._worker_id(), name=name, run_id=run_id)
            request.waited.FromMicroseconds(round(max(time.time() - since, 0) * 1e6))
            return "HoldLimit", request

        while not turn.done():
            try:
                async with aclosing(self._connection.stream(WorkerServiceStub, ask)) as messages:
                    async for message in messages:
                        if not turn.done():
                            turn.set_result(message.ask_ahead)
            except RuntreeError as error:
                if not turn.done() and error.reason == "UNKNOWN_LIMIT":
                    return turn.set_exception(error)
            if not turn.done():
                await asyncio.sleep(RETRY_SECONDS)
        if not (turn.cancelled() or self.lost.done()):
            self.lost.set_result(refusal("UNAVAILABLE", f"a step lost its hold on the limit {name!r}"))
        return None
