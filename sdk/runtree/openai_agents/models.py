"""Makes a step of each request, to whichever model the agent at work has."""

from collections.abc import AsyncIterator
from copy import copy
from functools import partial
from typing import Any

import agents
import openai
from agents.models.default_models import get_default_model_settings
from agents.usage import deserialize_usage, serialize_usage
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent

from runtree import adapters
from runtree.openai_agents import refusals, tools

# A name in the run's config overrides every agent's model. With a prefix, that model gives the defaults.
ANY_MODEL = "runtree/any"
ON_THE_WIRE = (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel)
PARAMETERS = (
    "system_instructions",
    "input",
    "model_settings",
    "tools",
    "output_schema",
    "handoffs",
    "tracing",
)


class _Recorded(openai.BaseModel):
    """Its `construct` builds the SDK's types as leniently as from a provider's reply."""

    output: list[ResponseOutputItem]
    events: list[ResponseStreamEvent]


class Models(agents.ModelProvider):
    """For one run of the framework's. The hooks keep `agent` up to date."""

    def __init__(self, agent: agents.Agent[Any], config: agents.RunConfig, streams: bool) -> None:
        self.agent, self._streams = agent, streams
        self.context_looks = b""
        self._override: str | agents.Model | None = config.model
        self._provider: agents.ModelProvider = config.model_provider
        if isinstance(outer := config.model_provider, Models):  # An agent that is a tool gets its caller's.
            self._provider = outer._provider
            self._override = outer._override if config.model == ANY_MODEL else config.model

    def get_model(self, model_name: str | None) -> agents.Model:
        """A copy, so that all else which the framework asks of a model stays as it is."""
        model = self._plain()
        recorded = copy(model)
        vars(recorded).update(
            get_response=partial(self._respond, model),
            stream_response=partial(self._stream, model),
            get_default_model_settings=partial(self._default_settings, model),
        )
        return recorded

    async def complete(self, instructions: str, text: str) -> str:
        """Within a step."""
        settings, untraced = agents.ModelSettings(), agents.ModelTracing.DISABLED
        given: tuple[Any, ...] = (instructions, text, settings, [], None, [], untraced)
        request = _request(given, dict.fromkeys(("previous_response_id", "conversation_id", "prompt")))
        output = _Recorded.construct(**await _send(self._plain(), request)).output
        return "".join(agents.ItemHelpers.extract_last_text(item) or "" for item in output)

    def _plain(self) -> agents.Model:
        chosen = self._override or self.agent.model
        model = chosen if isinstance(chosen, agents.Model) else self._provider.get_model(chosen)
        refusals.check_model(model)
        return model

    def _default_settings(self, model: agents.Model) -> agents.ModelSettings | None:
        """As the framework would choose them without `ANY_MODEL`."""
        chosen = self._override or self.agent.model
        if isinstance(chosen, agents.Model):
            return agents.ModelSettings()
        own = None if chosen and "/" not in chosen else model.get_default_model_settings()
        return own or get_default_model_settings(chosen)

    async def _respond(self, model: agents.Model, *args: Any, **named: Any) -> agents.ModelResponse:
        reply = await self._call(_send, model, _request(args, named))
        output, usage = _Recorded.construct(output=reply["output"]).output, deserialize_usage(reply["usage"])
        return agents.ModelResponse(output, usage, reply["id"], reply["request_id"], reply["raw_usage"])

    async def _stream(self, model: agents.Model, *args: Any, **named: Any) -> AsyncIterator[Any]:
        events = await self._call(_send_streamed, model, _request(args, named))
        for event in _Recorded.construct(events=events).events:
            yield event

    async def _call(self, send: Any, model: agents.Model, request: dict[str, Any]) -> Any:
        # The framework makes these lists for each request, and then looks up the reply's calls in them.
        request["tools"][:] = map(tools.recorded, request["tools"])
        request["handoffs"][:] = map(tools.recorded_handoff, request["handoffs"])
        known = {"agent": self.agent.name, "streamed": send is _send_streamed}
        ask = partial(send, model, request)
        # Only these show that two agents with one name and one input have changed places.
        looks = (self.context_looks, str(getattr(model, "model", "")), request["system_instructions"])
        return await adapters.model_call("model", ask, streams=self._streams, known_by=known, unseen=[looks])


def _request(args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(PARAMETERS, args, strict=False)) | named


async def _send(model: agents.Model, request: dict[str, Any]) -> dict[str, Any]:
    async with _meter(model) as meter:
        reply = await model.get_response(**request)
        _settle(meter, reply.usage)
    return {
        "output": [_as_json(item) for item in reply.output],
        "usage": serialize_usage(reply.usage),
        "id": reply.response_id,
        "request_id": reply.request_id,
        "raw_usage": reply.raw_usage,
    }


async def _send_streamed(model: agents.Model, request: dict[str, Any]) -> list[dict[str, Any]]:
    """The deltas of each text or call are recorded as one."""
    events: list[dict[str, Any]] = []
    deltas: dict[tuple[object, ...], list[str]] = {}
    async with _meter(model) as meter:
        async for event in model.stream_response(**request):
            if event.type == "response.output_text.delta":
                adapters.write(event.delta)
            elif event.type == "response.completed":
                _settle(meter, event.response.usage)
            if not isinstance(delta := getattr(event, "delta", None), str) or "audio" in event.type:
                events.append(_as_json(event))
                continue
            places = ("type", "output_index", "content_index", "summary_index")
            if (place := tuple(getattr(event, name, None) for name in places)) not in deltas:
                events.append(_as_json(event) | {"delta": deltas.setdefault(place, [])})
            deltas[place].append(delta)
    return [e | {"delta": "".join(e["delta"])} if isinstance(e.get("delta"), list) else e for e in events]


def _meter(model: agents.Model) -> adapters.Meter:
    client = model._client if isinstance(model, ON_THE_WIRE) else None  # It has no public name.
    return adapters.Meter(client, str(getattr(model, "model", type(model).__name__)))


def _settle(meter: adapters.Meter, usage: Any) -> None:
    if usage and not meter.sees:
        meter.settle(adapters.Usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens))


def _as_json(value: Any) -> dict[str, Any]:
    return dict(
        value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False), type=value.type
    )
