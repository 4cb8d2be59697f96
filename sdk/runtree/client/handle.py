"""One run, as a client sees it."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Generic

from runtree.agents.results import Out, Result, in_order, to_result
from runtree.agents.specs import Mode, Spec, When, poll_request, spawn_request
from runtree.agents.talk import send_request
from runtree.client.connection import Connection
from runtree.client.files import reading, upload_local
from runtree.errors.masking import masked
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.diff_pb2 import GetDiffRequest
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.model_call_pb2 import GetModelCallRequest, GetModelCallResponse
from runtree.v1.run_pb2 import Budget, Error, RunResult
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.values import to_payload
from runtree.values.files import Tray
from runtree.values.shapes import Shape


class RunHandle(Generic[Out]):
    """One run on the server. `deduplicated` says that its start found it already there."""

    def __init__(
        self, connection: Connection, run_id: str, deduplicated: bool = False, gives: Shape | None = None
    ) -> None:
        self._connection = connection
        self.run_id = run_id
        self.deduplicated = deduplicated
        self._gives = gives
        self._shapes: dict[str, Shape | None] = {}  # Of the children spawned through this handle.

    async def result(self) -> Result[Out]:
        """Waits for the run's end."""
        request = rpc.WatchRunRequest(run_id=self.run_id, result_only=True)
        messages = [m async for m in self._connection.stream(RunServiceStub, lambda: ("WatchRun", request))]
        return result_with_files(self._connection, messages[-1].result, self._gives)

    async def events(
        self,
        *,
        after_sequence: int = 0,
        include_descendants: bool = False,
        include_values: bool = False,
        include_step_values: bool = False,
    ) -> AsyncGenerator[RunEvent]:
        """Past events, then live ones, each exactly once, to the run's end. Large values are optional."""

        def resume() -> tuple[str, object]:
            return "WatchRun", rpc.WatchRunRequest(
                run_id=self.run_id,
                after_sequence=after_sequence,
                include_descendants=include_descendants,
                include_values=include_values,
                include_step_values=include_step_values,
            )

        async with aclosing(self._connection.stream(RunServiceStub, resume)) as messages:
            async for message in messages:
                if message.HasField("event"):
                    after_sequence = message.event.sequence
                    yield message.event

    async def get(self, *, include_descendants: bool = False, as_of_sequence: int = 0) -> rpc.GetRunResponse:
        request = rpc.GetRunRequest(include_descendants=include_descendants, as_of_sequence=as_of_sequence)
        response: rpc.GetRunResponse = await self._call("GetRun", request)
        return response

    async def model_call(self, sequence: int) -> GetModelCallResponse:
        """What a model was sent and what it answered. `sequence` is that of the `model_requested` event."""
        call: GetModelCallResponse = await self._call("GetModelCall", GetModelCallRequest(sequence=sequence))
        return call

    async def diff(self, *, as_of_sequence: int = 0) -> bytes:
        """What the run's tree has changed in its sandbox, as a patch for `git apply`."""
        patch = bytearray()

        def from_the_top() -> tuple[str, object]:
            patch.clear()  # The files may have changed since a stream broke.
            return "GetDiff", GetDiffRequest(run_id=self.run_id, as_of_sequence=as_of_sequence)

        async for piece in self._connection.stream(RunServiceStub, from_the_top):
            patch += piece.patch
        return bytes(patch)

    async def cancel(self, *, include_detached: bool = False) -> Result[Out]:
        request = rpc.CancelRunRequest(include_detached=include_detached)
        return result_with_files(
            self._connection, (await self._call("CancelRun", request)).result, self._gives
        )

    async def pause(self) -> None:
        await self._call("PauseRun", rpc.PauseRunRequest())

    async def resume(self, *, unless_held: bool = False) -> None:
        """Also approves the batches that the run holds. With `unless_held`, any such raises `WrongState`."""
        await self._call("ResumeRun", rpc.ResumeRunRequest(unless_held=unless_held))

    async def fork(
        self,
        *,
        at_sequence: int = 0,
        budget: Budget | None = None,
        model: str = "",
        max_wall_seconds: float | None = None,
        idempotency_key: str = "",
        rehearsal: bool = False,
    ) -> "RunHandle[Out]":
        """Starts a new tree that reuses this one's work: all of it, or what had settled by `at_sequence`.

        A `rehearsal` makes the model calls anew, takes all else from the record, and has no effect.
        """
        request = rpc.ForkRunRequest(
            rehearsal=rehearsal,
            at_sequence=at_sequence,
            budget=budget,
            model=model,
            max_wall_seconds=max_wall_seconds,
            idempotency_key=idempotency_key or uuid.uuid4().hex,
        )
        response = await self._call("ForkRun", request)
        return RunHandle(self._connection, response.run_id, response.deduplicated, self._gives)

    async def send(
        self,
        text: str = "",
        *,
        data: object = None,
        topic: str = "",
        interrupt: bool = False,
        idempotency_key: str = "",
    ) -> rpc.SendMessageResponse:
        """Sends the run a message, once however often the call has to be retried."""
        with Tray() as tray:
            request = send_request(self.run_id, text, data, topic, interrupt)
        await upload_local(self._connection, tray.files.values())
        request.idempotency_key = idempotency_key or uuid.uuid4().hex
        response: rpc.SendMessageResponse = await self._call("SendMessage", request)
        return response

    async def spawn(
        self,
        specs: Sequence[Spec],
        *,
        mode: Mode = "wait",
        max_concurrency: int = 0,
        dry_run: bool = False,
        request_id: str = "",
    ) -> rpc.SpawnChildrenResponse:
        """For a run of the agent `external`: spawns a batch of children."""
        request = spawn_request(specs, mode, max_concurrency)
        await upload_local(self._connection, (file for spec in specs for file in spec.files.values()))
        request.dry_run, request.request_id = dry_run, request_id or uuid.uuid4().hex
        request.run_id = self.run_id
        if mode in ("wait", "inline") and not dry_run:
            response = (await self._wait(lambda: rpc.WaitForChildrenRequest(spawn=request))).spawn
        else:
            response = await self._call("SpawnChildren", request)
        for spec, child in zip(specs, response.children, strict=False):
            self._shapes[child.child_run_id] = spec.gives
        await self._make_whole(child.result for child in response.children)
        return response

    async def poll(
        self, run_ids: Sequence[str] = (), *, timeout: float | None = None, return_when: When = "all"
    ) -> list[Result]:
        """For a run of the agent `external`: collects children, as `Context.poll` does."""
        request, began = poll_request(run_ids, timeout, return_when), time.monotonic()
        request.run_id = self.run_id

        def rest_of_it() -> rpc.WaitForChildrenRequest:
            if timeout:
                request.timeout.FromMicroseconds(round(max(began + timeout - time.monotonic(), 0) * 1e6))
            return rpc.WaitForChildrenRequest(poll=request)

        if timeout is None or timeout > 0:
            response = (await self._wait(rest_of_it)).poll
        else:
            response = await self._call("PollChildren", request)
        await self._make_whole(response.results)
        with reading(self._connection, self.run_id):
            return in_order(response, run_ids, self._shapes)

    async def finish(self, final_text: str = "", *, structured: object = None, error: str = "") -> Result:
        """For a run of the agent `external`: gives it its answer, or fails it."""
        with Tray() as tray:
            request = rpc.FinishRunRequest(
                final_text=final_text,
                structured_payload=None if structured is None else to_payload(structured, "structured"),
                error=Error(message=masked(error)) if error else None,
            )
        await upload_local(self._connection, tray.files.values())
        return result_with_files(self._connection, (await self._call("FinishRun", request)).result)

    async def _make_whole(self, results: Iterable[RunResult]) -> None:
        """Fetches those that were left out of a large batch."""
        for result in results:
            if result.truncated:
                result.CopyFrom((await RunHandle(self._connection, result.run_id).get()).result)

    async def _wait(self, request: Callable[[], rpc.WaitForChildrenRequest]) -> rpc.WaitForChildrenResponse:
        stream = self._connection.stream(RunServiceStub, lambda: ("WaitForChildren", request()))
        answers: list[rpc.WaitForChildrenResponse] = [answer async for answer in stream]
        return answers[-1]

    async def _call(self, method: str, request: Any) -> Any:
        request.run_id = self.run_id
        return await self._connection.call(RunServiceStub, method, request)


def result_with_files(connection: Connection, proto: RunResult, gives: Shape | None = None) -> Result:
    with reading(connection, proto.run_id):
        return to_result(proto, gives)
