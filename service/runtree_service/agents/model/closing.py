"""A budget ends with an answer: an agent that delegates keeps a part back, and spends it on a last turn."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from pydantic_ai.messages import ModelMessage

from runtree.v1.event_pb2 import Prompted
from runtree.v1.kept_pb2 import Excerpts, KeptBack
from runtree.v1.run_pb2 import Budget
from runtree_service.agents.model import excerpts
from runtree_service.agents.model.delegation import Delegation
from runtree_service.agents.model.replies import ReplyLimits
from runtree_service.domain.budgets import caps, kept
from runtree_service.domain.calls import batched
from runtree_service.domain.commands import keeping
from runtree_service.domain.rules.rules import ModelFacts
from runtree_service.domain.talk import transcript
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.engine.running.execution import Execution

SHARE = 0.25
WINDOW_BYTES_PER_TOKEN = 4  # The meter bounds a request by its bytes.
# Children that call models soon run out too, but others may wait for anything.
CHILDREN_SECONDS = 120
BATCH_SECONDS = 86_400  # For children whose replies are paid for, but still in a provider's batch.
SHORTER_BY = 0.7
ANSWER_PARTS = 3  # The transcript is cut until one such part of what is left can go to the answer.
# It has to fit the end of the shortest excerpt.
RUN_OUT = "This task's budget has run out. Answer now, with no tools, and say what is unfinished."


class Closing:
    """For one run."""

    def __init__(self, execution: Execution, delegation: Delegation, facts: ModelFacts) -> None:
        self.excerpts: Excerpts | None = None
        self._execution = execution
        self._delegation = delegation
        self._facts = facts
        self._takes_any_room = False
        self._smaller: Iterator[tuple[Excerpts, bool]] | None = None

    @property
    def stop_reason(self) -> str:
        """Empty until the closing turn has begun."""
        return kept.of(self._execution.run).closing_for

    def keep_back(self) -> None:
        facts = self._facts
        read, written = facts.context_window * WINDOW_BYTES_PER_TOKEN, facts.max_output_tokens
        cost = max(math.ceil(facts.cost(read, written)), 1) if facts.cost else 0
        asked = KeptBack(share=SHARE, most=Budget(max_tokens=read + written, max_cost_micros=cost))
        self._execution.decide(keeping.keep_back, asked, self._execution.rules)

    async def begin(self, stop_reason: str, room: Callable[[], ReplyLimits]) -> None:
        prompt = Prompted(text=RUN_OUT, closing=True, stop_reason=stop_reason)
        prompt.budget_run_id = kept.whose_ran_out(self._execution.run, stop_reason)
        if unseen := self._delegation.unseen(only_owed=True):
            label = f"closing after {len(self._execution.run[Transcript].events)}"
            is_batched = any(batched.of(each) for child in unseen for each in child.subtree())
            seconds = CHILDREN_SECONDS + BATCH_SECONDS * is_batched
            result = await self._delegation.collect(label, unseen, room(), seconds)
            prompt.text = f"What your children have:\n\n{result.content}\n\n{RUN_OUT}"
            prompt.shown_run_ids.extend(result.shown)
        self._execution.decide(transcript.add, prompted=prompt)

    def least_output(self) -> int:
        """The cap below which the closing turn should rather read less."""
        if self._takes_any_room or not self.stop_reason:
            return 0
        execution, most = self._execution, ANSWER_PARTS * self._facts.max_output_tokens
        facts = replace(self._facts, max_output_tokens=most)
        all_left, _ = caps.worst_case(execution.live.tree, execution.run, 0, facts, execution.rules)
        return all_left.output_tokens // ANSWER_PARTS if all_left else 0

    def ask_for_less(self, sent: Sequence[ModelMessage]) -> bool:
        """After a request that did not fit. False means that none can be smaller."""
        self._smaller = self._smaller or _ever_smaller(excerpts.longest(sent))
        if smaller := next(self._smaller, None):
            self.excerpts, self._takes_any_room = smaller
        return smaller is not None


def _ever_smaller(longest: int) -> Iterator[tuple[Excerpts, bool]]:
    """Each with whether any room for the answer will do.

    What is new is cut first. The rest is cached and has the provider's count, until it is changed.
    """
    ways: list[dict[str, bool]] = [{"only_new": True}, {}, {"only_ends": True}]
    for way in ways:
        chars = longest
        while chars != excerpts.MIN_CHARS:
            chars = max(int(chars * SHORTER_BY), excerpts.MIN_CHARS)
            yield Excerpts(chars=chars, **way), False
    for way in ways:
        yield Excerpts(chars=excerpts.MIN_CHARS, **way), True
