"""One connection, which the server knows as one worker. Its runs end with it."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

import grpc

from runtree.admission.permits import Permits
from runtree.agents.definitions import CodeAgent
from runtree.client.channels import open_channel
from runtree.client.connection import Connection
from runtree.client.files import RemoteShelf
from runtree.errors import Unavailable, refusal
from runtree.v1 import worker_service_pb2 as rpc
from runtree.v1.action_pb2 import Action
from runtree.v1.secret_pb2 import GetSecretRequest, GetSecretResponse
from runtree.v1.worker_service_pb2_grpc import WorkerServiceStub
from runtree.worker.host import Answer, WorkerHost
from runtree.worker.limits import RemoteLimits
from runtree.worker.tokens import WorkerToken

log = logging.getLogger("runtree.worker")

MAX_REQUEST_BYTES = 3_500_000
# An Act that gets no answer is sent again so often, and for so long.
REPEAT_SECONDS, PATIENCE_SECONDS = 0.1, 30


class Line:
    """Sends its runs' actions in order, and hands them the server's news."""

    def __init__(
        self,
        agents: Mapping[str, CodeAgent],
        permits: Permits,
        address: str,
        token: WorkerToken,
        tls: bool | bytes,
    ) -> None:
        self.worker_id = ""
        self.valid_until = 0.0
        self.draining = False
        self.spent = asyncio.Event()  # It takes no more runs.
        self._agents = agents
        self._permits = permits
        self._address, self._token, self._tls = address, token, tls
        # Not spread: its actions are quickest on the process that has its stream.
        self._connection = Connection([address], token, tls, retry_seconds=0)
        self.limits = RemoteLimits(self._connection, lambda: self.worker_id)
        self._runs: dict[str, WorkerHost] = {}
        self._waiting: Counter[WorkerHost] = Counter()
        self._outbox: list[tuple[WorkerHost, Action | None, Answer | None]] = []  # No action gives it back.
        self._has_mail = asyncio.Event()
        self._acts = 0
        self._leaving = False
        self._closed = threading.Event()

    async def serve(self, hello: rpc.ServeAgentsRequest) -> None:
        """Returns once it has left, and raises if it breaks."""
        sending, receiving = asyncio.create_task(self._send()), asyncio.create_task(self._receive(hello))
        ends: list[asyncio.Future[Any]] = [sending, receiving, self.limits.lost]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not self._leaving:
                raise done.pop().result() or refusal("UNAVAILABLE", "the server ended the stream")
            await asyncio.wait([sending])
        finally:
            self._stop_runs()
            self._closed.set()
            self.spent.set()
            for end in ends:
                end.cancel()
            await asyncio.gather(*ends, return_exceptions=True)
            await self._connection.close()

    def drain(self) -> None:
        """Gives each run back as soon as it has no step in flight, and then leaves."""
        if not self.draining:
            self.draining = True
            self.spent.set()
            self._has_mail.set()
            for run in list(self._runs.values()):
                self._drain_run(run)

    def leave(self) -> None:
        self._stop_runs()
        self._leaving = True
        self._has_mail.set()

    @contextmanager
    def waiting(self, run: WorkerHost) -> Iterator[None]:
        """Around a wait for a limit or a secret. The server then lets another run have the capacity."""
        self._waiting[run] += 1
        self._has_mail.set()
        try:
            yield
        finally:
            self._waiting[run] -= 1
            if not self._waiting[run]:
                del self._waiting[run]

    def post(self, run: WorkerHost, action: Action | None, answer: Answer | None = None) -> None:
        self._outbox.append((run, action, answer))
        self._has_mail.set()

    async def get_secret(self, request: GetSecretRequest) -> GetSecretResponse:
        request.worker_id = self.worker_id
        response: GetSecretResponse = await self._connection.call(WorkerServiceStub, "GetSecret", request)
        return response

    async def _receive(self, hello: rpc.ServeAgentsRequest) -> None:
        async with aclosing(
            self._connection.stream(WorkerServiceStub, lambda: ("ServeAgents", hello))
        ) as messages:
            parts: list[bytes] = []
            async for message in messages:
                if message.worker_id:
                    self.worker_id, lease = message.worker_id, message.lease.ToMicroseconds() / 1e6
                    # A thread, so that a step which blocks the event loop does not lose the lease.
                    loop = asyncio.get_running_loop()
                    threading.Thread(target=self._beat, args=[lease, loop], daemon=True).start()
                    log.info("serving %s to %s", ", ".join(self._agents), self._address)
                if message.draining:
                    self.drain()
                updates = list(message.updates)
                if message.part:
                    parts.append(message.part)
                if message.last_part:
                    updates, parts = [rpc.RunUpdate.FromString(b"".join(parts))], []
                for update in () if self._leaving else updates:
                    self._apply(update)

    def _apply(self, update: rpc.RunUpdate) -> None:
        run = self._runs.get(update.run_id)
        if run is None:
            shelf = RemoteShelf(self._connection, update.run_id, self.worker_id)
            run = WorkerHost(self, self._permits, shelf, update.run_id, update.attempt)
            self._runs[update.run_id] = run
            if self.draining:  # It was on its way, or has been given back.
                return self._drain_run(run)
        if update.dropped:
            self._runs.pop(update.run_id).stop()
            return self._has_mail.set() if self.draining else None
        return run.hear(update, self._agents)

    def _drain_run(self, run: WorkerHost) -> None:
        run.in_flight.drain(partial(self._drain_run, run))
        if not run.in_flight and self._runs.get(run.run_id) is run:
            self._runs.pop(run.run_id).stop()
            self._has_mail.set()
            self.post(run, None)

    async def _send(self) -> None:
        """One request at a time, so that each run's actions stay in order."""
        while True:
            await self._has_mail.wait()
            if self.draining and not self._runs:
                self._leaving = True
            if not self.worker_id:  # It is leaving before it has arrived.
                return
            request, answers = self._next_request()
            response = await self._act(request)
            for answer in answers:
                if not answer.done():
                    answer.set_result(response)
            if request.leaving:
                return

    async def _act(self, request: rpc.ActRequest) -> Any:
        """A load balancer may give it to a replica that is going away, while the stream's own is well."""
        deadline = 0.0
        while True:
            try:
                return await self._act_once(request)
            except Unavailable:
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if time.monotonic() > deadline:
                    raise
            for run in request.runs:
                run.repeated = True
            await asyncio.sleep(REPEAT_SECONDS)

    async def _act_once(self, request: rpc.ActRequest) -> Any:
        if request.ByteSize() <= MAX_REQUEST_BYTES:
            return await self._connection.call(WorkerServiceStub, "Act", request)
        whole = request.SerializeToString()
        starts = range(0, len(whole), MAX_REQUEST_BYTES)
        parts = (rpc.ActInPartsRequest(parts=[whole[at : at + MAX_REQUEST_BYTES]]) for at in starts)
        return (await self._connection.call(WorkerServiceStub, "ActInParts", parts)).response

    def _next_request(self) -> tuple[rpc.ActRequest, list[Answer]]:
        request, size, taken = self._request(), 0, 0
        entries: dict[WorkerHost, rpc.ActRequest.Run] = {}
        answers = []
        self._acts += 1
        for run, action, answer in self._outbox:
            size += (0 if action is None else action.ByteSize()) + 64
            if taken and size > MAX_REQUEST_BYTES:
                break
            if run not in entries:
                entries[run] = request.runs.add(run_id=run.run_id, attempt=run.claim, number=self._acts)
            if action is None:
                entries[run].leaving = True
            else:
                entries[run].actions.append(action)
            if answer is not None:
                answers.append(answer)
            taken += 1
        del self._outbox[:taken]
        if not self._outbox:
            self._has_mail.clear()
            request.leaving = self._leaving
        return request, answers

    def _request(self) -> rpc.ActRequest:
        return rpc.ActRequest(
            worker_id=self.worker_id,
            draining=self.draining,
            waiting_runs=len(self._waiting),
        )

    def _beat(self, lease: float, loop: asyncio.AbstractEventLoop) -> None:
        def note(asked: float, call: "grpc.Future[rpc.ActResponse]") -> None:
            if not (call.cancelled() or call.exception()):  # If failures last, the server ends the stream.
                self.valid_until = max(self.valid_until, asked + lease * 0.9)

        with open_channel(grpc, self._address, self._tls) as channel:
            stub = WorkerServiceStub(channel)
            while not self._closed.is_set():
                asked, metadata = time.monotonic(), self._token.in_thread(loop)
                # It does not wait: a load balancer may give this one to a replica that is frozen.
                call = stub.Act.future(self._request(), timeout=lease, metadata=metadata)
                call.add_done_callback(partial(note, asked))
                self._closed.wait(lease / 5)

    def _stop_runs(self) -> None:
        while self._runs:
            self._runs.popitem()[1].stop()
