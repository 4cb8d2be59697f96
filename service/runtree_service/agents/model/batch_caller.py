"""Makes a run's calls through its provider's batch API."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pydantic_ai.messages import ModelResponse

from runtree.errors import RuntreeError
from runtree.metered.accounts import charging
from runtree.v1.event_pb2 import BatchRequest
from runtree_service.agents.model import discretion, thoughts
from runtree_service.agents.model.account import AgentAccount
from runtree_service.agents.model.batch_account import BatchAccount, Queued
from runtree_service.agents.model.caller import ModelCaller
from runtree_service.agents.model.choices import Choice
from runtree_service.agents.model.file_loading import FileLoader
from runtree_service.agents.model.provider import Request
from runtree_service.agents.model.think_tags import Write
from runtree_service.domain.calls import batched
from runtree_service.domain.calls.calls import MODEL_CALL, Calls
from runtree_service.domain.rules.rules import ModelFacts
from runtree_service.engine.running.execution import Execution

# A rest forgets what a refusal has taught, such as a lower cap. So the log bounds a call's attempts.
SPARE_ATTEMPTS = 4


class BatchCaller(ModelCaller):
    """Only replies go in batches. A summary's pieces are not on record, so they could not outlast a rest."""

    def __init__(
        self, execution: Execution, choices: Sequence[Choice], max_attempts: int, files: FileLoader
    ) -> None:
        own, *fallbacks = choices
        usable = [own, *(choice for choice in fallbacks if choice.facts.has_batch_api)]
        super().__init__(execution, usable, max_attempts, files)
        self.facts = _at_batch_price(self.facts)

    async def reply(self, request: Request, turn: int, max_tokens: float = math.inf) -> None:
        await super().reply(replace(request, in_batch=True), turn, max_tokens)

    def _in_turn(self, waits: dict[Choice, float]) -> list[Choice]:
        """A round goes on from the model that has the open call."""
        call, due = batched.of(self._execution.run), super()._in_turn(waits)
        return (call and due[call.batch.model_index :]) or due

    def _account(self, request: Request, choice: Choice, cap: float) -> AgentAccount:
        plain = super()._account(request, choice, cap)
        if not request.in_batch:
            return plain
        place = BatchRequest(model_index=self._choices.index(choice))
        call = plain.call._replace(facts=_at_batch_price(plain.call.facts), batch=place)
        account = BatchAccount(self._execution, choice.provider, call, self._counts, plain.load)
        account.run_id = ""  # A batch runs in any order, so no call can warm a cache for the others.
        return account

    async def _send(
        self, request: Request, choice: Choice, account: AgentAccount, write: Write, key: str
    ) -> ModelResponse | None:
        if not isinstance(account, BatchAccount):
            return await super()._send(request, choice, account, write, key)
        earlier = self._execution.run[Calls].unsettled.get(MODEL_CALL, 0) - bool(account.result)
        if earlier >= self._max_attempts * len(self._choices) + SPARE_ATTEMPTS and not account.result:
            raise RuntreeError("MODEL_ERROR", f"{earlier} attempts in batches have failed")
        if earlier:  # The schema may be what was refused.
            request = replace(request, wanted=None)
        try:
            with account.in_place_of_provider():
                send = self._read if account.result else super()._send
                return await send(request, choice, account, write, key)
        except Queued:
            return None

    async def _read(
        self, request: Request, choice: Choice, account: AgentAccount, write: Write, key: str
    ) -> ModelResponse:
        """This request goes nowhere, so it does without its files' contents."""
        provider, cap = choice.provider, account.call.facts.max_output_tokens
        with charging(account), discretion.masking(write) as write:
            response = await provider.stream(request, defaultdict(str), choice.tuning, cap, write, key)
        if isinstance(account, BatchAccount) and not account.is_as_sent and response.metadata:
            response.metadata[thoughts.STAMP] = [provider.id, ""]  # Its thinking is bound to what was sent.
        return response


def _at_batch_price(facts: ModelFacts) -> ModelFacts:
    plain = facts.cost
    return replace(facts, cost=lambda read, written: plain(read, written) * batched.PRICE) if plain else facts
