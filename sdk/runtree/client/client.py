"""The Python client."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from datetime import date, timedelta
from typing import Any, Generic, Literal, Self, Unpack

from runtree.agents.definitions import CodeAgent, In
from runtree.agents.results import Out, Result, in_order, to_result
from runtree.agents.specs import NO_PROMPT, Mode, Options, Spec, When, poll_request, spawn_request
from runtree.agents.talk import send_request
from runtree.client.channels import MAX_SPREAD
from runtree.client.connection import Connection
from runtree.client.files import FileMethods, reading, upload_local
from runtree.client.filters import job_filter, run_filter
from runtree.client.pages import pages
from runtree.client.schedules import ScheduleMethods
from runtree.client.secrets import SecretMethods
from runtree.client.tokens import Token
from runtree.errors import refusal
from runtree.errors.masking import masked
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.agent_service_pb2 import Agent, ListAgentsRequest
from runtree.v1.agent_service_pb2_grpc import AgentServiceStub
from runtree.v1.caller_pb2 import GetCallerRequest, GetCallerResponse
from runtree.v1.diff_pb2 import GetDiffRequest
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.model_call_pb2 import GetModelCallRequest, GetModelCallResponse
from runtree.v1.run_pb2 import Budget, Error, Run, RunResult
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.v1.talk_pb2 import Answer, Question
from runtree.v1.usage_pb2 import GetUsageRequest, GetUsageResponse, UsageGroup
from runtree.values import check_text, to_payload
from runtree.values.files import Tray
from runtree.values.shapes import Shape


class Client(ScheduleMethods, FileMethods, SecretMethods):
    """Talks to one server, or to any of several replicas.

    Every start has a key, so a broken call or stream is picked up where it stopped. After
    `retry_seconds` without an answer, `Unavailable` is raised. `tls` is True for the system's
    root certificates, or a CA's certificate in PEM. `token` may be a function, plain or async, which is
    asked before every request.

    It can be made outside an event loop, and used in one loop after another.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        token: Token = "",
        tls: bool | bytes = False,
        retry_seconds: float = 30,
    ) -> None:
        addresses = [address] if isinstance(address, str) else address
        self._connection = Connection(addresses, token, tls, retry_seconds, MAX_SPREAD)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Drops the connections. Runs go on."""
        await self._connection.close()

    async def run(
        self,
        agent: str | CodeAgent[In, Out],
        prompt: In = NO_PROMPT,
        *,
        idempotency_ttl: float | None = None,
        **o: Unpack[Options],
    ) -> Result[Out]:
        """Starts a run, or rejoins the one that has the key, and waits for its result."""
        spec = Spec(agent, prompt, **o)
        await upload_local(self._connection, spec.files.values())
        start = rpc.StartRunRequest(result_only=True, **_start(spec, idempotency_ttl))
        watch = rpc.WatchRunRequest(result_only=True)

        def resume() -> tuple[str, object]:
            # By id once that is known: the key may expire before the run ends.
            return ("WatchRun", watch) if watch.run_id else ("StartRun", start)

        async for message in self._connection.stream(RunServiceStub, resume):
            if message.WhichOneof("kind") == "accepted":
                watch.run_id = message.accepted.run_id
        return _result(self._connection, message.result, spec.gives)

    async def start(
        self,
        agent: str | CodeAgent[In, Out],
        prompt: In = NO_PROMPT,
        *,
        idempotency_ttl: float | None = None,
        **o: Unpack[Options],
    ) -> "RunHandle[Out]":
        """Starts a run, or finds the one that has the key, and returns at once."""
        spec = Spec(agent, prompt, **o)
        await upload_local(self._connection, spec.files.values())
        request = rpc.CreateRunRequest(**_start(spec, idempotency_ttl))
        response = await self._connection.call(RunServiceStub, "CreateRun", request)
        return RunHandle(self._connection, response.run_id, response.deduplicated, spec.gives)

    def handle(self, run_id: str) -> "RunHandle":
        return RunHandle(self._connection, run_id)

    async def list_runs(self, /, **filters: Any) -> AsyncGenerator[Run]:
        """Runs, newest first. The filters are the fields of runtree.v1.RunFilter."""
        request = rpc.ListRunsRequest(filter=run_filter(filters))
        async for page in pages(self._connection, RunServiceStub, "ListRuns", request):
            for run in page.runs:
                yield run

    async def watch_runs(
        self, /, *, after_position: int = 0, **filters: Any
    ) -> AsyncGenerator[rpc.WatchRunsResponse]:
        """The runs that match, and then their changes, without end. The filters are those of `list_runs`."""
        request = rpc.WatchRunsRequest(filter=run_filter(filters), after_position=after_position)
        async with aclosing(self._connection.stream(RunServiceStub, lambda: ("WatchRuns", request))) as news:
            async for changes in news:
                request.after_position = changes.position
                yield changes

    async def delete_runs(
        self, /, *run_ids: str, dry_run: bool = False, idempotency_key: str = "", **filters: Any
    ) -> "RunHandle":
        """Starts a job that deletes these trees, or the roots that match the filters of `list_runs`."""
        request = rpc.DeleteRunsRequest(run_ids=run_ids, filter=job_filter(filters))
        return await self._start_job("DeleteRuns", request, dry_run, idempotency_key)

    async def retry_runs(
        self,
        /,
        *run_ids: str,
        dry_run: bool = False,
        idempotency_key: str = "",
        max_concurrency: int = 0,
        budget: Budget | None = None,
        model: str = "",
        max_wall_seconds: float | None = None,
        **filters: Any,
    ) -> "RunHandle":
        """Starts a job that retries these trees, or the roots that match the filters of `list_runs`."""
        request = rpc.RetryRunsRequest(
            run_ids=run_ids,
            filter=job_filter(filters),
            max_concurrency=max_concurrency,
            budget=budget,
            model=model,
            max_wall_seconds=max_wall_seconds,
        )
        return await self._start_job("RetryRuns", request, dry_run, idempotency_key)

    async def cancel_runs(
        self,
        /,
        *run_ids: str,
        dry_run: bool = False,
        idempotency_key: str = "",
        include_detached: bool = False,
        **filters: Any,
    ) -> "RunHandle":
        """Starts a job that cancels these roots, or those that match the filters of `list_runs`."""
        request = rpc.CancelRunsRequest(
            run_ids=run_ids, filter=job_filter(filters), include_detached=include_detached
        )
        return await self._start_job("CancelRuns", request, dry_run, idempotency_key)

    async def delete_user(
        self, user: str, *, dry_run: bool = False, idempotency_key: str = ""
    ) -> "RunHandle":
        """Starts a job that deletes all that a user has, and blanks their name wherever else it stands."""
        request = rpc.DeleteRunsRequest(user=check_text(user, "user"))
        return await self._start_job("DeleteRuns", request, dry_run, idempotency_key)

    async def _start_job(self, method: str, request: Any, dry_run: bool, key: str) -> "RunHandle":
        request.dry_run, request.idempotency_key = dry_run, key or uuid.uuid4().hex
        response = await self._connection.call(RunServiceStub, method, request)
        return RunHandle(self._connection, response.run_id, response.deduplicated)

    async def list_questions(self, run_id: str = "") -> AsyncGenerator[Question]:
        """Open questions, oldest first: those of a run and all below it, or all that you may answer."""
        request = rpc.ListQuestionsRequest(run_id=run_id)
        async for page in pages(self._connection, RunServiceStub, "ListQuestions", request):
            for question in page.questions:
                yield question

    async def usage(
        self,
        *group_by: Literal["day", "agent", "model", "user", "label"],
        first_day: date | str = "",
        last_day: date | str = "",
        label: str = "",
    ) -> GetUsageResponse:
        """Sums tokens and cost over UTC days, by default today. `label` names the label to group by."""
        if unknown := set(group_by) - {"day", "agent", "model", "user", "label"}:
            raise refusal(
                "INVALID_FIELD", f"use day, agent, model, user or label, not {unknown.pop()!r}", "group_by"
            )
        request = GetUsageRequest(
            first_day=check_text(str(first_day), "first_day"),
            last_day=check_text(str(last_day), "last_day"),
            group_by=[UsageGroup.Value(f"USAGE_GROUP_{group.upper()}") for group in group_by],
            label=check_text(label, "label"),
        )
        response: GetUsageResponse = await self._connection.call(RunServiceStub, "GetUsage", request)
        return response

    async def answer(
        self, question_id: str, value: object = None, *, approve: bool = True, comment: str = ""
    ) -> Answer:
        """Answers a question. `value` is what was asked for, a tool's edited arguments, or a new budget."""
        with Tray() as tray:
            request = rpc.AnswerQuestionRequest(
                question_id=question_id,
                approve=approve,
                value_payload=None if value is None else to_payload(value, "value"),
                comment=check_text(comment, "comment"),
            )
        await upload_local(self._connection, tray.files.values())
        answer: Answer = (await self._connection.call(RunServiceStub, "AnswerQuestion", request)).answer
        return answer

    async def list_agents(self) -> list[Agent]:
        return list((await self._connection.call(AgentServiceStub, "ListAgents", ListAgentsRequest())).agents)

    async def caller(self) -> GetCallerResponse:
        """The tenant, user and scopes that the token stands for."""
        me: GetCallerResponse = await self._connection.call(RunServiceStub, "GetCaller", GetCallerRequest())
        return me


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
        return _result(self._connection, messages[-1].result, self._gives)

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
        return _result(self._connection, (await self._call("CancelRun", request)).result, self._gives)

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
        return _result(self._connection, (await self._call("FinishRun", request)).result)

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


def _result(connection: Connection, proto: RunResult, gives: Shape | None = None) -> Result:
    with reading(connection, proto.run_id):
        return to_result(proto, gives)


def _start(spec: Spec, ttl: float | None) -> dict[str, Any]:
    return {
        "spec": spec.proto,
        "idempotency_key": spec.idempotency_key or uuid.uuid4().hex,
        "idempotency_ttl": None if ttl is None else timedelta(seconds=ttl),
    }
