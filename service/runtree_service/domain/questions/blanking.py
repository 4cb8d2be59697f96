"""Takes a deleted user out of the answers that they gave to other users' runs.

The verdict and the value stay, since the run went on from them.
"""

import re
from collections.abc import Iterable

from google.protobuf.message import Message

from runtree.agents.talk import refusal_in_words
from runtree.v1.event_pb2 import Prompted, RunEvent, ToolFinished
from runtree.v1.run_pb2 import Error
from runtree.v1.talk_pb2 import VERDICT_REFUSED, Answer
from runtree_service.domain.rules.rules import ASK_TOOL

# The fields in which Runtree itself quotes an answer.
QUOTING: dict[type[Message], tuple[str, ...]] = {
    Error: ("message", "traceback"),
    ToolFinished: ("content",),
    Prompted: ("text",),
}


def blankings_stream(tree_id: str) -> str:
    """It counts them, so that whoever has the tree in memory knows to read it again."""
    return f"blanked/{tree_id}"


def approvers_note(comment: str) -> str:
    return f"[The approver says: {comment}]\n"


def answers_of(user: str, events: Iterable[RunEvent]) -> list[Answer]:
    given = (answer for e in events for answer in (e.question_closed.answer, e.unparked.answer))
    return [answer for answer in given if answer.user == user]


class Blanking:
    """For one tree and its forks, given the user's answers in them."""

    def __init__(self, user: str, answers: Iterable[Answer]) -> None:
        self._user = user
        self._refusals: set[str] = set()
        self._remarks: set[str] = set()
        for answer in answers:
            if answer.verdict == VERDICT_REFUSED:  # Also without the comment, which may have been cut short.
                self._refusals |= {refusal_in_words(answer), refusal_in_words(Answer(user=user))}
            elif answer.comment:
                self._remarks.add(answer.comment)

    @property
    def needles(self) -> list[str]:
        """An event that has none of these needs no change."""
        return [self._user, *self._remarks]

    def apply(self, message: Message) -> None:
        if isinstance(message, Answer) and message.user == self._user:
            message.user = message.comment = message.request_id = ""
        for name in QUOTING.get(type(message), ()):
            setattr(message, name, self._without_quotes(getattr(message, name)))
        if isinstance(message, ToolFinished) and message.name == ASK_TOOL:
            for remark in self._remarks:
                message.content = message.content.removesuffix(f"\n{remark.rstrip(chr(10))}")
        for field, value in message.ListFields():
            if field.message_type and not field.message_type.GetOptions().map_entry:
                for each in [value] if isinstance(value, Message) else value:
                    self.apply(each)

    def _without_quotes(self, text: str) -> str:
        for words in sorted(self._refusals, key=len, reverse=True):
            # Not where the name is only the end of another.
            text = re.sub(rf"(?<![\w.@+|-]){re.escape(words)}", refusal_in_words(Answer()), text)
        for remark in self._remarks:
            text = text.replace(approvers_note(remark), "")
        return text
