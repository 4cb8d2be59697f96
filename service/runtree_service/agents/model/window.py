"""How much a model takes in one request. A refusal can show that this is less than the settings say."""

import math
from collections.abc import Callable, Sequence

from pydantic_ai.messages import ModelMessage, ModelResponse

from runtree_service.agents.model import attachments, history
from runtree_service.agents.model.refusals import WindowFull
from runtree_service.domain.rules.rules import ModelFacts

MIN_TOKENS, MIN_CAP = 512, 256
# Then a window is found out again, since its server may have been restarted with a larger one.
KNOWN_FOR_MICROS = 600 * 10**6
LLAMA_CPP_STEP = 256  # Its windows are multiples of this.

# By model: the window that its provider has stated, and when.
Stated = dict[str, tuple[int, int]]


class Window:
    """One run's. What a provider states, later runs know too. A guess holds only for this run."""

    def __init__(self, model: str, facts: ModelFacts, stated: Stated, now: Callable[[], int]) -> None:
        self.tokens = facts.context_window
        self.cap = math.inf  # For a reply, beside each model's own.
        self._own_cap = facts.max_output_tokens
        self._model = model
        self._stated = stated
        self._now = now
        if model in stated and now() < stated[model][1] + KNOWN_FOR_MICROS:
            self._take(stated[model][0])

    def learn(self, refusal: WindowFull) -> bool:
        """True if the refusal states a smaller window than was known."""
        return self._learn(refusal.model, refusal.stated_window or self.tokens)

    def guess(self, refused: Sequence[ModelMessage], share: float = 1) -> bool:
        """The window is below the size of a refused request. False means that this is no news."""
        if any(map(attachments.is_opaque, attachments.of(refused))):  # Then its size is not known.
            return False
        before = self.tokens
        size = int(share * history.size(refused) / history.BYTES_PER_TOKEN)
        self.tokens = min(before, max(size, MIN_TOKENS))
        return self.tokens < before

    def lower_cap(self, refusal: WindowFull) -> bool:
        """For a request that cannot be shortened. False means that this would not help."""
        lower = min(self.cap, self._own_cap) // 2
        if helps := refusal.counts_the_cap and lower >= MIN_CAP:
            self.cap = lower
        return helps

    def was_filled_by(self, cut: ModelResponse) -> bool:
        """llama.cpp ends a reply that reaches the end of the window just as one that reaches its cap."""
        used, cap = cut.usage, min(self.cap, self._own_cap)
        window = round(used.total_tokens / LLAMA_CPP_STEP) * LLAMA_CPP_STEP
        is_early = used.output_tokens < min(cap - 2, used.input_tokens)
        is_round = (
            used.output_tokens > 0 and used.output_tokens % LLAMA_CPP_STEP == 0
        )  # A provider's own cap.
        if is_filled := is_early and not is_round and abs(used.total_tokens - window) <= 2:
            self._learn(self._model, window)
        return is_filled

    def _learn(self, model: str, tokens: int) -> bool:
        if is_news := MIN_TOKENS <= tokens < self.tokens:
            self._stated[model] = tokens, self._now()
            self._take(tokens)
        return is_news

    def _take(self, tokens: int) -> None:
        if tokens < self.tokens:
            self.tokens, self.cap = tokens, min(self.cap, tokens // 2)  # vLLM counts the cap as taken.
