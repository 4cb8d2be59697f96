"""Puts one try at a pydantic-ai request under the meter."""

from collections.abc import Mapping
from typing import Any

from pydantic_ai import messages as m
from pydantic_ai.models import Model

from runtree import adapters
from runtree.pydantic_ai import failures, fallback


def meter_for(model: Model, settings: Mapping[str, Any]) -> adapters.Meter:
    profile: Mapping[str, Any] = model.profile
    takes_no_cap = "max_tokens" in profile.get("openai_unsupported_model_settings", ())
    return adapters.Meter(
        getattr(model, "client", None),
        model.model_name,
        provider=model.system,
        cap_is_made_up=not settings.get("max_tokens"),
        doubts=[fallback.doubt(model.model_name, "takes no output cap")] if takes_no_cap else (),
        vouched=["image_url"],  # It is an `ImageUrl`.
    )


def settle(meter: adapters.Meter, outcome: m.ModelResponse | BaseException | None, began: bool) -> None:
    """For a model whose requests the meter cannot see. `began` says that its stream had opened."""
    if meter.sees:
        return
    if not isinstance(outcome, m.ModelResponse):
        meter.settle(adapters.Usage() if outcome and not began and failures.was_free(outcome) else None)
        return
    usage = fallback.usage_of(outcome)
    is_known = usage.ByteSize() or outcome.state == "suspended"
    model = (outcome.model_name or "") if usage.ByteSize() else ""
    [reply] = fallback.as_chat(outcome)
    meter.settle(usage if is_known else None, model, reply, is_cut=outcome.finish_reason == "length")
