"""One turn of a chat: streams its text, and puts its tree's questions to the person."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from runtree import Client, Conflict, InvalidRequest, WrongState
from runtree.agents.results import STATUSES, to_result
from runtree.errors import refusal
from runtree.v1 import talk_pb2 as pb
from runtree.v1.run_pb2 import Run, RunResult
from runtree_projections import summaries
from runtree_service.cli import outcome, questions, render
from runtree_service.cli.chat.terminal import Keyboard, Screen, say
from runtree_service.cli.waits import Waits

T = TypeVar("T")

EDITABLE = (pb.QUESTION_KIND_TOOL, pb.QUESTION_KIND_BUDGET)


class Turn:
    """It reads the run's events from the first, so joining a turn and rejoining one are the same."""

    def __init__(self, client: Client, run_id: str, present: int, keyboard: Keyboard) -> None:
        self._client = client
        self._handle = client.handle(run_id)
        self._keyboard = keyboard
        self._runs: dict[str, Run] = {}
        self._waits = Waits(run_id, present, self._take_news)
        self._refusals = outcome.Refusals()
        self._screen = Screen(self._status)
        self._changed = asyncio.Event()
        self._shown: set[str] = set()  # The questions that the person has seen.
        self._left: set[str] = set()  # Those of them that will not be answered here.
        self._notices: list[str] = []  # They wait while a prompt is open.
        self._received = 0  # The sequence of the latest message that the agent's code has read.

    async def follow(self) -> RunResult:
        """To the run's end. Raises EOFError if the person leaves."""
        try:
            await _first(self._read_events(), self._attend())
        finally:
            self._screen.stop()
        self._tell_notices()
        result = (await self._handle.get()).result
        self._screen.finish(outcome.answer(to_result(result)))
        self._refusals.warn()
        outcome.warn_of_loose_ends(result)
        for name, question in self._waits.questions.items():  # A detached run's.
            if name not in self._left:
                say(f"{questions.describe(question)}\n{questions.how_to_answer(question)}")
        return result

    async def _read_events(self) -> None:
        root = self._handle.run_id
        async with aclosing(self._handle.events(include_descendants=True)) as events:
            async for event in events:
                summaries.fold(self._runs, event)
                self._waits.note(event)
                self._refusals.note(event)
                self._take_news()
                if (answer := event.question_closed.answer).question_id in self._shown:
                    self._notices.append(f"question {answer.question_id} {render.verdict(answer)}")
                elif event.run_id == root and event.HasField("output_reset"):
                    self._screen.reset()
                elif event.run_id == root:
                    self._screen.write(event.output_delta.text)
                    self._received = max(self._received, event.received.message_sequence)
                if self._runs[root].HasField("end_time"):
                    return

    def _take_news(self) -> None:
        self._notices += self._waits.news_of(filter(None, self._waits.topics.values()))
        self._changed.set()

    async def _attend(self) -> None:
        while True:
            self._screen.stream()
            await self._until(lambda: self._notices or self._next_question() or self._listening())
            self._tell_notices()
            if question := self._next_question():
                await self._ask(question)
            elif self._listening():
                await self._pass_message()

    def _next_question(self) -> pb.Question | None:
        return next((q for name, q in self._waits.questions.items() if name not in self._left), None)

    def _listening(self) -> bool:
        """Whether the agent's code waits for the person's next line."""
        return "" in self._waits.topics.values()

    def _tell_notices(self) -> None:
        while self._notices:
            self._screen.stop()
            say(self._notices.pop(0))

    async def _ask(self, question: pb.Question) -> None:
        name = question.question_id
        may_answer = not question.needs_other_user or await self._may_answer(name)
        self._screen.keep()
        if name not in self._waits.questions:
            return
        if name not in self._shown:
            self._shown.add(name)
            say(questions.describe(question))
        if not (may_answer and await self._take_answer(question)):
            self._left.add(name)
            say(f"{questions.how_to_answer(question)}\nwaiting for that answer")

    async def _may_answer(self, question_id: str) -> bool:
        """Only the server knows: without auth there is no other user."""
        return question_id in [question.question_id async for question in self._client.list_questions()]

    async def _take_answer(self, question: pb.Question) -> bool:
        """One try. False means that a script has no more lines."""
        name, keyboard = question.question_id, self._keyboard
        is_closed = self._until(lambda: name not in self._waits.questions)
        keyboard.forget()
        try:
            if (line := await _first(keyboard.read(_prompt(question)), is_closed)) is not None:
                await self._client.answer(name, **_meaning(question, line))
            self._left.add(name)
        except EOFError:
            if keyboard.is_person:
                raise
            return False
        except (Conflict, WrongState) as error:  # Someone was quicker.
            self._left.add(name)
            say(str(error))
        except (InvalidRequest, UnicodeError) as error:
            if not keyboard.is_person:  # A script's next line is no correction.
                raise
            say(str(error))
        finally:
            keyboard.forget()  # Half an answer must not begin the next line.
        return True

    async def _pass_message(self) -> None:
        """The prompt outlasts a receive that times out, since the mailbox does."""
        screen = self._screen
        screen.keep()
        is_over = self._until(lambda: screen.has_news or self._next_question())
        if (line := await _first(self._keyboard.read("> "), is_over)) is None:
            return
        try:
            sent = await self._handle.send(line)
        except (InvalidRequest, WrongState) as error:
            say(f"not sent: {error}")
        else:
            screen.stream()
            await self._until(lambda: self._received >= sent.sequence or self._next_question())

    async def _until(self, condition: Callable[[], object]) -> None:
        while not (self._waits.is_current and condition()):
            self._changed.clear()
            await self._changed.wait()

    def _status(self) -> str:
        runs = list(self._runs.values())
        if not runs:
            return ""
        below = sum(not run.HasField("end_time") for run in runs[1:])
        facts = [STATUSES[runs[0].status], f"{below} live below" * bool(below), render.waits(runs[0])]
        return " · ".join(filter(None, [*facts, render.spent(runs[0].total_usage)]))


def _prompt(question: pb.Question) -> str:
    if question.kind == pb.QUESTION_KIND_ASK:
        return "answer [or /refuse WHY]: "
    if question.kind == pb.QUESTION_KIND_SECRET:
        return f"run `runtree secret put {question.secret}` in another terminal [or n, to refuse]: "
    return f"approve? [y, n, n WHY{', edit JSON' * (question.kind in EDITABLE)}]: "


def _meaning(question: pb.Question, line: str) -> dict[str, Any]:
    """Only a bare yes approves: "yes, but only half" is no approval of the whole."""
    word, _, rest = line.partition(" ")
    word, is_ask = word.lower().rstrip(","), question.kind == pb.QUESTION_KIND_ASK
    if word == "/refuse" or (word in ("n", "no") and not is_ask):
        return {"approve": False, "comment": rest.strip()}
    if is_ask:
        return {"value": questions.value_for(question, line)}
    if question.kind == pb.QUESTION_KIND_SECRET:  # The line may be the secret, so it is not quoted.
        raise refusal("INVALID_FIELD", "a secret is no answer: store it with `runtree secret put`, or give n")
    if line.lower() in ("y", "yes"):
        return {"approve": True}
    if word == "edit" and question.kind in EDITABLE:
        return {"approve": True, "value": questions.value_for(question, rest)}
    raise refusal("INVALID_FIELD", f"{line[:100]!r} neither approves nor refuses: give y or n")


async def _first(*work: Coroutine[Any, Any, T]) -> T:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
