"""A root run as a task, folded from its events."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from a2a.types import a2a_pb2 as a2a

from runtree.errors import from_proto
from runtree.runs import ENDS
from runtree.v1 import run_pb2, talk_pb2
from runtree.v1.event_pb2 import Queued, RunEnd, RunEvent
from runtree.v1.file_pb2 import File
from runtree.v1.payload_pb2 import Payload
from runtree.values import from_payload
from runtree_service.doors.a2a import parts

STATES = {
    run_pb2.RUN_STATUS_QUEUED: a2a.TASK_STATE_SUBMITTED,
    run_pb2.RUN_STATUS_RUNNING: a2a.TASK_STATE_WORKING,
    run_pb2.RUN_STATUS_AWAITING_CHILDREN: a2a.TASK_STATE_WORKING,
    run_pb2.RUN_STATUS_PAUSED: a2a.TASK_STATE_WORKING,
    run_pb2.RUN_STATUS_COMPLETED: a2a.TASK_STATE_COMPLETED,
    run_pb2.RUN_STATUS_FAILED: a2a.TASK_STATE_FAILED,
    run_pb2.RUN_STATUS_TIMED_OUT: a2a.TASK_STATE_FAILED,
    run_pb2.RUN_STATUS_CANCELLED: a2a.TASK_STATE_CANCELED,
}
INTERRUPTED = (a2a.TASK_STATE_INPUT_REQUIRED, a2a.TASK_STATE_AUTH_REQUIRED)
ARTIFACT_ID = "answer"

Update = a2a.TaskStatusUpdateEvent | a2a.TaskArtifactUpdateEvent


@dataclass
class View:
    """One request's knowledge of a task."""

    id: str
    context_id: str = ""
    sequence: int = 0
    end: RunEnd | None = None
    status: a2a.TaskStatus = field(default_factory=a2a.TaskStatus)
    # The ids of messages sent to the task, each with the question that it answered, if it did.
    taken: dict[str, str] = field(default_factory=dict)
    _history: list[a2a.Message] = field(default_factory=list)
    _questions: dict[str, talk_pb2.Question] = field(default_factory=dict)  # Open ones, oldest first.
    _text: list[str] = field(default_factory=list)
    _run_status: run_pb2.RunStatus.ValueType = run_pb2.RUN_STATUS_QUEUED
    _queued: Queued | None = None
    _queued_at: int = 0
    _user: str = ""

    @property
    def ask(self) -> talk_pb2.Question | None:
        """What the next message answers. Every other kind of question is for a person."""
        return next((q for q in self._questions.values() if q.kind == talk_pb2.QUESTION_KIND_ASK), None)

    def task(self) -> a2a.Task:
        task = a2a.Task(id=self.id, context_id=self.context_id, status=self.status, history=self._history)
        if answer := self._answer():
            task.artifacts.add(artifact_id=ARTIFACT_ID, parts=answer)
        return task

    def apply(self, event: RunEvent) -> list[Update]:
        """Gives what a stream tells of the event. Of a descendant's events, only questions count."""
        self.sequence, kind = event.sequence, str(event.WhichOneof("kind"))
        updates: list[Update] = []
        if kind == "question_asked":
            self._asked(event.question_asked)
        elif kind == "question_closed":
            self._closed(event.question_closed.answer)
        elif event.run_id != self.id:
            return []
        else:
            updates += self._own(event, kind)
        if event.run_id == self.id:
            self._run_status = event.status
        state, said = self._standing()
        if (state, said.message_id if said else "") != (self.status.state, self.status.message.message_id):
            self.status = a2a.TaskStatus(state=state, message=said, timestamp=event.time)
            updates.append(
                a2a.TaskStatusUpdateEvent(task_id=self.id, context_id=self.context_id, status=self.status)
            )
        return updates

    def _own(self, event: RunEvent, kind: str) -> Iterator[Update]:
        if kind == "output_delta":
            yield self._chunk(parts.write(event.output_delta.text), append=bool(self._text))
            self._text.append(event.output_delta.text)
        elif kind == "output_reset" and self._text:
            self._text.clear()
            yield self._chunk(parts.write(""), append=False)
        elif kind in ("queued", "dequeued", "admitted"):
            self._queued = event.queued if kind == "queued" else None
            self._queued_at = event.sequence
        elif kind == "spawned":
            spec, self._user = event.spawned.spec, event.spawned.user
            self.context_id = spec.conversation or self.id
            message_id = event.spawned.idempotency_key or self.id
            self._heard(message_id, spec.prompt, spec.params_payload, spec.files)
        elif kind == "message_arrived" and event.message_arrived.message.sender == self._user:
            message, key = event.message_arrived.message, event.message_arrived.idempotency_key
            self.taken[key] = ""
            self._heard(key or f"{self.id}-m{event.sequence}", message.text, message.data_payload)
        elif (
            kind in ENDS or kind == "stopping"
        ):  # Nothing may follow a final state, so clean-up is not shown.
            self.end = end = event.stopping.end if kind == "stopping" else getattr(event, kind)
            streamed = "".join(self._text)
            if streamed and end.final_text.startswith(streamed):
                rest = parts.write(end.final_text[len(streamed) :], end.structured_payload)
                yield self._chunk(rest, append=True, last=True)
            elif answer := self._answer():
                yield self._chunk(answer, append=False, last=True)

    def _asked(self, question: talk_pb2.Question) -> None:
        self._questions[question.question_id] = question
        if question.kind == talk_pb2.QUESTION_KIND_ASK:
            self._history.append(self._asking(question))

    def _closed(self, answer: talk_pb2.Answer) -> None:
        was_ask = self._questions.pop(answer.question_id).kind == talk_pb2.QUESTION_KIND_ASK
        if was_ask and answer.verdict == talk_pb2.VERDICT_APPROVED:
            message_id = answer.request_id or f"{answer.question_id}-answer"
            if answer.request_id:  # A resend must not answer the next question.
                self.taken[message_id] = answer.question_id
            if isinstance(value := from_payload(answer.value_payload), str):
                self._heard(message_id, value, None)
            else:
                self._heard(message_id, "", answer.value_payload)

    def _standing(self) -> tuple[a2a.TaskState, a2a.Message | None]:
        """The task's state, and what the agent has to say about it."""
        state = STATES[self._run_status]
        if self.end:
            if state == a2a.TASK_STATE_COMPLETED:
                return state, None
            why = str(from_proto(self.end.error)) if self.end.HasField("error") else self.end.stop_reason
            return state, self._message(f"{self.id}-end", a2a.ROLE_AGENT, why)
        if ask := self.ask:
            return a2a.TASK_STATE_INPUT_REQUIRED, self._asking(ask)
        if approval := next(iter(self._questions.values()), None):
            text = f"A person must answer the question {approval.question_id}: {approval.text}"
            return a2a.TASK_STATE_AUTH_REQUIRED, self._message(approval.question_id, a2a.ROLE_AGENT, text)
        if queued := self._queued:  # An interrupted state ends a blocking call, so its caller gets to know.
            said = self._message(
                f"{self.id}-w{self._queued_at}", a2a.ROLE_AGENT, f"It waits, as {queued.reason}"
            )
            return a2a.TASK_STATE_AUTH_REQUIRED if queued.needs_person else state, said
        return state, None

    def _answer(self) -> list[a2a.Part]:
        if self.end is None:
            return parts.write("".join(self._text)) if self._text else []
        has_any = self._text or self.end.final_text or self.end.HasField("structured_payload")
        return parts.write(self.end.final_text, self.end.structured_payload) if has_any else []

    def _asking(self, ask: talk_pb2.Question) -> a2a.Message:
        data = Payload(json=f'{{"schema":{schema}}}') if (schema := ask.schema_payload.json) else None
        return self._message(ask.question_id, a2a.ROLE_AGENT, ask.text, data)

    def _heard(self, message_id: str, text: str, data: Payload | None, files: Iterable[File] = ()) -> None:
        self._history.append(self._message(message_id, a2a.ROLE_USER, text, data, files))

    def _message(
        self,
        message_id: str,
        role: a2a.Role,
        text: str,
        data: Payload | None = None,
        files: Iterable[File] = (),
    ) -> a2a.Message:
        return a2a.Message(
            message_id=message_id,
            task_id=self.id,
            context_id=self.context_id,
            role=role,
            parts=parts.write(text, data, files),
        )

    def _chunk(self, content: list[a2a.Part], append: bool, last: bool = False) -> Update:
        return a2a.TaskArtifactUpdateEvent(
            task_id=self.id,
            context_id=self.context_id,
            artifact=a2a.Artifact(artifact_id=ARTIFACT_ID, parts=content),
            append=append,
            last_chunk=last,
        )
