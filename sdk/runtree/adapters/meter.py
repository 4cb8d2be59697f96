"""Holds a framework's request to the budgets: on the wire if it can be seen there, and else by its word."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2

from runtree.adapters.calls import Unfinished
from runtree.agents.policies import backoff
from runtree.metered import bounds, records, transport
from runtree.metered.accounts import StepAccount, charging
from runtree.metered.rules import RULES, Json, is_worth_retrying
from runtree.metered.stand_ins import stand_in
from runtree.v1.action_pb2 import Doubt as Doubt
from runtree.v1.action_pb2 import Grant, Reserve, Settle
from runtree.v1.run_pb2 import Usage as Usage

WIRE_SDKS = ("openai", "anthropic")
LONGEST_RETRY_AFTER = 120
# A shorter one is a placeholder, and would match ordinary words.
MIN_KEY_CHARS = 8


@dataclass(frozen=True)
class Unseen:
    """What an adapter knows of a request that does not pass the meter. Both are Chat Completions bodies."""

    measured: Json  # It has to be at least as large as all that the provider is sent.
    shown: Json  # For the transcript.
    max_tokens: int = 0
    doubts: Sequence[Doubt] = ()
    url: str | None = None  # None for a model that is no service, as in a test.


class Meter:
    """For one try at a request, inside a step. `client` is the provider's SDK client, if there is one.

    `cap_is_made_up` says that the framework, and not the user, chose Claude's `max_tokens`.
    `vouched` names the doubts that the framework rules out.
    """

    def __init__(
        self,
        client: object,
        model: str,
        *,
        provider: str = "",
        cap_is_made_up: bool = False,
        doubts: Sequence[Doubt] = (),
        vouched: Sequence[str] = (),
    ) -> None:
        self._client, self._model = client, model
        self._account = _Account(provider, cap_is_made_up, doubts, vouched)
        self._prompt: bounds.Prompt | None = None
        self._sending = ExitStack()
        self.sees = _install(client, provider)

    async def __aenter__(self) -> Self:
        if not (self.sees or self._account.has_reserved):
            await self.refuse_under_budget(f"Runtree cannot see the requests of {self._model}")
        self._sending.enter_context(self.sending())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._sending.close()
        self.settle(None if error or self._prompt else Usage(cost_incomplete=True))
        if isinstance(error, Exception):
            self.failed(error)
        elif error:
            return
        await self.require_whole()
        if self._account.is_broken:
            raise Unfinished(f"the reply of {self._model} broke off") from error

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Around the SDK's call. A stream may be read afterwards."""
        with charging(self._account):
            yield

    async def reserve(self, request: Unseen) -> int:
        """For one that the meter cannot see. Gives the cap that it must have, or 0 to leave it as it is."""
        url = urlsplit(request.url or "")
        if (answer := stand_in.get()) and request.url is not None:
            await answer(url.hostname or self._model, None)
        address = url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()
        prompt = self._prompt = bounds.Prompt(
            f"{address} {self._model}", self._model, request.measured, self._account.counts
        )
        reserve = Reserve(url=address, input_tokens=prompt.bound, has_documents=prompt.has_documents)
        reserve.max_output_tokens = request.max_tokens
        reserve.doubts.extend([*prompt.doubts.values(), *request.doubts])
        for text in records.parts_of(request.shown):
            reserve.parts.add(json=text)
        await self._reserve(reserve)
        return self._account.grant.max_output_tokens

    async def refuse_under_budget(self, why: str) -> None:
        """For a request that has no bound. Where no budget applies, it goes ahead, and is to be settled."""
        await self._reserve(Reserve(max_output_tokens=1, unbounded=why))

    def settle(
        self, usage: Usage | None, model: str = "", reply: Json | None = None, is_cut: bool = False
    ) -> None:
        """Ends a request that the meter did not see. With no usage, it costs all that it has reserved."""
        account = self._account
        if not account.has_reserved:
            return
        settle = Settle(id=account.grant.id, usage=usage, model=model)
        if reply:
            settle.reply = f"[{next(records.parts_of({'messages': [reply]}))}]"
        if settle.usage.input_tokens and self._prompt:
            self._prompt.counted(settle.usage)
        account.has_reserved = False
        account.is_cut = is_cut or 0 < account.grant.max_output_tokens == settle.usage.output_tokens
        account.settle(settle)

    def failed(self, error: Exception, headers: Mapping[str, Any] | None = None) -> None:
        """Raises Runtree's own refusal, if that was the cause. Else it takes the client's keys out."""
        if self._account.refusal:
            raise self._account.refusal from None
        client = self._client
        sent = {**getattr(client, "_custom_headers", {}), **(headers or {})}
        found = [getattr(client, "api_key", None), getattr(client, "auth_token", None), *sent.values()]
        keys = [key.split()[-1] for key in found if isinstance(key, str) and key.strip()]
        keys = [key for key in keys if len(key) >= MIN_KEY_CHARS]
        if any(key in "".join(traceback.format_exception(error)) for key in keys):
            error.__cause__ = error.__context__ = None
        error.args = _without(keys, error.args)
        vars(error).update(_without(keys, vars(error)))

    async def require_whole(self) -> None:
        """A reply that a budget has cut ends the run, unless a person raises it. Then it is `Unfinished`."""
        account, cap = self._account, self._account.grant.max_output_tokens
        if account.is_cut and cap not in (0, account.request.max_output_tokens):
            await account.make_room(account.request, account.grant)
            raise Unfinished(f"the reply of {self._model} was cut at {cap} tokens")

    async def _reserve(self, request: Reserve) -> None:
        request.model = self._model
        await self._account.reserve(request)
        self._account.has_reserved = True


