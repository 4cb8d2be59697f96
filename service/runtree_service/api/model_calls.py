"""RunService's view of a model call."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from runtree.errors import refusal
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.model_call_pb2 import GetModelCallRequest, GetModelCallResponse
from runtree_service.api.gate import needs
from runtree_service.api.sizes import MAX_MESSAGE_BYTES
from runtree_service.domain.commands.access import READ, Caller
from runtree_service.domain.rules import checks
from runtree_service.domain.tree import large
from runtree_service.domain.tree.tree import not_found
from runtree_service.engine.reading.reader import Readers
from runtree_service.lanes import Threads
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.store import Store

EventsOf = Callable[[str], Awaitable[list[RunEvent]]]
Recall = Callable[[EventsOf, str, int], Coroutine[Any, Any, GetModelCallResponse]]


class ModelCallService:
    """`recall` rebuilds a call from trees' events. That is heavy, so it has a thread, one at a time."""

    def __init__(self, readers: Readers, store: Store, recall: Recall) -> None:
        self._readers = readers
        self._log, self._blobs = store.log, store.blobs
        self._recall = recall
        self._thread = Threads(1, "recall")

    @needs(READ)
    async def get_model_call(self, request: GetModelCallRequest, caller: Caller) -> GetModelCallResponse:
        await self._readers.of(request.run_id).check(caller)
        if request.sequence < 1:
            raise refusal("INVALID_FIELD", "must be 1 or more", "sequence")
        response = await self._thread.run(
            lambda: asyncio.run(self._recall(self._events, request.run_id, request.sequence))
        )
        checks.size(response.ByteSize(), MAX_MESSAGE_BYTES, "the call")
        return response

    async def _events(self, tree_id: str) -> list[RunEvent]:
        """Of the run's tree, or of its earlier turns or originals, which have the same user."""
        with self._log.db.patience():
            entries = self._log.read(tree_id)
        if not entries:
            raise not_found(tree_id)
        events: list[RunEvent] = [entry.message for entry in entries]
        for event in events:
            for slot in large.left_out(event):
                # A step's value counts only as a model's reply, which has to fit the response.
                if not event.HasField("step_finished") or slot.blob.size <= MAX_MESSAGE_BYTES:
                    whose = Whose(events[0].spawned.tenant, slot.blob.user)
                    slot.fill(self._blobs.read(whose, slot.blob.file_id))
        return events
