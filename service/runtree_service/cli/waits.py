"""What a tree waits for, as its events tell it."""

import asyncio
from collections.abc import Callable, Iterable

from runtree.runs import ENDS
from runtree.v1.event_pb2 import HOLD_UP_BATCH, RunEvent
from runtree.v1.talk_pb2 import Question
from runtree_service.cli import questions, render

# Every run under a limit is queued, also if a place is free. Only one that stays queued really waits.
PLACE_SECONDS = 2


class Waits:
    """Until the events reach `present`, they are history, and what they open may be closed already.

    `on_news` is called when there is news that no event has brought.
    """

    def __init__(self, run_id: str, present: int, on_news: Callable[[], None]) -> None:
        self.questions: dict[str, Question] = {}
        self.topics: dict[int, str] = {}  # Of the run's own receives, by call.
        self.is_current = False
        self._states: dict[str, str] = {}  # What to say of a queued or parked run, and of its own clean-up.
        self._run_id = run_id
        self._present = present
        self._told: set[str] = set()
        self._on_news = on_news
        self._just_queued: set[str] = set()

    def note(self, event: RunEvent) -> None:
        self.is_current = event.sequence >= self._present
        kind = event.WhichOneof("kind")
        if kind == "question_asked" and not event.reused:  # A reused one has its answer already.
            self.questions[event.question_asked.question_id] = event.question_asked
        elif kind == "question_closed":
            self.questions.pop(event.question_closed.answer.question_id, None)
        elif kind == "parked":
            self._states[event.run_id] = render.one_line(
                f"run {event.run_id} is parked, as {event.parked.error.message}. "
                "It waits for code that matches, or for an admin: see `runtree questions`"
            )
        elif event.queued.limit:
            self._just_queued.add(event.run_id)
            asyncio.get_running_loop().call_later(PLACE_SECONDS, self._tell_if_queued, event)
        elif kind == "queued":
            self._states[event.run_id] = _queued(event)
        elif event.held_up.cause == HOLD_UP_BATCH:
            self._states[event.run_id] = "waiting for a provider's batch, which can take up to 24 hours"
        elif kind in ENDS or kind in ("admitted", "dequeued", "unparked", "returned", "stopping", "held_up"):
            self._states.pop(event.run_id, None)
            self._just_queued.discard(event.run_id)
        if event.run_id != self._run_id:
            return
        if kind == "stopping":
            self._states[event.run_id] = f"stopping: {render.stopping(event)}"
        if kind == "receiving":
            self.topics[event.call] = event.receiving.topic
        elif kind in ("received", "call_cancelled"):
            self.topics.pop(event.call, None)
        elif not event.awaiting_input:
            self.topics.clear()

    def news(self) -> list[str]:
        """Each wait, once, with the command that ends it."""
        notices = [
            f"waiting for an answer to {questions.describe(question)}\n{questions.how_to_answer(question)}"
            for name, question in self.questions.items()
            if self._is_new(name)
        ]
        return notices + self.news_of(self.topics.values())

    def news_of(self, topics: Iterable[str]) -> list[str]:
        """Also of runs that are queued, parked or stopping."""
        send = f"waiting for a message\n  runtree send {self._run_id} TEXT"
        return [*filter(self._is_new, self._states.values())] + [
            send + (topic and f" --topic {render.shell_word(topic)}")
            for topic in topics
            if self._is_new(f"topic {topic}")
        ]

    def _tell_if_queued(self, event: RunEvent) -> None:
        if event.run_id in self._just_queued:
            self._states[event.run_id] = _queued(event)
            self._on_news()

    def _is_new(self, wait: str) -> bool:
        if wait in self._told or not self.is_current:
            return False
        self._told.add(wait)
        return True


def _queued(event: RunEvent) -> str:
    queued = event.queued
    notice = render.one_line(f"run {event.run_id} waits, as {queued.reason}")
    if not queued.needs_person:
        return notice
    how = f"runtree questions {queued.run_id}" if queued.question_id else f"runtree show {queued.run_id}"
    return f"{notice}\n  see `{how}`, or end that turn with `runtree cancel {queued.run_id}`"
