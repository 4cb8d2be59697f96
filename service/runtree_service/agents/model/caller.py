"""One model call: reserve its worst case, make that durable, stream it, and retry or fall back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pydantic_ai.messages import ModelResponse

from runtree.agents.policies import backoff
from runtree.errors import RuntreeError, Unavailable
from runtree.metered.accounts import charging
from runtree.metered.bounds import OVERHEAD
from runtree.v1.event_pb2 import Summarized
from runtree.v1.run_pb2 import Error
from runtree_service.agents import secrets
from runtree_service.agents.model import (
    attachments,
    budget_notes,
    counts,
    discretion,
    history,
    images,
    inputs,
)
from runtree_service.agents.model.account import UNSENT, AgentAccount
from runtree_service.agents.model.choices import Choice
from runtree_service.agents.model.failures import AttemptFailed
from runtree_service.agents.model.file_loading import FileLoader, Load
from runtree_service.agents.model.provider import Request
from runtree_service.agents.model.refusals import Refused, WindowFull
from runtree_service.agents.model.think_tags import Write
from runtree_service.domain.budgets import caps
from runtree_service.domain.budgets.reservations import MIN_OUTPUT_TOKENS
from runtree_service.domain.calls import retries
from runtree_service.domain.calls import text as streamed
from runtree_service.domain.calls.calls import MODEL_CALL
from runtree_service.domain.commands.metering import OwnCall
from runtree_service.domain.lifecycle import attempts, wall
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import ModelFacts
from runtree_service.engine.running.execution import Execution

OWN_CAP = "max_output_tokens"
TOO_LOW = Error(reason="REPLY_CUT", message="the budget cut the reply short, and has room for a longer one")


class Answer(NamedTuple):
    """A response that is yet to be recorded, with its charge."""

    response: ModelResponse
    account: AgentAccount
    cut_by: str  # The limit that cut it short.
    facts: ModelFacts


class ModelCaller:
    """Makes one run's model calls. `choices` are its own model, and then its fallbacks."""

    def __init__(
        self, execution: Execution, choices: Sequence[Choice], max_attempts: int, files: FileLoader
    ) -> None:
        self.facts = choices[0].facts
        self._execution = execution
        self._choices = choices
        self._max_attempts = max_attempts
        self._files = files
        self._counts: dict[bytes, int] = {}
        self._last_reserved = 0

    def bound(self, request: Request) -> int:
        """About how much input a request that follows the last reply will reserve."""
        return self._last_reserved or history.size(request.messages, self._choices[0].provider.id)

    async def reply(self, request: Request, turn: int, max_tokens: float = math.inf) -> None:
        """Streams the model's next reply and records it, or raises."""
        self._counts |= counts.recalled(request.messages)
        known = dict(self._counts)
        first = replace(request, may_probe=request.closing and not request.in_batch)
        answer = await self._call(first, max_tokens, self._write)
        if request.closing and self._has_room_for_more(answer):
            answer.account.close(TOO_LOW)
            answer = await self._call(request, max_tokens, self._write)
        response, account, cut_by, _ = answer
        if account.grant and account.grant.max_output_tokens:  # Only under a limit do they matter.
            counts.remember(response, self._counts, known)
        budget_notes.remember(response, request.origin.budget_note)
        event = history.to_event(response, turn)
        event.cut_by = cut_by or ("error" if response.finish_reason == "content_filter" else "")
        try:  # Its text stands in the event twice, and the event has to fit a gRPC message.
            checks.size(len(event.message), self._execution.rules.limits.max_turn_bytes, "the model's reply")
        except RuntreeError as error:
            account.close(error.to_proto())
            raise
        account.close(event)

    def _has_room_for_more(self, answer: Answer) -> bool:
        """A cap that left room for a token a byte was too low. Now the provider has told the true count."""
        used, execution = answer.account.bill.usage, self._execution
        if answer.cut_by in ("", OWN_CAP) or not used.input_tokens:
            return False
        # This attempt is yet to be charged, so there has to be room for both.
        read = 2 * used.input_tokens + used.reasoning_tokens + OVERHEAD["request"]
        facts = replace(answer.facts, max_output_tokens=2 * used.output_tokens + MIN_OUTPUT_TOKENS)
        return not caps.worst_case(execution.live.tree, execution.run, read, facts, execution.rules)[1]

    async def aside(
        self, request: Request, max_tokens: int, to_event: Callable[[ModelResponse], Summarized]
    ) -> ModelResponse:
        """The same for a call whose text is not the run's own, such as a summary. No budget may cut it."""
        execution = self._execution
        while True:
            response, account, cut_by, facts = await self._call(request, max_tokens, lambda text: None)
            if cut_by in ("", OWN_CAP):
                account.close(to_event(response))
                return response
            account.close(Summarized(partial=True))
            needs = (self._last_reserved, facts, execution.rules)
            if cut_by == "daily_cap" or not execution.decide(attempts.ask_for_whole_reply, *needs):
                execution.decide(attempts.run_out, cut_by)
            await execution.cleared()

    async def _call(self, request: Request, cap: float, write: Write) -> Answer:
        """Each round asks the models in turn, and only then backs off."""
        execution, run = self._execution, self._execution.run
        attempt, passed_over, is_refused = retries.failures(run, MODEL_CALL), "", False
        waits = dict.fromkeys(self._choices, 0.0)  # The models worth asking, and the wait that each wants.
        while True:
            attempt += 1
            for choice in self._in_turn(waits):
                if not await self._may_ask(choice):
                    del waits[choice]
                    why = f"it needs the secret {choice.provider.secret}"
                    passed_over += f"; {choice.provider.id} was passed over: {why}"
                    continue
                account = self._account(request, choice, cap)
                try:
                    return await self._attempt(request, choice, account, write)
                except AttemptFailed as failure:
                    if account.refusal and choice is self._choices[0]:
                        raise account.refusal from None
                    if account.refusal:  # The run's own model may yet answer.
                        del waits[choice]
                        passed_over += f"; {choice.provider.id} was passed over: {account.refusal.message}"
                        continue
                    error, waits[choice] = self._failed(failure, choice, attempt), failure.retry_after
                    account.close(error)
                    if not failure.retry or wall.is_past_limit(execution.live.tree, run, failure.retry_after):
                        del waits[choice]
                    if failure.window_full and (choice is self._choices[0] or not waits):
                        raise WindowFull(error.message, choice.provider.id) from None
                    is_refused |= failure.refused and choice is self._choices[0]
            if not waits or attempt >= self._max_attempts:
                raise (Refused if is_refused else RuntreeError)(error.reason, error.message + passed_over)
            seconds = min(max(min(waits.values()), backoff(attempt)), checks.MAX_SECONDS)
            waits = {choice: wait - seconds for choice, wait in waits.items()}
            execution.decide(retries.back_off, MODEL_CALL, error, round(seconds * 1e6), execution.rules)

    def _in_turn(self, waits: dict[Choice, float]) -> list[Choice]:
        return [choice for choice, seconds in waits.items() if seconds <= 0]

    async def _may_ask(self, choice: Choice) -> bool:
        """Nobody is asked for the key of a fallback."""
        name = choice.provider.secret
        return not name or choice is self._choices[0] or await secrets.is_there(self._execution, name)

    def _failed(self, failure: AttemptFailed, choice: Choice, attempt: int) -> Error:
        which = f" on {choice.provider.id}" if len(self._choices) > 1 else ""
        return RuntreeError("MODEL_ERROR", f"attempt {attempt}{which}: {failure.message}").to_proto()

    def _account(self, request: Request, choice: Choice, cap: float) -> AgentAccount:
        provider = choice.provider
        sent = inputs.to_record(request.messages, provider.tools_sent(request), request.origin)
        most = int(min(choice.facts.max_output_tokens, cap))
        facts = replace(
            choice.facts, max_output_tokens=most, min_output_tokens=min(request.least_output, most)
        )
        call = OwnCall(provider.id, facts, sent, is_fallback=choice is not self._choices[0])
        size = attachments.total_bytes(request.messages)
        load = Load(provider.permits, self._files, size) if size else None
        account = AgentAccount(self._execution, provider, call, self._counts, load)
        if request.may_probe and not load:  # To read it twice must take less than the bound does once.
            likely = history.size(request.messages, provider.id) // history.BYTES_PER_TOKEN
            account.probes_above = 2 * (likely + OVERHEAD["request"])
        return account

    async def _attempt(self, request: Request, choice: Choice, account: AgentAccount, write: Write) -> Answer:
        facts, name = account.call.facts, choice.provider.secret
        key = await secrets.get(self._execution, name) if name else ""
        async with account:
            while (response := await self._send(request, choice, account, write, key)) is None:
                await account.try_again()
        discretion.mask(response)
        if (billed := account.bill.usage).input_tokens:  # pydantic-ai misreads some servers' reports.
            response.usage.input_tokens, response.usage.output_tokens = (
                billed.input_tokens,
                billed.output_tokens,
            )
        self._last_reserved, is_cut = account.most, account.is_cut or response.finish_reason == "length"
        lowered_by = account.grant.lowered_by if account.grant else ""
        return Answer(response, account, (lowered_by or OWN_CAP) if is_cut else "", facts)

    async def _send(
        self, request: Request, choice: Choice, account: AgentAccount, write: Write, key: str
    ) -> ModelResponse | None:
        """None means that it has to wait, which it must do without its files in memory."""
        try:
            files = await self._files.load(self._execution, request.messages)
        except RuntreeError as error:
            account.close(UNSENT)
            if isinstance(error, Unavailable):
                return None
            raise
        provider, cap = choice.provider, account.call.facts.max_output_tokens
        account.image_tokens = max(
            images.dearest(request.messages, provider.id),
            images.dearest_of((file.pixels for file in files.values() if file.pixels), provider.id),
        )
        contents = {file_id: file.content for file_id, file in files.items()}
        try:
            with charging(account), discretion.masking(write) as write:
                return await provider.stream(request, contents, choice.tuning, cap, write, key)
        except AttemptFailed:
            if account.put_off:
                return None
            raise
        finally:
            if files:  # An HTTP client's response is a cycle, and keeps the request as it was and as parsed.
                self._execution.garbage.expect_bytes(3 * attachments.total_bytes(request.messages))

    def _write(self, text: str | None) -> None:
        execution = self._execution
        if text is None:
            execution.decide(streamed.take_back)
        elif draft := execution.live.tree.drafts.get(execution.run):
            draft.pieces.append(history.storable(text))  # Once per token, so it decides nothing.
        else:
            execution.decide(streamed.write, history.storable(text), execution.rules)
