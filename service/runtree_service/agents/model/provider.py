"""One streamed request to a model's provider."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic_ai import messages
from pydantic_ai.messages import ModelMessage
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from runtree.metered.rules import RULES
from runtree.v1.event_pb2 import ModelInput
from runtree_service.agents import families
from runtree_service.agents.model import (
    attachments,
    budget_notes,
    clients,
    failures,
    shapes,
    structured,
    think_tags,
    thoughts,
)
from runtree_service.agents.model.pacing import Pace
from runtree_service.agents.model.unstreamed import Unstreamed
from runtree_service.agents.model_book import BUILT_IN, ModelBook
from runtree_service.settings.tables import Tuning

log = logging.getLogger(__name__)

# Anthropic's least budget for thinking, which must be below the cap.
MIN_THINKING = RULES["thinking"]["least"]
# The last version of its API that takes temperature, top_p and top_k.
SAMPLING_VERSION = "2023-06-01"
CLAUDE_PARAMETER = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


@dataclass
class Request:
    """What a model is sent."""

    messages: Sequence[ModelMessage]
    tools: list[ToolDefinition]
    closing: bool  # The tools may no longer be called.
    origin: ModelInput  # How the messages follow from the log.
    wanted: structured.Wanted | None = None
    least_output: int = 0  # A budget may not lower its cap below this.
    may_probe: bool = False  # It will be made again, if the provider's count leaves room for a longer reply.
    in_batch: bool = False


class Provider:
    """One model. Its client and its permits are shared by all runs."""

    def __init__(self, model_id: str, book: ModelBook, pace: Pace) -> None:
        self.id = model_id
        self.permits = book.permits(book.table(model_id).max_concurrency)
        self.limit = book.table(model_id).limit
        self._model, self._secrets = clients.connect(model_id, book, pace)
        self._provider, _, self._name = model_id.partition(":")
        self._table = book.providers[self._provider]
        self.secret = self._table.secret  # The name of the one that is its key, if each user has their own.
        self._family = families.family_of(self._name)
        self._is_anthropic = book.providers[self._provider].api == "anthropic"
        profile = families.profile_of(self._name)
        may_be_recent = self._is_anthropic and not profile.get("anthropic_max_output_tokens")
        self._binds_thinking = may_be_recent or bool(profile.get("anthropic_binds_thinking_blocks"))
        api = book.providers[self._provider].api
        self._schemas = structured.Schemas(self._model, api, self._provider in BUILT_IN)
        self._batch_schemas = structured.Schemas(Unstreamed(self._model), api, self._provider in BUILT_IN)
        self._tags = think_tags.Tags(self._name)
        self._warned: set[str] = set()

    def tools_sent(self, request: Request) -> list[ToolDefinition]:
        """For a closing turn, Anthropic expects the tools that the history uses. Others are not sent them,
        because a compatible server may ignore tool_choice."""
        offered = request.tools if not request.closing or self._is_anthropic else []
        return [tool for tool in map(shapes.acceptable, offered) if self._takes(tool)]

    async def stream(
        self,
        request: Request,
        files: Mapping[str, attachments.Content],
        tuning: Tuning,
        max_tokens: int,
        write: think_tags.Write,
        key: str,
    ) -> messages.ModelResponse:
        """Raises AttemptFailed."""
        settings, tools = self._settings(tuning, max_tokens), self.tools_sent(request)
        if key:
            settings["extra_headers"] = settings.get("extra_headers", {}) | clients.key_header(
                self._table, key
            )
        if request.closing and tools:
            settings["tool_choice"] = "none"
        sent, stamp = thoughts.sendable(request.messages, tools, self.id, self._binds_thinking)
        sent = attachments.filled(think_tags.sendable(sent), files)
        if self._is_anthropic or self._provider in BUILT_IN:  # Some other servers take nothing but a string.
            marks = self._is_anthropic and self._table.prompt_caching is not False and not request.in_batch
            sent = budget_notes.set_apart(sent, marks)
        reader = think_tags.Reader(self._tags, sent, write)
        schemas = self._batch_schemas if request.in_batch else self._schemas
        try:
            async with schemas.stream(sent, settings, tools, request.wanted) as stream:
                async for event in stream:
                    reader.take(event)
                response = reader.finish(stream.get())
        except Exception as error:
            raise failures.of(error, self._secrets) from None
        failures.require_whole(response)
        response.metadata = {**(response.metadata or {}), thoughts.STAMP: stamp}
        return response

    def _settings(self, tuning: Tuning, max_tokens: int) -> ModelSettings:
        settings = ModelSettings(max_tokens=max_tokens)
        if tuning.temperature is not None:
            settings["temperature"] = tuning.temperature
        if tuning.request_fields:
            settings["extra_body"] = dict(tuning.request_fields)
        if self._is_anthropic and (
            tuning.temperature is not None or {"top_p", "top_k"} & {*tuning.request_fields}
        ):
            settings["extra_headers"] = {"anthropic-version": SAMPLING_VERSION}
        has_budget = self._is_anthropic and not self._model.profile.get(
            "anthropic_supports_adaptive_thinking"
        )
        if tuning.effort == "none":
            settings["thinking"] = False
            if self._model.profile.get("thinking_always_enabled"):
                self._warn("always reasons, so it is asked for the least effort, not for none")
                settings["thinking"] = "minimal"
        elif tuning.effort and not families.can_think(self._name):
            self._warn("does not reason, so it is not sent an effort")
        elif tuning.effort and has_budget and max_tokens <= MIN_THINKING:
            self._warn(f"cannot reason under a cap of {MIN_THINKING} tokens, so such calls go without")
        elif tuning.effort:
            settings["thinking"] = tuning.effort
            if self._family == "anthropic" and tuning.temperature not in (None, 1):
                self._warn("takes no temperature while it reasons, so it is not sent one")
        return settings

    def _takes(self, tool: ToolDefinition) -> bool:
        names = tool.parameters_json_schema["properties"] if self._family == "anthropic" else ()
        if refused := [name for name in names if not CLAUDE_PARAMETER.fullmatch(name)]:
            self._warn(f"goes without the tool {tool.name}: Anthropic refuses the parameter {refused[0]!r}")
        return not refused

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning("%s %s", self.id, what)
