"""Which models there are: aliases, prices and context windows."""

import asyncio
import functools
import math
import os
import re
from collections import deque

from runtree.errors import SetupError, refusal
from runtree.metered.rules import RULES
from runtree.v1.action_pb2 import Reserve, Settle
from runtree_service.agents import families, prices, tuning
from runtree_service.agents.prices import OwnPrices, PublishedPrices
from runtree_service.domain.calls import batched
from runtree_service.domain.rules.rules import ModelFacts
from runtree_service.settings import Settings
from runtree_service.settings.tables import ModelTable, ProviderTable, Tuning
from runtree_service.spelling import meant

BUILT_IN = {api: ProviderTable(api=api) for api in ("openai", "openai-chat", "anthropic")}
UNKNOWN_WINDOW = 32_768
# Reasoning counts against the cap, and OpenAI advises room for 25,000 tokens of it.
DEFAULT_CAP, REASONING_CAP = 4096, 32_000
# It sends each request to one of several hosts, which have prices of their own.
ROUTER = "openrouter"
# Only these are trusted to count. A gateway may answer with a guess, such as one image's tokens for a PDF.
MAKERS = ("https://api.openai.com", "https://api.anthropic.com")
TUNING = set(Tuning.model_fields)


class ModelBook:
    """Takes a model as `resolve` gives it."""

    def __init__(self, settings: Settings) -> None:
        self.providers: dict[str, ProviderTable] = {**BUILT_IN}
        for name, provider in settings.providers.items():
            named_api = {"api": name} if name in BUILT_IN and "api" not in provider.model_fields_set else {}
            self.providers[name] = provider.model_copy(update=named_api)
            if name not in BUILT_IN and not provider.base_url:
                raise SetupError(f"providers.{name}: base_url is required")
        self.default = settings.model
        self.permits = settings.permits
        self._aliases = {alias: table.id for alias, table in settings.models.items()}
        self._tables = _tables(settings.models)
        for alias, table in settings.models.items():
            self.check(table, f"models.{alias}", self._tables[table.id].input_price is not None)
        self._prepared: deque[tuple[str, str, str]] = deque(maxlen=256)
        self._preparing = asyncio.Lock()
        self._vouched = frozenset(settings.vouch_for)
        self._paced = {name for name, limit in settings.limits.items() if limit.per_second}
        self._caches = functools.lru_cache(maxsize=256)(self._is_known_to_cache)
        self._answered_by = functools.lru_cache(maxsize=256)(self._find_answerer)
        self.facts = functools.lru_cache(maxsize=256)(self._facts)
        self._prices = functools.lru_cache(maxsize=256)(self._find_prices)

    def check(self, given: Tuning, source: str, has_own_prices: bool = False) -> None:
        try:
            tuning.check(given, has_own_prices)
        except ValueError as error:
            raise SetupError(f"{source}: {error}") from None
        if unknown := [name for name in given.fallback_models if not self.knows(name)]:
            raise SetupError(f"{source}: fallback_models: there is no model {unknown[0]!r}")

    def refuse_slip(self, name: str, source: str) -> None:
        """For an unknown name. The default must not get prompts that were meant for another provider."""
        if alias := meant(name, [*self._aliases, "inherit"]):
            raise SetupError(f"{source}: there is no model {name!r}: did you mean `{alias}`?")
        if provider := re.match(r"([\w-]+):", name):
            known = meant(provider[1], self.providers)
            fix = (
                f"did you mean `{known}:MODEL`?"
                if known
                else f"add [providers.{provider[1]}] to the settings"
            )
            raise SetupError(f"{source}: there is no model {name!r}: {fix}")

    def knows(self, name: str) -> bool:
        provider, _, model = self._aliases.get(name, name).partition(":")
        return provider in self.providers and bool(model)

    def resolve(self, name: str) -> str:
        name = name or self.default
        if not name:
            raise refusal(
                "NO_MODEL",
                "the agent has no model: start the server with --model, or give the setting `model`",
                "spec.model",
            )
        if not self.knows(name):
            options = ", ".join([*self._aliases, *(f"{provider}:MODEL" for provider in self.providers)])
            raise refusal("UNKNOWN_MODEL", f"there is no model {name!r}: use {options}", "spec.model")
        return name if name in self._tables else self._aliases.get(name, name)

    def identify(self, api: str, name: str, url: str) -> str:
        """Azure serves the deployment in the address, whatever the body names. So the dearer counts."""
        in_path = re.search(RULES["model_in_path"], url)
        names = dict.fromkeys([name, in_path[1] if in_path else name])
        return max((self._identify(api, each, url) for each in names), key=self._dearness)

    def counts_documents(self, url: str) -> bool:
        tables = [table for table in self.providers.values() if table.counts_documents and table.base_url]
        return any(_is_at(url, base_url) for base_url in (*MAKERS, *(str(t.base_url) for t in tables)))

    def caches(self, model: str, url: str, limit: str) -> bool:
        """Calls that have waited start together, which a limit with a pace is there to prevent."""
        return limit not in self._paced and self._caches(model, url)

    async def prepare(self, request: Reserve) -> None:
        """A model's first look-up can import for seconds, and on the event loop that would end leases."""
        if (key := (request.api, request.model, request.url)) not in self._prepared:
            async with self._preparing:
                if key not in self._prepared:
                    await asyncio.to_thread(lambda: self.facts(self.identify(*key)))
                    self._prepared.append(key)

    def bill(self, model: str, settle: Settle) -> tuple[str, int | None]:
        model = self._answered_by(model, settle.model) if settle.model else model
        known = self._prices(model)
        cost = known.cost(settle.usage, settle.tier) if known else None
        if known and cost and settle.tier == batched.TIER and cost == known.cost(settle.usage, ""):
            cost = math.ceil(cost * batched.PRICE)  # It has no price of its own for a batch.
        return model, settle.usage.cost_micros or cost

    def table(self, model: str) -> ModelTable:
        return self._tables.get(model) or ModelTable.model_construct(id=model)

    def seller(self, model: str) -> str:
        """Who serves it, by the name that genai-prices has for them, or ""."""
        provider = self.table(model).id.partition(":")[0]
        if provider in BUILT_IN or provider not in self.providers:
            return provider.removesuffix("-chat")
        by_address = prices.seller_at(self.providers[provider].base_url or "")
        return by_address or (provider if prices.is_seller(provider) else "")

    def _identify(self, api: str, name: str, url: str) -> str:
        """The address says whose price holds. Where it leaves a doubt, the dearest does."""
        listed = [model for model in self._aliases.values() if model.partition(":")[2] == name]
        there = [p for p, table in self.providers.items() if table.base_url and _is_at(url, table.base_url)]
        found = [model for model in listed if model.partition(":")[0] in there]
        found = found or [f"{p}:{name}" for p in there if p not in BUILT_IN and self._prices(f"{p}:{name}")]
        if not found:
            seller, maker = prices.seller_at(url), api.removesuffix("-chat")
            own = f"{api if seller in ('', maker) else seller}:{name}"
            found = [model for model in listed if self.seller(model) == (seller or maker)]
            found = found or ([own] if seller else [own, *listed])
        return max(found, key=lambda model: (self._dearness(model), model == f"{api}:{name}"))

    def _is_known_to_cache(self, model: str, url: str) -> bool:
        """By the settings' word, or else by a lower price for cached input at an address that is known."""
        tables = [
            table for table in self.providers.values() if table.base_url and _is_at(url, table.base_url)
        ]
        if not tables and (not url or prices.seller_at(url)):
            tables = [self.providers.get(self.table(model).id.partition(":")[0], ProviderTable())]
        if told := [table.prompt_caching for table in tables if table.prompt_caching is not None]:
            return all(told)
        known = (self._prices(model), self._published(model))
        return bool(tables) and any(each and each.reads_cost_less for each in known)

    def _find_answerer(self, model: str, name: str) -> str:
        """The model that a reply names, if that is another with a price of its own. A dated name is not."""
        named = f"{self.table(model).id.partition(':')[0]}:{name}"
        if self.table(named).input_price is not None:
            return named
        asked, told = self._published(model), self._published(named)
        if told is None or (asked is None and self._prices(model)):  # The operator has priced a deployment.
            return model
        return model if asked and asked.model.id == told.model.id else named

    def _facts(self, model: str, asks_for_thought: bool = False) -> ModelFacts:
        table, known = self.table(model), self._prices(model)
        listed = self._published(model)
        published = (listed and listed.model.context_window) or 0
        window = table.context_window or published or UNKNOWN_WINDOW
        cap, name = table.max_output_tokens, table.id.partition(":")[2]
        if cap is None:
            asked = asks_for_thought or tuning.asks_for_thought(table)
            thinks = families.can_think(name) if asked else families.thinks_unasked(name)
            cap = REASONING_CAP if thinks else DEFAULT_CAP
        # A table's own prices are for requests with its fields, such as a dearer tier.
        priced = {*tuning.paths(table.request_fields)} & RULES["standard_prices"].keys()
        return ModelFacts(
            window,
            min(cap, window // 2),
            known.most if known else None,
            known.listed if known and self.seller(model) == ROUTER else None,
            self._vouched | (priced if table.input_price is not None else set()),
            max_input_tokens=max(table.context_window or 0, published),
            has_batch_api=self._has_batch_api(table.id.partition(":")[0]),
        )

    def _has_batch_api(self, provider: str) -> bool:
        table = self.providers.get(provider, ProviderTable(batch_api=False))
        url = table.base_url or os.environ.get(f"{table.api.removesuffix('-chat').upper()}_BASE_URL")
        is_maker = not url or any(_is_at(url, maker) for maker in MAKERS)
        return is_maker if table.batch_api is None else table.batch_api

    def _find_prices(self, model: str) -> OwnPrices | PublishedPrices | None:
        table = self.table(model)
        if table.input_price is None:
            return self._published(model)
        provider, _, name = table.id.partition(":")
        family = families.family_of(name)
        makers = PublishedPrices.find(family, name.rpartition("/")[2]) if family == "openai" else None
        is_anthropic = "anthropic" in (family, self.providers.get(provider, ProviderTable()).api)
        return OwnPrices.of(table, is_anthropic or bool(makers and makers.writes_cost_more))

    def _published(self, model: str) -> PublishedPrices | None:
        seller = self.seller(model)
        return PublishedPrices.find(seller, self.table(model).id.partition(":")[2]) if seller else None

    def _dearness(self, model: str) -> float:
        known = self._prices(model)
        return float(known.most(1000, 1000)) if known else -1


def _tables(by_alias: dict[str, ModelTable]) -> dict[str, ModelTable]:
    """By model. Its aliases share its figures, but one that tunes it in a way of its own keeps its name."""
    tables: dict[str, ModelTable] = {}
    for alias, table in by_alias.items():
        known = tables.get(table.id, table).model_dump(exclude_unset=True, exclude=TUNING)
        given = table.model_dump(exclude_unset=True, exclude=TUNING)
        if known | given != given | known:
            raise SetupError(f"models.{alias}: another alias gives {table.id} different figures")
        tables[table.id] = ModelTable(**known | given)
    for alias, table in by_alias.items():
        own = table.model_dump(include=TUNING)
        agree = all(own == t.model_dump(include=TUNING) for t in by_alias.values() if t.id == table.id)
        if agree or table.model_fields_set & TUNING:
            tables[table.id if agree else alias] = tables[table.id].model_copy(update=own)
    return tables


def _is_at(url: str, base_url: str) -> bool:
    """Not by prefix alone, which would take port 8000 for port 80."""
    return f"{url}/".startswith(f"{base_url.rstrip('/')}/")
