"""A model agent's loop. Its next move follows from the transcript alone, so resuming is just running."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from pydantic_ai.messages import ModelMessage, ModelRequest, SystemPromptPart

from runtree.errors import InvalidRequest, RuntreeError
from runtree.errors.secrets import KnownSecrets, known_secrets
from runtree.v1.event_pb2 import ModelInput, ModelResponded, Prompted, Summarized, ToolCall
from runtree.v1.run_pb2 import Error
from runtree.values import from_payload
from runtree_service import schemas
from runtree_service.agents.markdown import ModelAgent
from runtree_service.agents.model import (
    attachments,
    budget_notes,
    clients,
    history,
    images,
    inputs,
    own_tools,
    structured,
)
from runtree_service.agents.model.at_hand import having, whole
from runtree_service.agents.model.batch_caller import BatchCaller
from runtree_service.agents.model.caller import ModelCaller
from runtree_service.agents.model.choices import Choices
from runtree_service.agents.model.closing import RUN_OUT, Closing
from runtree_service.agents.model.file_loading import FileLoader
from runtree_service.agents.model.history import BYTES_PER_TOKEN
from runtree_service.agents.model.memory import Memory
from runtree_service.agents.model.pacing import Pace
from runtree_service.agents.model.provider import Request
from runtree_service.agents.model.refusals import Refused, WindowFull
from runtree_service.agents.model.replies import MIN_ROOM, ReplyLimits
from runtree_service.agents.model.summaries import Summariser
from runtree_service.agents.model.toolbox import Toolbox
from runtree_service.agents.model.window import Stated, Window
from runtree_service.agents.model_book import ModelBook
from runtree_service.agents.tools.tool import Tool
from runtree_service.domain.budgets import kept, reservations
from runtree_service.domain.calls import batched
from runtree_service.domain.commands import rehearsals
from runtree_service.domain.forks import messages, turns
from runtree_service.domain.lifecycle import attempts, lifecycle
from runtree_service.domain.talk import mailbox, transcript
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.engine.running.execution import Execution
from runtree_service.engine.values import through_outages
from runtree_service.settings import Settings

MAX_REPAIRS = 2
TRIAL_TOKENS = 64
# Shares of the window: a transcript is summarised at the first, so a turn's results can count on the second.
FULL, ALWAYS_FREE = 0.8, 0.3
INTERRUPTED = Error(reason="INTERRUPTED", message="a message cut the call short")
AGAIN = "Your reply was cut off. Give it again, in full."
EMPTY = "Your reply was empty. Go on, or give your answer."
REFUSED = "Your answer was refused: {}. Reply again, with only the JSON."
BUDGETS = ("token_budget", "cost_budget", "daily_cap")
CLOSING = "You can call no more tools. Give your best final answer now, and say what is unfinished."
CUT_SHORT = {
    "max_output_tokens": "the reply reached the model's max_output_tokens, so it is not whole",
    "token_budget": "the reply used up the token budget, so it is not whole",
    "cost_budget": "the reply used up the cost budget, so it is not whole",
    "daily_cap": "the reply used up the tenant's max_cost_micros_per_day, so it is not whole",
    "error": "the provider's content filter stopped the reply",
}


class Runtime:
    """What all model runs share."""

    def __init__(self, settings: Settings, book: ModelBook, tools: Mapping[str, Tool]) -> None:
        self._settings = settings
        self._tools = tools
        self._memory = Memory()
        self._files = FileLoader(settings)
        self._windows: Stated = {}
        self.choices = Choices(book)
        if settings.model:  # So that the first run does not wait for its SDK to load.
            with suppress(RuntreeError):
                clients.connect(book.table(book.resolve(settings.model)).id, book, Pace())

    async def run(self, agent: ModelAgent, execution: Execution) -> None:
        known_secrets.set(KnownSecrets())
        choices = await self.choices.of(execution.run.terms.spec.model, agent)
        if agent.reads_files:
            self._files.check_size(execution.run.terms.spec.files)
        kind = BatchCaller if batched.is_wanted(execution.run.terms) else ModelCaller
        caller = kind(execution, choices, self._settings.max_model_attempts, self._files)
        tools = await own_tools.of(execution, agent, self._tools)
        toolbox = Toolbox(execution, tools, self._tools, self._settings)
        own, tree = choices[0], execution.live.tree
        window = Window(own.provider.id, own.facts, self._windows, lambda: tree.now)
        loop = Loop(agent, execution, caller, window, toolbox, self._settings)
        await having(execution, partial(loop.run, self._memory))


class Loop:
    """One model run."""

    def __init__(
        self,
        agent: ModelAgent,
        execution: Execution,
        caller: ModelCaller,
        window: Window,
        toolbox: Toolbox,
        settings: Settings,
    ) -> None:
        self._agent = agent
        self._execution = execution
        self._run = execution.run
        self._caller = caller
        self._toolbox = toolbox
        self._settings = settings
        self._window = window
        self._reply_bytes = int(window.tokens * settings.reply_share) * BYTES_PER_TOKEN
        self._summariser = Summariser(self._run, caller, window, self._reply_bytes, settings)
        self._closing = Closing(execution, toolbox.delegation, caller.facts)
        self._shows_images = True
        self._earlier_turns: list[ModelMessage] = []

    async def run(self, memory: Memory) -> None:
        execution = self._execution
        self._earlier_turns = await through_outages(
            lambda: memory.before(
                execution.live.tree,
                self._run,
                lambda run_id, view: execution.readers.of(run_id).read(view),
                self._reply_bytes,
            )
        )
        if self._run.terms.spawnable:
            inherited = history.inherited(self._run, self._earlier_turns, self._reply_bytes)
            if files := [*attachments.of(inherited), *self._run.terms.spec.files]:
                self._toolbox.offer_files(files)
            if self._agent.closing_turn:
                self._closing.keep_back()
        while not self._run.done:
            try:
                await self._move()
            except attempts.RunOut as run_out:
                await self._run_out(run_out.stop_reason)

    async def _run_out(self, stop_reason: str) -> None:
        closing = self._closing
        if not closing.stop_reason:
            await closing.begin(stop_reason, lambda: self._room(self._responses()[-1], 1))
        elif not closing.ask_for_less(self._request(True).messages):
            self._execution.decide(lifecycle.exhaust, closing.stop_reason)

    async def _close(self, last: ModelResponded) -> None:
        """Ends the run after the reply of its closing turn. Only an answer of no use earns another."""
        execution, stop_reason = self._execution, self._closing.stop_reason
        if last.cut_by:
            error = Error(reason="REPLY_CUT", message=CUT_SHORT[last.cut_by])
            return execution.decide(lifecycle.fail, error, stop_reason)
        again = RUN_OUT
        try:
            if last.text.strip() and not last.tool_calls:
                ending = structured.answer(self._run, last.text), execution.rules, stop_reason
                return await schemas.patiently(lambda: execution.decide(lifecycle.close, *ending))
        except InvalidRequest as error:
            again = REFUSED.format(error)
        if not self._may_repair():
            return execution.decide(lifecycle.exhaust, stop_reason)
        for call in self._pending(last):
            self._toolbox.fail(call, "not run: the budget has run out")
        return execution.decide(transcript.add, prompted=Prompted(text=again, repair=True))

    def _responses(self) -> list[ModelResponded]:
        events = self._run[Transcript].events
        return [event.model_responded for event in events if event.HasField("model_responded")]

    def _pending(self, last: ModelResponded) -> list[ToolCall]:
        done = {event.tool_finished.id for event in self._run[Transcript].events}
        return [call for call in last.tool_calls if call.id not in done]

    async def _move(self) -> None:
        events, responses = self._run[Transcript].events, self._responses()
        closed = any(event.prompted.closing for event in events)
        if sent := batched.of(self._run):  # The model has yet to see whatever has come since.
            self._shows_images = not sent.input.without_images
            return await self._put(self._request(closed), len(responses) + 1)
        is_followed = self._run.is_forked and not self._run.terms.rehearsal
        if is_followed and self._execution.decide(turns.follow):
            return await asyncio.sleep(0)  # A long transcript must not hold the event loop.
        if not events or events[-1].HasField("prompted"):
            return await self._ask(len(responses) + 1, closing=closed)
        last, out_of_turns = responses[-1], len(responses) >= self._agent.max_iterations
        pending = self._pending(last)
        if self._closing.stop_reason and last.cut_by != transcript.FILTERED:
            await self._close(last)
        elif last.cut_by:
            await self._after_cut(last, pending)
        elif pending and out_of_turns:
            for call in pending:
                self._toolbox.fail(call, "not run: max_iterations was reached")
        elif pending:
            at_once = self._settings.max_parallel_tool_calls
            await self._toolbox.run_all(pending, at_once, self._room(last, len(last.tool_calls)))
        elif last.tool_calls and not out_of_turns:
            await self._ask(len(responses) + 1, closing=False)
        else:
            may_go_on = not out_of_turns or (self._agent.closing_turn and not closed)
            await self._conclude(last, len(responses), may_go_on, closing=out_of_turns, closed=closed)
        return None

    async def _after_cut(self, last: ModelResponded, pending: list[ToolCall]) -> None:
        """A reply that was cut short is given again, if its cause can be removed."""
        execution, caller = self._execution, self._caller
        if last.cut_by == transcript.FILTERED:
            if not (may_go_on := not (last.text or last.tool_calls) and await self._get_past_refusal()):
                execution.decide(transcript.withhold)
        elif last.cut_by == "max_output_tokens":
            is_full = self._window.was_filled_by(history.response_of(last))
            may_go_on = is_full and self._may_repair() and await self._shorten(must=True)
        else:
            may_go_on = last.cut_by.endswith("_budget") and execution.decide(
                attempts.ask_for_whole_reply,
                caller.bound(self._request(False)),
                caller.facts,
                execution.rules,
            )
        closes = last.cut_by in BUDGETS and kept.is_for_closing(self._run)
        for call in pending if may_go_on or closes else ():
            self._toolbox.fail(call, "not run: the reply was cut off")
        if may_go_on:
            again = Prompted(text=AGAIN, repair=last.cut_by == "max_output_tokens")
            execution.decide(transcript.add, prompted=again)
        elif closes:
            await self._run_out(last.cut_by)
        else:
            execution.decide(
                lifecycle.fail, Error(reason="REPLY_CUT", message=CUT_SHORT[last.cut_by]), last.cut_by
            )

    async def _conclude(
        self, last: ModelResponded, turn: int, may_go_on: bool, closing: bool, closed: bool
    ) -> None:
        """The model has answered, or has run out of turns."""
        prompt = Prompted(closing=closing)
        if self._run.terms.rehearsal and not mailbox.unread(self._run):
            self._execution.decide(rehearsals.give_messages, has_answered=True)
        unseen = self._toolbox.delegation.unseen(only_owed=True)
        if mailbox.unread(self._run):  # It earns another turn, even past the last.
            prompt.MergeFrom(mailbox.for_model(self._run, self._reply_bytes, whole))
        elif may_go_on and unseen:
            result = await self._toolbox.delegation.collect(f"after turn {turn}", unseen, self._room(last, 1))
            news = "have ended" if all(child.ended for child in unseen) else "have not all ended"
            prompt.text = f"Your children {news}. Take their answers into yours:\n\n{result.content}"
            prompt.shown_run_ids.extend(result.shown)
        elif not (
            last.text.strip() or last.tool_calls or self._run.terms.spec.HasField("output_schema_payload")
        ):
            if not (may_go_on and self._may_repair()):
                raise RuntreeError("MODEL_ERROR", "the model's reply was empty")
            prompt.text, prompt.repair = EMPTY, True  # The same request would get the same reply.
        elif not (may_go_on and last.tool_calls):
            try:
                stop_reason = "max_iterations" if closed or last.tool_calls or unseen else "finished"
                return await schemas.patiently(self._finish, last.text, stop_reason)
            except InvalidRequest as error:
                if not (may_go_on and self._may_repair()):
                    raise
                prompt.text = REFUSED.format(error)
                prompt.repair = True
        if closing:
            prompt.text = f"{prompt.text}\n\n{CLOSING}".lstrip()
        if prompt.shown_run_ids and self._run.is_forked:
            self._execution.decide(turns.as_before, prompt)
        return self._execution.decide(transcript.add, prompted=prompt)

    def _finish(self, text: str, stop_reason: str) -> None:
        if not mailbox.unread(self._run):  # One may have come while the answer was checked.
            self._execution.decide(
                lifecycle.finish, structured.answer(self._run, text), self._execution.rules, stop_reason
            )

    def _may_repair(self) -> bool:
        return sum(event.prompted.repair for event in self._run[Transcript].events) < MAX_REPAIRS

    async def _ask(self, turn: int, closing: bool) -> None:
        """Records the model's reply, or else something after which it has to be asked again."""
        execution = self._execution
        if attempts.is_halted(self._run):  # First, so that it sees the messages which come meanwhile.
            await execution.until(lambda: not attempts.is_halted(self._run))
        if self._run.is_forked:
            execution.decide(
                rehearsals.give_messages if self._run.terms.rehearsal else messages.copy_the_rest
            )
        if mailbox.unread(self._run):
            execution.decide(transcript.add, prompted=mailbox.for_model(self._run, self._reply_bytes, whole))
        request = self._request(closing)
        is_full = history.tokens(request.messages) > FULL * self._window.tokens
        if mailbox.is_interrupted(self._run) or (is_full and await self._shorten(must=False)):
            return
        image_load = images.load(request.messages, self._settings)
        file_load = attachments.total_bytes(request.messages) / self._settings.max_request_file_bytes
        if max(image_load, file_load) > 1 and await self._shorten(must=True):
            return
        await self._put(request, turn)

    async def _put(self, request: Request, turn: int) -> None:
        try:
            await self._reply(request, turn)
        except WindowFull as refusal:
            if not self._window.learn(refusal):
                self._window.guess(request.messages)
                if not (await self._shorten(must=True) or self._window.lower_cap(refusal)):
                    raise
        except RuntreeError as error:
            has_images = images.load(request.messages, self._settings)
            if has_images and error.reason == "MODEL_ERROR" and images.REFUSED.search(error.message):
                self._shows_images = False  # Nothing tells beforehand that a model reads only text.
            elif not isinstance(error, Refused):
                raise
            elif not await self._get_past_refusal():
                self._execution.decide(transcript.withhold)
                raise

    async def _reply(self, request: Request, turn: int) -> None:
        execution = self._execution
        try:
            async with asyncio.timeout(None) as interrupt:
                execution.on_wake = partial(self._heed_interrupt, interrupt)
                await self._caller.reply(request, turn, self._window.cap)
        except TimeoutError:
            execution.decide(reservations.abandon, INTERRUPTED)
        finally:
            execution.on_wake = None

    async def _get_past_refusal(self) -> bool:
        """If only the earlier turns are refused, a summary without what is refused takes their place."""
        run = self._run
        is_tried = transcript.last_accepted(run) or run[Transcript].summary
        if is_tried or not history.inherited(run, self._earlier_turns, self._reply_bytes):
            return False
        try:
            trial = self._request(closing=False, trial=True)
            response = await self._caller.aside(trial, TRIAL_TOKENS, lambda _: Summarized(partial=True))
        except Refused:
            return False
        if response.finish_reason == "content_filter":
            return False
        await self._summariser.replace_inherited(self._earlier_turns, self._origin())
        return True

    def _heed_interrupt(self, interrupt: asyncio.Timeout) -> None:
        if interrupt.when() is None and mailbox.is_interrupted(self._run) and not batched.of(self._run):
            interrupt.reschedule(0)

    async def _shorten(self, must: bool) -> bool:
        if self._closing.stop_reason:  # A summary would spend what the answer needs.
            return must and self._closing.ask_for_less(self._request(True).messages)
        return await self._summariser.shorten(self._earlier_turns, must, self._origin())

    def _request(self, closing: bool, trial: bool = False) -> Request:
        instructions, spec = self._agent.instructions, self._run.terms.spec
        if spec.HasField("output_schema_payload"):
            schema = json.dumps(from_payload(spec.output_schema_payload), ensure_ascii=False)
            instructions += f"\n\nYour final answer must be only JSON that matches this schema:\n{schema}"
        system: list[ModelMessage] = (
            [ModelRequest([SystemPromptPart(instructions.strip())])] if instructions else []
        )
        origin = self._origin()
        origin.tidied, origin.trial, origin.without_images = True, trial, not self._shows_images
        origin.budget_note = budget_notes.for_now(self._execution.live.tree, self._run)
        if self._closing.excerpts:
            origin.excerpts.CopyFrom(self._closing.excerpts)
        if call := batched.of(self._run):
            origin = inputs.origin_of(call.input)
        shown = inputs.messages(self._run, self._earlier_turns, origin)
        shown = shown if self._agent.reads_files else attachments.only_listed(shown)
        wanted, least = structured.wanted(self._run), self._closing.least_output()
        return Request(system + shown, self._toolbox.definitions, closing, origin, wanted, least_output=least)

    def _origin(self) -> ModelInput:
        return ModelInput(as_of_sequence=self._execution.live.tree.version, reply_bytes=self._reply_bytes)

    def _room(self, last: ModelResponded, calls: int) -> ReplyLimits:
        """A turn's results take at most half of what is left, so that even dense text fits."""
        window, limit = self._window.tokens, self._settings.max_turn_bytes
        used = last.input_tokens or history.size(self._request(False).messages) // BYTES_PER_TOKEN
        used += (len(last.text) + sum(len(call.arguments) for call in last.tool_calls)) // BYTES_PER_TOKEN
        left = window - used - min(self._caller.facts.max_output_tokens, window // 4)
        left = max(left, int(window * ALWAYS_FREE))  # A summary will make room.
        total = max(left // 2 * BYTES_PER_TOKEN // calls, MIN_ROOM)
        return ReplyLimits(self._reply_bytes, min(total, limit))
