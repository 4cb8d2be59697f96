"""A model agent's side of the meter."""

import asyncio
import math
from contextlib import AsyncExitStack, suppress

from runtree.errors import RuntreeError, from_proto, refusal
from runtree.metered.accounts import Account
from runtree.v1.action_pb2 import Action, Grant, Reserve, Settle
from runtree.v1.event_pb2 import ModelResponded, Summarized
from runtree.v1.run_pb2 import Error, Usage
from runtree_service.agents.model.batch_waits import behind_batches
from runtree_service.agents.model.file_loading import Load
from runtree_service.agents.model.provider import Provider
from runtree_service.domain.budgets.reservations import MIN_OUTPUT_TOKENS, Reserved
from runtree_service.domain.calls.calls import MODEL_CALL
from runtree_service.domain.commands import metering
from runtree_service.domain.lifecycle import attempts
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.running.execution import Execution

OUTAGE_SECONDS = 0.5
LOW_CAP = 1000  # An answer may well need more.
SENT_AGAIN = Error(reason="MODEL_ERROR", message="the provider redirected the request, or refused its form")
UNSENT = Error(reason="INTERRUPTED", message="the call was given up before it was sent")


class AgentAccount(Account):
    """For one attempt. Entering it waits for the attempt's permits."""

    reads_ahead = False

    def __init__(
        self,
        execution: Execution,
        provider: Provider,
        call: metering.OwnCall,
        counts: dict[bytes, int],
        load: Load | None,
    ) -> None:
        super().__init__(counts)
        self.grant: Grant | None = None  # While its reservation is open.
        self.run_id = execution.run.id
        self.bill = Settle()
        self.most = 0  # The tokens that it has reserved.
        self._execution, self._provider, self.call = execution, provider, call
        self.put_off: Reserve | None = None  # A request with files that found no room.
        self._reserved_ahead: Reserve | None = None
        self._run_out: attempts.RunOut | None = None
        self.load = load
        self.probes_above = math.inf  # A bound so loose that the provider's count is worth a call of its own.
        self._permits = AsyncExitStack()

    async def __aenter__(self) -> None:
        provider = self._provider
        attempt = self._execution.attempt(
            MODEL_CALL, provider.limit, own=self.load or provider.permits, read_only=True
        )
        await self._permits.enter_async_context(attempt)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        execution, is_free = self._execution, self.bill.HasField("usage") and not self.bill.usage.ByteSize()
        if kind is asyncio.CancelledError and is_free and not (execution.stopped or execution.run.done):
            self.close(UNSENT)  # Or whoever interrupts it would charge it in full.
        await self._permits.aclose()

    async def reserve(self, request: Reserve) -> Grant:
        if self._run_out:  # Or the request might go without its schema, as if the provider had refused that.
            raise self._run_out
        ahead, self._reserved_ahead = self._reserved_ahead, None
        if not (ahead and _needs(ahead) == _needs(request)):
            self.close(SENT_AGAIN)
            if self.load and (self.put_off or not await self._take_room(request)):
                self.put_off = self.put_off or request
                raise refusal("NO_ROOM", "it has to wait")
            if not self.load:
                await self._wait_for_room(request)
        assert self.grant is not None
        await self._execution.cleared()
        self.bill = Settle()
        return self.grant

    async def try_again(self) -> None:
        """Reserves for the request that was put off, or else waits a little for the store of files."""
        request, self.put_off = self.put_off, None
        if request:
            with suppress(RuntreeError):  # The next request meets the same refusal.
                await self._wait_for_room(request)
                self._reserved_ahead = request
        else:
            await self._permits.aclose()
            await asyncio.sleep(OUTAGE_SECONDS)
            await self.__aenter__()

    async def _wait_for_room(self, request: Reserve) -> None:
        caps, live, call = self._execution.caps, self._execution.live, self._call_of(request)
        while not await self._take_room(request):
            await self._permits.aclose()  # A call that waits for room holds nothing.
            with behind_batches(self._execution, lambda: metering.must_wait(*call)) as look:
                while metering.must_wait(*call) or caps.seems_full(live, metering.to_hold(*call)):
                    look()
                    await caps.wait(live)
            await self.__aenter__()

    async def _take_room(self, request: Reserve) -> bool:
        execution, call = self._execution, self._call_of(request)
        await execution.caps.hold(execution.live, metering.to_hold(*call))
        if attempts.is_halted(execution.run):
            return False
        try:
            grant = execution.decide(metering.reserve, *call[2:])
        except attempts.RunOut as run_out:
            self._run_out = run_out
            raise
        if grant.HasField("error"):
            raise from_proto(grant.error)
        is_low = grant.lowered_by and grant.max_output_tokens < LOW_CAP
        if is_low and request.input_tokens > self.probes_above:
            grant.max_output_tokens = MIN_OUTPUT_TOKENS
        if grant.granted:
            self.grant, self.bill = grant, Settle(usage=Usage())  # Free until it has been sent.
            reserved = execution.run[Reserved].own[""].usage
            self.most = reserved.input_tokens + (grant.max_output_tokens or request.max_output_tokens)
        return grant.granted

    def _call_of(self, request: Reserve) -> tuple[Tree, Run, Action, Rules, metering.OwnCall]:
        execution, action = self._execution, Action(reserve=request)
        action.reserve.limit = self._provider.limit
        action.reserve.min_output_tokens = 0  # With little left, it answers without thinking.
        return execution.live.tree, execution.run, action, execution.rules, self.call

    def settle(self, settle: Settle) -> None:
        self.bill = settle

    def close(self, outcome: ModelResponded | Summarized | Error) -> None:
        """Records the outcome and the charge together. A request that never got its grant has neither."""
        if self.grant is not None:
            self._execution.decide(metering.settle_own, self.bill, outcome, self._execution.rules)
            self.grant = self._reserved_ahead = None


def _needs(request: Reserve) -> tuple[int, bool, int]:
    return request.input_tokens, request.has_documents, request.max_output_tokens