def was_free(status: int) -> bool:
    """Whether a request that the provider answered with this error cannot have been billed."""
    return status not in RULES["perhaps_billed"]


def pause_before_retry(
    failures: int, status: int = 0, headers: Mapping[str, str] | None = None, retry_after: float | None = None
) -> float | None:
    """In seconds, for an adapter that retries in its SDK's place. None if another try would be of no use."""
    seconds = retry_after or backoff(failures)
    is_useful = (not status or is_worth_retrying(status, headers)) and seconds <= LONGEST_RETRY_AFTER
    return seconds if is_useful else None


class _Account(StepAccount):
    def __init__(self, provider: str, cap_is_made_up: bool, doubts: Sequence[Doubt], vouched: Sequence[str]):
        super().__init__()
        self.request, self.grant = Reserve(), Grant()
        self._provider, self._cap_is_made_up = provider, cap_is_made_up
        self._doubts, self._vouched = doubts, vouched

    async def reserve(self, request: Reserve) -> Grant:
        if request.whole:
            return await super().reserve(request)
        # Claude needs a cap, so frameworks make one up: a high one, which would hold most of a budget.
        if self._cap_is_made_up and request.api == "anthropic" and request.min_output_tokens == 1:
            request.max_output_tokens = 0
        self.request = own = Reserve()
        own.CopyFrom(request)
        own.api = self._provider or request.api or "unknown"
        own.ClearField("doubts")
        own.doubts.extend(
            [*(each for each in request.doubts if each.name not in self._vouched), *self._doubts]
        )
        self.grant = await super().reserve(own)
        return self.grant


def _install(client: object, provider: str) -> bool:
    """Bedrock's requests are signed, so their cap has to be set before they reach the wire."""
    sdks = {kind.__module__.partition(".")[0] for kind in type(client).__mro__}
    http = getattr(client, "_client", None)  # The SDKs have no public name for it.
    is_signed = "bedrock" in f"{provider} {type(client).__name__}".lower()
    if is_signed or not (isinstance(http, httpx2.AsyncClient) and sdks.intersection(WIRE_SDKS)):
        return False
    transport.install(http)
    return True


def _without(keys: list[str], value: Any) -> Any:
    if type(value) is dict:
        return {name: _without(keys, each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without(keys, each) for each in value)
    for key in keys if isinstance(value, str) else ():
        value = value.replace(key, "[key]")
    return value
