"""Messages and answers, as an agent's code gets them."""

from dataclasses import dataclass
from typing import Any

from runtree.errors import Declined
from runtree.v1 import talk_pb2 as pb
from runtree.v1.event_pb2 import RunEvent
from runtree.v1.run_service_pb2 import SendMessageRequest
from runtree.values import check_text, to_payload, with_files


@dataclass(frozen=True)
class Message:
    """`sender` is a user's name, or the id of a run."""

    text: str
    data: Any
    sender: str
    topic: str


def to_message(proto: pb.Message) -> Message:
    return Message(proto.text, with_files(proto.data_payload.json), proto.sender, proto.topic)


def send_request(run_id: str, text: str, data: object, topic: str, interrupt: bool) -> SendMessageRequest:
    return SendMessageRequest(
        run_id=check_text(run_id, "run_id"),
        text=check_text(text, "text"),
        data_payload=None if data is None else to_payload(data, "data"),
        topic=check_text(topic, "topic"),
        interrupt=interrupt,
    )


def value_of(answer: pb.Answer) -> Any:
    if answer.verdict != pb.VERDICT_APPROVED:
        raise Declined(
            "NO_ANSWER" if answer.verdict == pb.VERDICT_EXPIRED else "REFUSED", refusal_in_words(answer)
        )
    return with_files(answer.value_payload.json)


def mismatch_question(parked: RunEvent, user: str) -> pb.Question:
    """What an admin is asked. It is no `question_asked` event, since all who watch the run see those."""
    choices = (
        "Approve to keep the recorded outcome, refuse to fail the run, or deploy code that matches."
        if parked.parked.call
        else "Deploy code that matches, or refuse to fail the run."
    )
    return pb.Question(
        question_id=parked.parked.question_id,
        run_id=parked.run_id,
        kind=pb.QUESTION_KIND_MISMATCH,
        text=f"The run is parked, as {parked.parked.error.message}. {choices}",
        change=parked.parked.error.message.removeprefix("the code no longer matches this run's history: "),
        has_outcome=bool(parked.parked.call),
        deadline=parked.parked.deadline,
        agent=parked.parked.agent,
        user=user,
    )


def refusal_in_words(answer: pb.Answer) -> str:
    if answer.verdict == pb.VERDICT_EXPIRED:
        return "nobody answered in time"
    return f"{answer.user or 'somebody'} refused{answer.comment and f': {answer.comment}'}"
