"""`wait_run`: waits for a run's end, and meanwhile puts its questions before the host's user."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from mcp.types import CallToolRequestParams, ElicitResult, InputRequiredResult
from pydantic import BaseModel, Field

from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_pb2 import RunResult
from runtree.v1.run_service_pb2 import GetRunRequest, WatchRunRequest
from runtree.v1.talk_pb2 import Question
from runtree_service.doors.mcp import forms, reports
from runtree_service.doors.mcp.link import Link, open_questions

MAX_SECONDS = 45
MAX_ROUNDS = 8  # Hosts give up on a call that asks for input more than ten times.


class _Left(BaseModel):
    """What the host brings back with a filled form, so that all rounds of a call share its limits."""

    seconds: Annotated[float, Field(ge=0, le=MAX_SECONDS)]
    rounds: int = MAX_ROUNDS


@dataclass
class Wait:
    """One call. `in_rounds` is for the 2026 revision, where a form is a result, and the host calls again."""

    link: Link
    in_rounds: bool
    run_id: str
    timeout_seconds: float = MAX_SECONDS
    known_questions: list[str] = field(default_factory=list)

    async def run(self, params: CallToolRequestParams) -> dict[str, Any] | InputRequiredResult:
        left = _Left(seconds=min(self.timeout_seconds, MAX_SECONDS))
        if params.request_state:
            left = _Left.model_validate_json(params.request_state)
        self._deadline, why_open = time.monotonic() + left.seconds, ""
        for question_id, reply in list((params.input_responses or {}).items())[:1]:
            if isinstance(reply, ElicitResult):
                why_open = await forms.submit(self.link, question_id, reply)

        while True:
            seen = await self.link.call("GetRun", GetRunRequest(run_id=self.run_id))
            if seen.run.HasField("end_time"):
                return reports.outcome(seen.result)
            questions = (
                [each async for each in open_questions(self.link, self.run_id)]
                if seen.run.open_questions
                else []
            )
            new = [each for each in questions if each.question_id not in self.known_questions]
            # A form would tempt the user to type a secret in.
            ours = [q for q in new if not (q.needs_other_user or q.secret) and self.link.has_forms()]
            if why_open or (new and not ours) or not (new or self._seconds_left()):
                return reports.progress(seen, questions, why_open)
            if not new:
                if result := await self._first(self._until(seen.sequence, _asks)):
                    return reports.outcome(result)
            elif not self.in_rounds:
                why_open = await self._show(ours[0], seen.sequence)
            elif left.rounds > 0:
                state = _Left(seconds=self._seconds_left(), rounds=left.rounds - 1).model_dump_json()
                requests: Any = {ours[0].question_id: forms.form(ours[0])}
                return InputRequiredResult(input_requests=requests, request_state=state)
            else:
                return reports.progress(seen, [])

    async def _show(self, question: Question, sequence: int) -> str:
        """Says why the question is still open, if it is."""

        async def closed() -> str:
            await self._until(
                sequence, lambda e: e.question_closed.answer.question_id == question.question_id
            )
            return ""

        why_open = await self._first(self.link.show(question), closed())
        return "The user has a form, and has not answered yet." if why_open is None else str(why_open)

    async def _until(self, sequence: int, matters: Callable[[RunEvent], bool]) -> RunResult | None:
        """Waits for such an event, or else gives the result."""
        request = WatchRunRequest(run_id=self.run_id, after_sequence=sequence)
        async with aclosing(self.link.watch(request)) as messages:
            async for message in messages:
                if message.HasField("result"):
                    return message.result
                if matters(message.event):
                    break
        return None

    async def _first(self, *waits: Coroutine[Any, Any, Any]) -> Any:
        """What the first to end gives, or None at the deadline."""
        tasks = [asyncio.create_task(wait) for wait in waits]
        try:
            with suppress(TimeoutError):
                return await next(asyncio.as_completed(tasks, timeout=self._seconds_left()))
        finally:
            for task in tasks:
                task.cancel()
        return None

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)


def _asks(event: RunEvent) -> bool:
    return event.HasField("question_asked")
