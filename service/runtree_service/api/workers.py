"""WorkerService."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress

from google.protobuf.message import DecodeError

from runtree.errors import NotFound, WrongState, refusal
from runtree.runs import PROTOCOL
from runtree.v1 import worker_service_pb2 as rpc
from runtree.v1.store_pb2 import Command, CommandReply
from runtree_service import schemas
from runtree_service.api.files import FileService
from runtree_service.api.gate import needs
from runtree_service.api.large_values import taken_in
from runtree_service.api.sizes import MAX_MESSAGE_BYTES, cut_error
from runtree_service.domain.children.limits import key_of
from runtree_service.domain.commands import claims
from runtree_service.domain.commands.access import WORK, Caller
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.commands import Commands
from runtree_service.engine.limits import SharedLimits, unknown_limit
from runtree_service.engine.reading.reader import RUN_ID, Readers
from runtree_service.engine.workers.dispatcher import Dispatcher
from runtree_service.engine.workers.session import Session
from runtree_service.store.store import Store

MAX_CAPACITY = 10_000
MAX_AGENTS_BYTES = 256 * 1024
MAX_LABEL_BYTES = 2048


class WorkerService:
    """One handler per RPC."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        commands: Commands,
        readers: Readers,
        store: Store,
        rules: Rules,
        limits: SharedLimits,
        files: FileService,
    ) -> None:
        self._dispatcher = dispatcher
        self._commands = commands
        self._readers = readers
        self._store = store
        self._rules = rules
        self._limits = limits
        self._files = files

    @needs(WORK)
    async def serve_agents(
        self, request: rpc.ServeAgentsRequest, caller: Caller
    ) -> AsyncIterator[rpc.ServeAgentsResponse]:
        if request.protocol != PROTOCOL:
            speaks = f"the worker speaks protocol {request.protocol or 1}, and this server {PROTOCOL}"
            raise refusal("INVALID_FIELD", f"{speaks}: give both the same release of Runtree", "protocol")
        if not 0 < request.capacity <= MAX_CAPACITY:
            raise refusal("INVALID_FIELD", f"must be from 1 to {MAX_CAPACITY:,}", "capacity")
        if not request.agents or len({agent.name for agent in request.agents}) < len(request.agents):
            raise refusal("INVALID_FIELD", "name at least one agent, and each only once", "agents")
        checks.size(request.ByteSize(), MAX_AGENTS_BYTES, "agents")
        for agent in request.agents:
            await schemas.patiently(claims.check_agent, agent, caller.tenant, self._rules)
        if self._dispatcher.draining:
            raise refusal("UNAVAILABLE", "the server is shutting down")
        session = Session(
            caller.tenant, request, self._dispatcher, self._commands, self._readers, self._store, self._rules
        )
        async with aclosing(session.updates()) as batches:
            await anext(batches)
            first = rpc.ServeAgentsResponse(worker_id=session.id, protocol=PROTOCOL)
            first.lease.FromMicroseconds(round(self._store.lease.seconds * 1e6))
            yield first
            async for updates in batches:
                for message in _messages(updates):
                    message.draining = self._dispatcher.draining
                    yield message

    @needs(WORK)
    async def act(self, request: rpc.ActRequest, caller: Caller) -> rpc.ActResponse:
        checks.name(request.worker_id, "worker_id")
        for action in (action for run in request.runs for action in run.actions):
            sizes = [step.ByteSize() for step in action.request.steps]
            sizes.append(len(f"{action.call_label}{action.step.name}".encode()) + len(action.call_digest))
            checks.size(max(sizes), MAX_LABEL_BYTES, "call_label")
            cut_error(action.finish.error)
            cut_error(action.mismatch.error)
        # The lease ties the worker to the caller's tenant, and a claim ties each run to the worker.
        await self._dispatcher.renew(request.worker_id, caller.tenant)
        await self._dispatcher.hear(
            request.worker_id, request.draining or request.leaving, request.waiting_runs
        )
        await self._files.check_actions(request, caller)
        replies = await asyncio.gather(*(self._act_on(run, request) for run in request.runs))
        if request.leaving:
            await self._dispatcher.disconnect(request.worker_id, handed_over=True)
        response = rpc.ActResponse()
        for run, reply in zip(request.runs, replies, strict=True):
            if reply is None:
                response.lost_run_ids.append(run.run_id)
                continue
            response.grants.extend(reply.grants)
            if reply.halted and any(action.attempt or action.cleanup_attempt for action in run.actions):
                response.halted_run_ids.append(run.run_id)
        return response

    @needs(WORK)
    async def act_in_parts(self, request: rpc.ActInPartsRequest, caller: Caller) -> rpc.ActInPartsResponse:
        try:
            whole = rpc.ActRequest.FromString(b"".join(request.parts))
        except DecodeError:
            raise refusal("INVALID_FIELD", "do not make up an ActRequest", "parts") from None
        return rpc.ActInPartsResponse(response=await self.act(taken_in(whole), caller))

    @needs(WORK)
    async def hold_limit(
        self, request: rpc.HoldLimitRequest, caller: Caller
    ) -> AsyncIterator[rpc.HoldLimitResponse]:
        checks.name(request.worker_id, "worker_id")
        if not request.name:
            raise refusal("INVALID_FIELD", "is required", "name")
        since = time.time() - checks.duration(request.waited, "waited") / 1e6
        await self._dispatcher.renew(request.worker_id, caller.tenant)
        if error := unknown_limit(request.name, self._limits.tables):
            raise error
        key = await self._key_of(request) if self._limits.tables[request.name].per else ""
        lease_end = self._dispatcher.lease_end(request.worker_id)
        with self._limits.turn(request.name, key, since) as turn:
            await asyncio.wait([turn, lease_end], return_when=asyncio.FIRST_COMPLETED)
            if not lease_end.done():
                yield rpc.HoldLimitResponse(ask_ahead=self._limits.ask_ahead(request.name))
                await asyncio.wait([lease_end])
        raise refusal("CLAIM_LOST", "this worker's lease has run out: connect again", "worker_id")

    async def _key_of(self, request: rpc.HoldLimitRequest) -> str:
        """From the log, so that a worker cannot choose whose limit it uses."""

        def find(tree: Tree) -> str:
            run = tree.runs.get(request.run_id)
            is_its_own = run is not None and claims.is_held_by(run, request.worker_id)
            return key_of(request.name, run.terms, self._rules) if run and is_its_own else ""

        if not RUN_ID.fullmatch(request.run_id):
            raise refusal("INVALID_FIELD", f"the limit {request.name!r} needs the step's run", "run_id")
        with suppress(NotFound):
            if key := await self._readers.of(request.run_id).read_latest(find):
                return key
        raise refusal("CLAIM_LOST", f"run {request.run_id} is not this worker's", "run_id")

    async def _act_on(self, run: rpc.ActRequest.Run, request: rpc.ActRequest) -> CommandReply | None:
        """None if the run is no longer the worker's."""
        if RUN_ID.fullmatch(run.run_id):
            command = Command(run_id=run.run_id, act=run, worker_id=request.worker_id)
            with suppress(WrongState, NotFound):
                return await self._commands.send(command)
        return None


def _messages(updates: list[rpc.RunUpdate]) -> Iterator[rpc.ServeAgentsResponse]:
    """At least one. An update that is too large for a message goes in parts."""
    message, size = rpc.ServeAgentsResponse(), 0
    for update in updates:
        needed = update.ByteSize() + 8
        if size and size + needed > MAX_MESSAGE_BYTES:
            yield message
            message, size = rpc.ServeAgentsResponse(), 0
        if needed > MAX_MESSAGE_BYTES:
            whole = update.SerializeToString()
            for start in range(0, len(whole), MAX_MESSAGE_BYTES):
                end = start + MAX_MESSAGE_BYTES
                yield rpc.ServeAgentsResponse(part=whole[start:end], last_part=end >= len(whole))
        else:
            message.updates.append(update)
            size += needed
    yield message
