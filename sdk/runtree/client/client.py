"""The Python client."""

import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import date, timedelta
from typing import Any, Literal, Self, Unpack

from runtree.agents.definitions import CodeAgent, In
from runtree.agents.results import Out, Result
from runtree.agents.specs import NO_PROMPT, Options, Spec
from runtree.client.channels import MAX_SPREAD
from runtree.client.connection import Connection
from runtree.client.files import FileMethods, upload_local
from runtree.client.filters import job_filter, run_filter
from runtree.client.handle import RunHandle, result_with_files
from runtree.client.pages import pages
from runtree.client.schedules import ScheduleMethods
from runtree.client.secrets import SecretMethods
from runtree.client.tokens import Token
from runtree.errors import refusal
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.agent_service_pb2 import Agent, ListAgentsRequest
from runtree.v1.agent_service_pb2_grpc import AgentServiceStub
from runtree.v1.caller_pb2 import GetCallerRequest, GetCallerResponse
from runtree.v1.run_pb2 import Budget, Run
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.v1.talk_pb2 import Answer, Question
from runtree.v1.usage_pb2 import GetUsageRequest, GetUsageResponse, UsageGroup
from runtree.values import check_text, to_payload
from runtree.values.files import Tray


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
        return result_with_files(self._connection, message.result, spec.gives)

    async def start(
        self,
        agent: str | CodeAgent[In, Out],
        prompt: In = NO_PROMPT,
        *,
        idempotency_ttl: float | None = None,
        **o: Unpack[Options],
    ) -> RunHandle[Out]:
        """Starts a run, or finds the one that has the key, and returns at once."""
        spec = Spec(agent, prompt, **o)
        await upload_local(self._connection, spec.files.values())
        request = rpc.CreateRunRequest(**_start(spec, idempotency_ttl))
        response = await self._connection.call(RunServiceStub, "CreateRun", request)
        return RunHandle(self._connection, response.run_id, response.deduplicated, spec.gives)

    def handle(self, run_id: str) -> RunHandle:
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
    ) -> RunHandle:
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
    ) -> RunHandle:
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
    ) -> RunHandle:
        """Starts a job that cancels these roots, or those that match the filters of `list_runs`."""
        request = rpc.CancelRunsRequest(
            run_ids=run_ids, filter=job_filter(filters), include_detached=include_detached
        )
        return await self._start_job("CancelRuns", request, dry_run, idempotency_key)

    async def delete_user(self, user: str, *, dry_run: bool = False, idempotency_key: str = "") -> RunHandle:
        """Starts a job that deletes all that a user has, and blanks their name wherever else it stands."""
        request = rpc.DeleteRunsRequest(user=check_text(user, "user"))
        return await self._start_job("DeleteRuns", request, dry_run, idempotency_key)

    async def _start_job(self, method: str, request: Any, dry_run: bool, key: str) -> RunHandle:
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


def _start(spec: Spec, ttl: float | None) -> dict[str, Any]:
    return {
        "spec": spec.proto,
        "idempotency_key": spec.idempotency_key or uuid.uuid4().hex,
        "idempotency_ttl": None if ttl is None else timedelta(seconds=ttl),
    }
