"""A decision's model: one short request, through the clients that model agents use."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_ai import messages as m

import runtree.adapters as adapters
from runtree.agents.decisions import BRIEF_TOKENS
from runtree.errors import RuntreeError
from runtree.v1.event_pb2 import ModelInput
from runtree_service.agents import families, tuning
from runtree_service.agents.code import run_code
from runtree_service.agents.decisions.agent import Passing, Reply, decider
from runtree_service.agents.model.choices import Choice, Choices
from runtree_service.agents.model.failures import AttemptFailed
from runtree_service.agents.model.provider import Request
from runtree_service.agents.model_book import ModelBook
from runtree_service.engine.running.execution import Execution
from runtree_service.settings.tables import Tuning

TOP = 20  # The most alternatives that OpenAI gives for a token.
LOGPROBS: dict[str, dict[str, Any]] = {
    "openai-chat": {"logprobs": True, "top_logprobs": TOP},
    "openai": {"include": ["message.output_text.logprobs"], "top_logprobs": TOP},
}
# With these, samples would not show how sure the model is.
NARROWING = ("seed", "random_seed", "top_p", "top_k", "min_p", "top_a", "typical_p", "logit_bias")


async def run(choices: Choices, book: ModelBook, attempts: int, execution: Execution) -> None:
    [choice] = await choices.of(execution.run.terms.spec.model, Tuning(fallback_models=()))
    api = book.providers[choice.provider.id.partition(":")[0]].api
    model = Model(choice, api, attempts)
    await run_code(replace(decider, deps=model), execution, choice.provider.permits)


class Model:
    """It is asked at a temperature of 1 and, if it can be, not to reason."""

    def __init__(self, choice: Choice, api: str, attempts: int) -> None:
        self.id, self.limit, self.attempts = choice.provider.id, choice.provider.limit, attempts
        self._provider, self._cap = choice.provider, choice.facts.max_output_tokens
        self.secret = choice.provider.secret
        self._logprobs = LOGPROBS.get(api)
        name, given = choice.provider.id.partition(":")[2], choice.tuning
        reasons = families.thinks_unasked(name) or tuning.asks_for_thought(given)
        takes_none = api == "anthropic" or families.profile_of(name).get("thinking_always_enabled")
        left_out = (*NARROWING, *tuning.EFFORTS * reasons)
        self._tuning = Tuning(
            effort="none" if reasons else given.effort,
            temperature=None if takes_none else 1,
            request_fields={key: value for key, value in given.request_fields.items() if key not in left_out},
        )

    async def reply(self, instructions: str, prompt: str, logprobs: bool, brief: bool) -> Reply:
        asked = m.ModelRequest([m.SystemPromptPart(instructions), m.UserPromptPart(prompt)])
        request = Request([asked], [], False, ModelInput())
        cap = BRIEF_TOKENS if brief else self._cap
        response = None
        try:
            if logprobs and self._logprobs:
                with suppress(_Refused):  # If that was for another cause, the next request meets it too.
                    response = await self._send(request, cap, self._logprobs)
            response = response or await self._send(request, cap, {})
        except _Refused as refused:
            raise RuntreeError("MODEL_ERROR", f"{self._provider.id}: {refused}") from None
        text = response.text or ""
        details = (each.provider_details or {} for each in (response, *response.parts))
        tokens: list[Any] = next((each["logprobs"] for each in details if each.get("logprobs")), [])
        has_thoughts = any(
            isinstance(part, m.ThinkingPart) and part.content.strip() for part in response.parts
        )
        is_cut_early = response.finish_reason == "length" and not text.strip()
        return Reply(
            text=text[:1000],
            tokens=tokens[:4],
            has_reasoned=bool(has_thoughts or response.usage.output_reasoning_tokens or is_cut_early),
            setup=json.dumps([self._provider.id, response.model_name, dict(self._tuning)], sort_keys=True),
        )

    async def _send(self, request: Request, cap: int, fields: dict[str, Any]) -> m.ModelResponse:
        provider, ctx = self._provider, adapters.current()
        assert ctx
        key = (await ctx.secret(provider.secret)).get_secret_value() if provider.secret else ""
        tuned = self._tuning.model_copy(update={"request_fields": self._tuning.request_fields | fields})
        while True:
            meter = adapters.Meter(None, provider.id)  # The provider's client has the meter already.
            try:
                with meter.sending():
                    response = await provider.stream(request, {}, tuned, cap, lambda text: None, key)
            except AttemptFailed as failure:
                meter.failed(failure)
                if not failure.retry:
                    raise _Refused(failure.message) from None
                if adapters.pause_before_retry(1, retry_after=failure.retry_after) is None:
                    raise RuntreeError("MODEL_ERROR", f"{provider.id}: {failure.message}") from None
                await asyncio.sleep(failure.retry_after)
                raise Passing("MODEL_ERROR", f"{provider.id}: {failure.message}") from None
            with suppress(adapters.Unfinished):  # A budget cut it, and a person has raised that.
                await meter.require_whole()
                return response


class _Refused(Exception):
    """The provider will not take the request as it is."""
