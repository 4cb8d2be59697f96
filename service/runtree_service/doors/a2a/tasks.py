"""One agent's tasks, reached through the gate for one request."""

import hashlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any

from a2a.types import a2a_pb2 as a2a
from a2a.utils.errors import TaskNotCancelableError
from google.protobuf.message import Message

from runtree.agents.results import STATUSES
from runtree.errors import RuntreeError, refusal
from runtree.runs import MAX_RESPONSE_BYTES
from runtree.v1 import file_pb2 as pb
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.payload_pb2 import Payload
from runtree.v1.run_pb2 import RUN_STATUS_CANCELLED, RunSpec
from runtree.values import to_payload
from runtree.values.files import File
from runtree_service.api.gate import Gate
from runtree_service.domain.commands.access import Caller
from runtree_service.domain.tree.tree import not_found
from runtree_service.doors.a2a import parts
from runtree_service.doors.a2a.view import Update, View

Responses = AsyncGenerator[Any]
# What each event gives a stream. It keeps its view current, and ends with the run.
Changes = AsyncIterator[list[Update]]


class Tasks:
    """Each public method first requires the scopes of the RPCs that it stands for."""

    def __init__(self, gate: Gate, caller: Caller, agent: str, exits: AsyncExitStack) -> None:
        self._gate, self._caller, self._agent = (
            gate,
            replace(caller, max_message_bytes=MAX_RESPONSE_BYTES),
            agent,
        )
        self._exits = exits  # Closes the streams when the request ends, however it does.

    async def send(self, message: a2a.Message) -> tuple[View, Changes]:
        """The task once the message is durable, and all that happens to it afterwards."""
        self._require(*(("SendMessage", "GetRun") if message.task_id else ("StartRun",)))
        text, data, files = parts.read(message)
        return await (self._continue if message.task_id else self._start)(message, text, data, files)

    def read_file(self, request: pb.ReadFileRequest) -> Responses:
        """For a file of an answer that the caller is being given, so it needs no further scope."""
        return self._stream("ReadFile", request)

    async def get(self, task_id: str) -> View:
        self._require("GetRun")
        return await self._view(task_id)

    async def subscribe(self, task_id: str) -> tuple[View, Changes]:
        self._require("WatchRun")
        view = await self._view(task_id)
        if view.end:
            raise refusal("RUN_ENDED", f"the task {task_id} has ended: GetTask has its result")
        return view, await self._follow(view)

    async def cancel(self, task_id: str) -> View:
        self._require("CancelRun")
        if not STATUSES[(await self._run(task_id)).run.status].ended:
            ended = await self._call("CancelRun", rpc.CancelRunRequest(run_id=task_id))
            if ended.result.status == RUN_STATUS_CANCELLED:
                return await self._view(task_id)
        raise TaskNotCancelableError(f"the task {task_id} has already ended")

    async def page(self, which: rpc.RunFilter, size: int, token: str) -> rpc.ListRunsResponse:
        self._require("ListRuns")
        request = rpc.ListRunsRequest(filter=which, page_size=size, page_token=token)
        request.filter.agent, request.filter.roots_only = self._agent, True
        response: rpc.ListRunsResponse = await self._call("ListRuns", request)
        return response

    async def _start(
        self, message: a2a.Message, text: str, data: Payload | None, files: list[a2a.Part]
    ) -> tuple[View, Changes]:
        if data and not data.json.startswith("{"):
            raise refusal("INVALID_FIELD", "the data that starts a task must be an object", "message.parts")
        spec = RunSpec(
            agent=self._agent,
            prompt=text,
            params_payload=data,
            files=[await self._upload(part) for part in files],
            conversation=message.context_id or _context_of(message.message_id),
        )
        request = rpc.StartRunRequest(spec=spec, idempotency_key=message.message_id, include_values=True)
        stream = self._stream("StartRun", request)
        accepted = (await anext(stream)).accepted
        if accepted.deduplicated:
            await stream.aclose()
            view = await self._view(accepted.run_id)
            return view, await self._follow(view)
        view = View(accepted.run_id)
        view.apply((await anext(stream)).event)
        return view, self._changes(view, stream)

    async def _continue(
        self, message: a2a.Message, text: str, data: Payload | None, files: list[a2a.Part]
    ) -> tuple[View, Changes]:
        view, key = await self._view(message.task_id), message.message_id
        if message.context_id not in ("", view.context_id):
            raise refusal("INVALID_FIELD", "is not the task's context", "message.context_id")
        question_id = view.taken.get(key, view.ask.question_id if view.ask and not view.end else "")
        if files and (data or len(files) > 1 or not question_id):
            why = "only a message that starts a task may have files, but for one that is the answer to an ask"
            raise refusal("INVALID_FIELD", why, "message.parts")
        if files:
            data = to_payload(File.from_proto(await self._upload(files[0])).to_json(), "message.parts")
        if question_id:
            await self._answer(question_id, key, text, data)
        else:
            request = rpc.SendMessageRequest(
                run_id=view.id, text=text, data_payload=data, idempotency_key=key
            )
            await self._call("SendMessage", request)
        changes = await self._follow(view)
        while key not in view.taken:
            await anext(changes)
        return view, changes

    async def _upload(self, part: a2a.Part) -> pb.File:
        async def pieces() -> AsyncIterator[pb.UploadFileRequest]:
            yield pb.UploadFileRequest(
                data=part.raw, name=part.filename, media_type=part.media_type, temporary=True
            )

        response = await self._gate.upload(pieces(), self._caller)
        assert isinstance(response, pb.UploadFileResponse)
        return response.file

    async def _answer(self, question_id: str, key: str, text: str, data: Payload | None) -> None:
        """Text that will not do as it is may be JSON, such as a number. Beside data, it is a remark."""

        async def give(value: Payload) -> None:
            request = rpc.AnswerQuestionRequest(
                question_id=question_id, value_payload=value, comment=text if data else "", request_id=key
            )
            await self._call("AnswerQuestion", request)

        try:
            await give(data or to_payload(text, "message.parts"))
        except RuntreeError as error:
            if data or error.reason not in ("SCHEMA_MISMATCH", "ALREADY_ANSWERED"):
                raise
            try:
                parsed = json.loads(text)
            except (ValueError, RecursionError):
                raise error from None
            await give(to_payload(parsed, "message.parts"))

    async def _run(self, task_id: str) -> rpc.GetRunResponse:
        found: rpc.GetRunResponse = await self._call("GetRun", rpc.GetRunRequest(run_id=task_id))
        if found.run.agent != self._agent or found.run.parent_run_id:
            raise not_found(task_id)
        return found

    async def _view(self, task_id: str) -> View:
        found, view = await self._run(task_id), View(task_id)
        # A live tree's latest event may be a descendant's, and only that one says that the view is current.
        request = rpc.WatchRunRequest(
            run_id=task_id, include_descendants=not found.run.HasField("end_time"), include_values=True
        )
        async with aclosing(self._stream("WatchRun", request)) as stream:
            changes = self._changes(view, stream)
            while view.sequence < found.sequence and not view.end:
                await anext(changes)
        return view

    async def _follow(self, view: View) -> Changes:
        stream = self._stream(
            "WatchRun", rpc.WatchRunRequest(run_id=view.id, after_sequence=view.sequence, include_values=True)
        )
        await anext(stream)  # Up to its acceptance, so that a refusal comes before any answer.
        return self._changes(view, stream)

    def _changes(self, view: View, stream: Responses) -> Changes:
        async def changes() -> AsyncGenerator[list[Update]]:
            while not view.end:
                if response := await anext(stream):
                    yield view.apply(response.event)

        self._exits.push_async_callback((made := changes()).aclose)
        return made

    def _require(self, *rpcs: str) -> None:
        for name in rpcs:
            self._caller.require(*self._gate.methods[name].scopes)

    async def _call(self, name: str, request: Message) -> Any:
        return await self._gate.call(self._gate.methods[name], request, self._caller)

    def _stream(self, name: str, request: Message) -> Responses:
        stream = self._gate.stream(self._gate.methods[name], request, self._caller)
        self._exits.push_async_callback(stream.aclose)
        return stream


def _context_of(message_id: str) -> str:
    """The same at every resend, since a key rejoins only the same spec."""
    return "a2a-" + hashlib.sha256(message_id.encode()).hexdigest()[:24]
