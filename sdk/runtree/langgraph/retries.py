"""Follows a node's retry policy. LangGraph's own loop would make the failed attempts again on replay."""

import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp
from langgraph.pregel._retry import _should_retry_on
from langgraph.types import RetryPolicy

from runtree import adapters
from runtree.langgraph.frames import Path

RUNTIME = "__pregel_runtime"


class Again(Exception):
    """Stands for a failure on record, as the policy might not know the error once that is rebuilt."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


async def retrying(
    policies: Sequence[RetryPolicy],
    work: Callable[[Path, RunnableConfig], Awaitable[object]],
    path: Path,
    config: RunnableConfig,
) -> Any:
    async def attempt(number: int) -> object:
        entries = config["configurable"]
        runtime = entries[RUNTIME].patch_execution_info(node_attempt=number)
        try:
            return await work((*path, number), {**config, "configurable": {**entries, RUNTIME: runtime}})
        except GraphBubbleUp:
            raise
        except Exception as error:
            policy = next((each for each in policies if _should_retry_on(each, error)), None)
            if policy is None or number >= policy.max_attempts:
                raise
            seconds = min(
                policy.max_interval, policy.initial_interval * policy.backoff_factor ** (number - 1)
            )
            raise Again(seconds + policy.jitter * random.random()) from error

    ctx, number = adapters.current(), 1
    assert ctx
    while True:
        try:
            with adapters.section("an attempt", {}):
                return await adapters.passage(
                    "attempt", partial(attempt, number), read_only=True, signals=(GraphBubbleUp,)
                )
        except Again as again:
            await ctx.sleep(again.seconds)
        number += 1
