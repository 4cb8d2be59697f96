"""A batch takes no streamed request, so a whole reply is made to look like a stream."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import CompletedStreamedResponse, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from typing_extensions import override

FOR_A_BATCH: Any = {
    "timeout": 600,  # Without one, Anthropic's SDK insists on a stream for a high cap.
    # A write to the cache costs more, and would expire long before the next turn could read it.
    **dict.fromkeys(("cache", "anthropic_cache_instructions", "anthropic_cache_messages"), False),
}


class Unstreamed(WrapperModel):
    """The same model, asked for whole replies."""

    @override
    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncGenerator[StreamedResponse]:
        settings = (model_settings or ModelSettings()) | FOR_A_BATCH
        response = await self.wrapped.request(messages, settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )
