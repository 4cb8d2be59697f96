"""The provider's counts of earlier requests, from which the meter bounds the next.

Each reply keeps its own, so they outlast a rest and a crash, and reach retries and later turns.
"""

from collections.abc import Mapping, Sequence

from pydantic_ai.messages import ModelMessage, ModelResponse

COUNTED = "runtree_counts"  # A key of a reply's metadata.


def remember(response: ModelResponse, counts: Mapping[bytes, int], known: Mapping[bytes, int]) -> None:
    if new := {key.hex(): tokens for key, tokens in counts.items() if known.get(key) != tokens}:
        response.metadata = {**(response.metadata or {}), COUNTED: new}


def recalled(messages: Sequence[ModelMessage]) -> dict[bytes, int]:
    kept = ((message.metadata or {}).get(COUNTED, {}) for message in messages)
    return {bytes.fromhex(key): tokens for each in kept for key, tokens in each.items()}
