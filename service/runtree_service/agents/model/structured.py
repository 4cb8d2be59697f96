"""Asks a provider to hold a model to the run's `output_schema`, where that cannot do harm.

The schema is also in the instructions, and the answer is checked against it, so a request can go without.
"""

import json
import logging
import re
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import cast

from pydantic_ai import exceptions as e
from pydantic_ai.direct import model_request_stream
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from runtree.errors import refusal
from runtree.v1.run_service_pb2 import FinishRunRequest
from runtree.values import to_payload
from runtree_service.agents import families
from runtree_service.agents.model import outlines
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree.run import Run

log = logging.getLogger(__name__)

# Servers refuse the field in their own words. OpenRouter says 404 if no host of the model takes it.
REFUSALS = (400, 404, 422)
# Or they fail over it, which looks like any other fault.
FAULTS = (500, 501)
FENCED = re.compile(r"```(?:json)?\s*(.*)```", re.DOTALL)
REMEMBERED = 256  # Refused schemas, for each model.


@dataclass
class Wanted:
    """The answer that one model call should give."""

    schema: str  # As JSON.
    repairs: int  # Answers that were refused so far.
    is_repair: bool  # Nothing but the answer is asked for.
    failed_on: set["Schemas"] = field(default_factory=set)  # The call's later tries there go without.


def wanted(run: Run) -> Wanted | None:
    if not run.terms.spec.HasField("output_schema_payload"):
        return None
    repairs = [event.prompted.repair for event in run[Transcript].events]
    return Wanted(run.terms.spec.output_schema_payload.json, sum(repairs), any(repairs[-1:]))


def answer(run: Run, text: str) -> FinishRunRequest:
    if not run.terms.spec.HasField("output_schema_payload"):
        return FinishRunRequest(final_text=text)
    fenced = None if text.lstrip().startswith(("{", "[", '"')) else FENCED.search(text)
    try:
        data = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError) as error:
        raise refusal("SCHEMA_MISMATCH", f"is not JSON ({error})", "structured") from None
    return FinishRunRequest(final_text=text, structured_payload=to_payload(data, "structured"))


class Schemas:
    """Opens one model's streams, and remembers the schemas that its server refused."""

    def __init__(self, model: Model, api: str, is_maker: bool) -> None:
        self._model = model
        self._family = families.family_of(model.model_name)
        self._is_anthropic, self._is_responses = api == "anthropic", api == "openai"
        self._is_at_home = is_maker and self._family == api.removesuffix("-chat")
        self._refused: deque[int] = deque(maxlen=REMEMBERED)

    @asynccontextmanager
    async def stream(
        self,
        messages: Sequence[ModelMessage],
        settings: ModelSettings,
        tools: list[ToolDefinition],
        wanted: Wanted | None,
    ) -> AsyncIterator[StreamedResponse]:
        """If the request is refused with the schema, it is made again without."""
        async with AsyncExitStack() as stack:

            async def send(
                output: OutputObjectDefinition | None, settings: ModelSettings
            ) -> StreamedResponse:
                parameters = ModelRequestParameters(
                    function_tools=tools, output_mode="native" if output else "text", output_object=output
                )
                return await stack.enter_async_context(
                    model_request_stream(
                        self._model, messages, model_settings=settings, model_request_parameters=parameters
                    )
                )

            if not (wanted and (output := self._output(wanted, bool(tools)))):
                yield await send(None, settings)
                return
            try:
                try:
                    stream = await send(output, self._insisting(settings, output, wanted))
                except (e.ModelAPIError, e.UserError) as error:
                    if not _is_refusal(error):
                        raise
                    stream = await send(None, settings)
                    if not wanted.repairs:  # A repair is rare, and may have had a field more.
                        self._remember(wanted)  # Only now is it clear what was refused.
                yield stream
            except e.ModelAPIError as error:
                if not self._is_at_home and (error.in_stream or getattr(error, "status_code", 0) in FAULTS):
                    wanted.failed_on.add(self)
                raise

    def _output(self, wanted: Wanted, has_tools: bool) -> OutputObjectDefinition | None:
        if self in wanted.failed_on or hash(wanted.schema) in self._refused:
            return None
        # Elsewhere a grammar may silently stop tool calls, so it waits for an answer that needs repair.
        # And in case the grammar is what goes wrong, the last repair does without.
        if not self._is_at_home and (wanted.repairs > 1 or (has_tools and not wanted.is_repair)):
            return None
        outline = _outline(wanted.schema)
        if outline is None or not self._takes(outline):
            return None
        # OpenAI's strict mode would make the model fill in every property.
        is_strict = self._is_anthropic or not (outline.has_optional or outline.has_map)
        return OutputObjectDefinition(outline.schema, name="answer", strict=is_strict)

    def _insisting(
        self, settings: ModelSettings, output: OutputObjectDefinition, wanted: Wanted
    ) -> ModelSettings:
        """Over Responses, llama.cpp ignores the protocol's own field, and heeds that of Chat Completions."""
        if not (self._is_responses and wanted.repairs and self._family != "openai"):
            return settings
        form = {"type": "json_schema", "json_schema": {"name": output.name, "schema": output.json_schema}}
        fields = cast(dict[str, object], settings.get("extra_body", {}))
        return settings | {"extra_body": {"response_format": form, **fields}}

    def _takes(self, outline: outlines.Outline) -> bool:
        if not self._model.profile.get("supports_json_schema_output"):
            return False
        if self._is_anthropic or self._family == "anthropic":
            return not (outline.is_recursive or outline.has_map)
        return self._family != "openai" or outline.schema.get("type") == "object"

    def _remember(self, wanted: Wanted) -> None:
        if (digest := hash(wanted.schema)) not in self._refused:
            self._refused.append(digest)
            name = self._model.model_name
            log.warning("%s takes no such output schema, so it has it only in its instructions", name)


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, e.ModelContextWindowExceededError) or getattr(error, "in_stream", False):
        return False
    if isinstance(error, e.ModelHTTPError):
        return error.status_code in REFUSALS
    # pydantic-ai knows some limits, such as Claude's on optional properties, and then sends nothing.
    return isinstance(error, e.ModelRequestRejectedError | e.UserError)


@lru_cache(maxsize=32)
def _outline(schema: str) -> outlines.Outline | None:
    return outlines.of(json.loads(schema))
