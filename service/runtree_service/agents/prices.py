"""What a model call cost, and the most that one can cost. Dollars per million tokens are micros per token."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from typing import Any, Self

from runtree.v1.run_pb2 import Usage
from runtree_service.settings.tables import ModelTable

# What Anthropic and OpenAI charge for a write to their default cache, as a multiple of plain input.
CACHE_WRITE = Fraction(5, 4)
# What genai-prices calls a tier, by provider.
TIER_KEYS = ("service_tier", "speed", "processing")


@dataclass(frozen=True)
class OwnPrices:
    """From a model's table."""

    plain: Fraction
    cached: Fraction
    written: Fraction
    output: Fraction

    @classmethod
    def of(cls, table: ModelTable, writes_cost_more: bool) -> Self:
        def exact(price: float | None, default: Fraction = Fraction()) -> Fraction:
            return default if price is None else Fraction(str(price))  # Through str(), 0.1 is a tenth.

        plain = exact(table.input_price)
        written = exact(table.cache_write_price, plain * CACHE_WRITE if writes_cost_more else plain)
        return cls(plain, exact(table.cached_input_price, plain), written, exact(table.output_price))

    @property
    def reads_cost_less(self) -> bool:
        return self.cached < self.plain

    def cost(self, usage: Usage, tier: str) -> int:
        cached, written = _cached_and_written(usage)
        reading = (usage.input_tokens - cached - written) * self.plain + cached * self.cached
        return math.ceil(reading + written * self.written + usage.output_tokens * self.output)

    def listed(self, input_tokens: int) -> tuple[Fraction, Fraction]:
        return self.plain, self.output

    def most(self, input_tokens: int, output_tokens: int) -> Fraction:
        return input_tokens * max(self.plain, self.cached, self.written) + output_tokens * self.output


@dataclass(frozen=True)
class PublishedPrices:
    """From genai-prices, which is slow to import, so that waits until a price is wanted."""

    provider: Any
    model: Any

    @classmethod
    def find(cls, seller: str, name: str) -> Self | None:
        import genai_prices

        try:
            found = genai_prices.calc_price(genai_prices.Usage(), name, provider_id=seller)
        except LookupError:
            return None
        return cls(found.provider, found.model)

    @property
    def writes_cost_more(self) -> bool:
        return self.model.get_prices(datetime.now(UTC)).cache_write_mtok is not None

    @property
    def reads_cost_less(self) -> bool:
        return self.model.get_prices(datetime.now(UTC)).cache_read_mtok is not None

    def cost(self, usage: Usage, tier: str) -> int:
        import genai_prices

        cached, written = _cached_and_written(usage)
        counted = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            cache_read_tokens=cached,
            cache_write_tokens=written,
            output_tokens=usage.output_tokens,
            output_reasoning_tokens=min(usage.reasoning_tokens, usage.output_tokens),
        )
        context = dict.fromkeys(TIER_KEYS, tier) if tier else None
        price = self.model.calc_price(counted, self.provider, price_context=context)
        return math.ceil(Fraction(price.total_price) * 1_000_000)

    def listed(self, input_tokens: int) -> tuple[Fraction, Fraction]:
        prices = self.model.get_prices(datetime.now(UTC))
        return _rate(prices.input_mtok, input_tokens), _rate(prices.output_mtok, input_tokens)

    def most(self, input_tokens: int, output_tokens: int) -> Fraction:
        """Prices change with the date and the hour, perhaps during the call, so the coming day's count."""
        now = datetime.now(UTC)
        coming = (self.model.get_prices(now + timedelta(hours=hours)) for hours in range(25))
        lists = {id(prices): prices for prices in coming}.values()

        def dearest(*keys: str) -> Fraction:
            return max(_rate(getattr(prices, key), input_tokens) for prices in lists for key in keys)

        return (
            input_tokens * dearest("input_mtok", "cache_read_mtok", "cache_write_mtok")
            + output_tokens * dearest("output_mtok", "output_reasoning_mtok")
            + 1000 * dearest("requests_kcount")
        )


def seller_at(url: str) -> str:
    """The provider with published prices that has this address, or ""."""
    from genai_prices.data import providers

    return next((provider.id for provider in providers if re.match(provider.api_pattern, url)), "")


def is_seller(name: str) -> bool:
    from genai_prices.data import providers

    return any(provider.id == name for provider in providers)


def _rate(price: Any, input_tokens: int) -> Fraction:
    """A long request pays a higher tier's price for all of its tokens."""
    if not hasattr(price, "tiers"):
        return Fraction(price or 0)
    return Fraction(max([price.base, *(tier.price for tier in price.tiers if input_tokens > tier.start)]))


def _cached_and_written(usage: Usage) -> tuple[int, int]:
    """Parts of the input, even if a provider's figures do not add up."""
    written = min(usage.cache_write_tokens, usage.input_tokens)
    return min(usage.cached_tokens, usage.input_tokens - written), written
