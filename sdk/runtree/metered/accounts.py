"""Whom the meter charges."""

import asyncio
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

from runtree.errors import RuntreeError, from_proto
from runtree.errors.masking import secrets_among, without
from runtree.metered.rules import RULES
from runtree.replay.journal import Journal
from runtree.runs import PART_DIGEST_BYTES
from runtree.tasks.scope import current_step
from runtree.v1.action_pb2 import Action, Grant, Reserve, Settle
from runtree.v1.adapter_pb2 import RequestPart
from runtree.v1.run_pb2 import Usage

FREE = Settle(usage=Usage())

# Of the run that the current task belongs to, since an HTTP client may serve many runs.
current_journal: ContextVar[Journal] = ContextVar("journal")
current_account: ContextVar["Account | None"] = ContextVar("account", default=None)


@dataclass
class _Earlier:
    """Of a run's earlier requests: the provider's counts, and the digests of their parts."""

    counts: dict[bytes, int] = field(default_factory=dict)
    parts: set[bytes] = field(default_factory=set)


class Account(ABC):
    """Stands between the meter and the budgets, for one caller's request."""

    image_tokens = 0  # The most that one of its images costs, if the caller knows.
    run_id = ""  # With one, the request may wait for another of that tree to warm the cache.
    reads_ahead = True
    keeps_record = False  # It wants each request and reply, for the run's transcript.
    refuses_cut_replies = False  # Otherwise the caller has to look at `is_cut`.
    has_reserved = False  # The caller has reserved for the request itself, so the meter lets it pass.

    def __init__(self, counts: dict[bytes, int]) -> None:
        self.counts = counts
        # What the meter tells of the last request. The caller's SDK sees a refusal only as a status.
        self.refusal: RuntreeError | None = None
        self.is_cut = False
        self.is_broken = False  # Its stream ended before its reply did.

    @abstractmethod
    async def reserve(self, request: Reserve) -> Grant:
        """Waits for room, or raises a refusal."""

    @abstractmethod
    def settle(self, settle: Settle) -> None: ...

    async def make_room(self, request: Reserve, grant: Grant) -> None:
        """After this grant cut a reply short. It returns only if asking again would get a higher cap."""
        whole = Reserve(whole=True)
        whole.MergeFrom(request)
        whole.ClearField("parts")
        roomier = await self.reserve(whole)  # Ends the run, unless a person raises its budget.
        self.settle(Settle(id=roomier.id, usage=Usage()))
        if 0 < roomier.max_output_tokens <= grant.max_output_tokens:
            cut = f"the reply was cut at {grant.max_output_tokens} tokens"
            raise RuntreeError("REPLY_CUT", f"{cut}, the default under a budget: set max_tokens")


class StepAccount(Account):
    """Charges the run whose step is at work. What is open when its attempt ends is charged in full."""

    keeps_record = True

    def __init__(self) -> None:
        self._step = current_step.get()
        if not self._step:
            raise RuntreeError(
                "NOT_IN_STEP", "call a model inside ctx.step: replay would make the call again"
            )
        self._journal = current_journal.get()
        self.run_id = self._journal.scope.run_id
        super().__init__(self._journal.kept(_Earlier).counts)

    async def reserve(self, request: Reserve) -> Grant:
        """It waits without the step's permit. If there can never be room, the run fails."""
        action = Action(reserve=request, during=self._step)
        action.reserve.id, action.reserve.limit = secrets.token_hex(8), self._journal.limit_of(self._step)
        on_record = self._journal.kept(_Earlier).parts
        new = [part.digest for part in action.reserve.parts if self._keep_if_new(part, on_record)]
        try:
            grant = await self._journal.reserve(action)
        except asyncio.CancelledError:  # It may have been granted meanwhile, but nothing was sent.
            self.settle(Settle(id=action.reserve.id, usage=Usage()))
            raise
        except RuntimeError as error:  # From a task that has outlived its step.
            raise RuntreeError("NOT_IN_STEP", str(error)) from None
        if grant.HasField("error"):
            raise from_proto(grant.error)
        on_record.update(new)
        return grant

    def settle(self, settle: Settle) -> None:
        action = Action(settle=settle)
        if settle.reply:
            action.settle.reply = self._recordable(self._journal.secrets.masked(settle.reply))
        self._journal.report(action)

    def _keep_if_new(self, part: RequestPart, on_record: set[bytes]) -> bool:
        text = self._journal.secrets.masked(part.json)
        part.digest = digest = sha256(text.encode()).digest()[:PART_DIGEST_BYTES]
        part.json = "" if digest in on_record else self._recordable(text)
        return digest not in on_record

    def _recordable(self, text: str) -> str:
        return without(self._keys, text) if len(text.encode()) <= RULES["record"]["max_part_bytes"] else ""

    @cached_property
    def _keys(self) -> list[str]:
        return secrets_among(os.environ)


@contextmanager
def charging(account: Account) -> Iterator[None]:
    """Around a call of an SDK whose client has the meter."""
    token = current_account.set(account)
    try:
        yield
    finally:
        current_account.reset(token)
