"""A model whose every request is reserved, capped and settled."""

import asyncio
import copy
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self, cast

from pydantic_ai import RunContext
from pydantic_ai import messages as m
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from runtree import adapters
from runtree.pydantic_ai import accounts, failures, fallback


def metered(model: Model, stream: bool) -> Model:
    """Meters the innermost models, since a wrapper or a fallback may send several requests."""
    if isinstance(model, Metered):
        return model
    if isinstance(model, FallbackModel):
        model = copy.copy(model)
        model.models = [metered(each, stream) for each in model.models]
    elif isinstance(model, WrapperModel):
        model = copy.copy(model)
        model.wrapped = metered(model.wrapped, stream)
    else:
        model = Metered(model, stream)
    return model


async def refuse_under_budget(model: Model, reason: str) -> None:
    meter = adapters.Meter(None, model.model_name, provider=model.system)
    await meter.refuse_under_budget(reason)
    meter.settle(adapters.Usage())


class Metered(WrapperModel):
    """Retries are its own and not the SDK's, because a try that may have been billed needs a reservation."""

    def __init__(self, wrapped: Model, stream: bool) -> None:
        super().__init__(wrapped)
        self._stream = stream and type(wrapped).request_stream is not Model.request_stream
        if isinstance(wrapped, FunctionModel):
            self._stream &= wrapped.function is None

    async def __aenter__(self) -> Self:
        return self  # The agent's run has entered the model, and will close it.

    async def __aexit__(self, *_: Any) -> None:
        pass

    async def batch_create(self, requests: Any) -> Any:
        await refuse_under_budget(self.wrapped, "a batch outlives the step that sends it")
        return await super().batch_create(requests)

    async def request(
        self,
        messages: list[m.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> m.ModelResponse:
        request = _Request(self.wrapped, messages, model_settings, model_request_parameters)
        while True:
            async with request.attempt() as settings:
                if self._stream:
                    async with request.stream(settings, None) as stream:
                        async for _ in stream:
                            pass
                    response = stream.get()
                else:
                    with request.meter.sending():
                        response = await self.wrapped.request(messages, settings, model_request_parameters)
                    request.write(response.text or "")
                await request.finish(response)
                return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[m.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        request = _Request(self.wrapped, messages, model_settings, model_request_parameters)
        while True:
            async with request.attempt() as settings:
                async with request.stream(settings, run_context) as stream:
                    request.seen = True
                    yield stream
                await request.finish(stream.get())
                return


class _Request:
    """One request, through all its tries."""

    def __init__(
        self,
        model: Model,
        messages: list[m.ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> None:
        self.seen = False  # Somebody has part of this try's reply, so it cannot be quietly replaced.
        self._model, self._messages, self._parameters = model, messages, parameters
        self._settings: dict[str, Any] = {**(model.settings or {}), **(settings or {})}
        sdk_retries = getattr(getattr(model, "client", None), "max_retries", 0)
        self._retries = self._settings.get("max_retries", sdk_retries)
        self._failures = 0
        self._began = self._read_to_end = self._may_be_partial = False

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[ModelSettings]:
        """Gives the settings to send. It swallows a failure that deserves another try."""
        self.meter = meter = accounts.meter_for(self._model, self._settings)
        self._began = self._read_to_end = False
        settings = self._settings | ({"max_retries": 0} if self._retries else {})
        if not meter.sees:
            _, prepared = self._model.prepare_request(cast(ModelSettings, self._settings), self._parameters)
            if cap := await meter.reserve(
                fallback.describe(self._model, self._messages, self._settings, prepared)
            ):
                settings["max_tokens"] = cap
        try:
            yield cast(ModelSettings, settings)
        except Exception as error:
            accounts.settle(meter, error, self._began)
            meter.failed(error, self._settings.get("extra_headers"))
            self._failures += 1
            pause = failures.pause_after(error, self._failures)
            if pause is None or self._failures > self._retries:
                raise
            if self.seen:
                raise failures.Unfinished(self._model.model_name, str(error)) from error
            await asyncio.sleep(pause)
        finally:
            accounts.settle(meter, None, self._began)

    @asynccontextmanager
    async def stream(
        self, settings: ModelSettings, run_context: RunContext[Any] | None
    ) -> AsyncIterator[StreamedResponse]:
        self._may_be_partial = self._model.provider is not None
        async with AsyncExitStack() as stack:
            with self.meter.sending():
                opening = self._model.request_stream(self._messages, settings, self._parameters, run_context)
                stream = await stack.enter_async_context(opening)
            if type(stream).__name__ == "OpenAIResponsesStreamedResponse":  # OpenAI's SDK is slow to load.
                from runtree.pydantic_ai.responses import mend

                mend(stream)
            self._began, events = True, stream._get_event_iterator
            # pydantic-ai has no public way to listen to a stream that somebody else reads.
            stream._get_event_iterator = lambda: self._written(events())  # type: ignore[method-assign]
            yield stream

    def write(self, text: str) -> None:
        self.seen |= adapters.write(text)

    async def finish(self, response: m.ModelResponse) -> None:
        """A reply that is not whole raises, so that no fork reuses it."""
        name = self._model.model_name
        # pydantic-ai makes up a finish reason for a chat stream that has none.
        told_reason = (response.provider_details or {}).get("finish_reason")
        has_end = told_reason or (response.finish_reason and response.usage.input_tokens)
        if self._may_be_partial and not has_end and response.state != "suspended":
            if self._read_to_end and response.state != "interrupted":
                raise ModelConnectionError(name, "the reply broke off", phase="read")
            return  # Its reader left early, so the count is not final.
        accounts.settle(self.meter, response, began=True)
        try:
            await self.meter.require_whole()
        except adapters.Unfinished as cut:
            raise failures.Unfinished(name, str(cut)) from None

    async def _written(
        self, events: AsyncIterator[m.ModelResponseStreamEvent]
    ) -> AsyncIterator[m.ModelResponseStreamEvent]:
        async for event in events:
            match event:
                case m.PartStartEvent(part=m.TextPart(content=text)):
                    self.write(text)
                case m.PartDeltaEvent(delta=m.TextPartDelta(content_delta=text)):
                    self.write(text)
            yield event
        self._read_to_end = True
