"""The models that a run may ask: its own, and then its fallbacks."""

import asyncio
from dataclasses import dataclass

from runtree_service.agents import tuning
from runtree_service.agents.model.pacing import Pace
from runtree_service.agents.model.provider import Provider
from runtree_service.agents.model_book import ModelBook
from runtree_service.domain.rules.rules import ModelFacts
from runtree_service.settings.tables import Tuning


@dataclass(frozen=True, eq=False)
class Choice:
    """A model, as one agent asks it."""

    provider: Provider
    tuning: Tuning
    facts: ModelFacts


class Choices:
    """Keeps one provider for each model."""

    def __init__(self, book: ModelBook) -> None:
        self._book = book
        self._providers: dict[str, Provider] = {}
        self._pace = Pace()
        self._connecting = asyncio.Lock()

    async def of(self, model: str, agent: Tuning) -> list[Choice]:
        book, choices = self._book, []
        own = book.table(model)
        fallbacks = (agent if "fallback_models" in agent.model_fields_set else own).fallback_models
        for name in dict.fromkeys([model, *map(book.resolve, fallbacks)]):
            table = book.table(name)
            is_same_provider = table.id.partition(":")[0] == own.id.partition(":")[0]
            tuned = tuning.combine(table, agent, with_fields=is_same_provider)
            facts = book.facts(name, tuning.asks_for_thought(tuned))
            choices.append(Choice(await self._provider(table.id), tuned, facts))
        return choices

    async def _provider(self, model_id: str) -> Provider:
        if model_id not in self._providers:
            async with self._connecting:
                if model_id not in self._providers:
                    self._providers[model_id] = await asyncio.to_thread(
                        Provider, model_id, self._book, self._pace
                    )
        return self._providers[model_id]
