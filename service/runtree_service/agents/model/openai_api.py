"""A model behind OpenAI's Responses or Chat Completions API."""

from typing import Any

from openai import AsyncOpenAI
from pydantic_ai.models import Model
from pydantic_ai.models.openai import OpenAIChatModelSettings, OpenAIResponsesModel
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers import infer_provider_class
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.settings import ModelSettings
from typing_extensions import override

from runtree.pydantic_ai import responses
from runtree_service.agents import families
from runtree_service.agents.model.chunks import ChatModel, RouterModel
from runtree_service.settings.tables import ProviderTable

# Servers of Chat Completions whose ways pydantic-ai knows.
KNOWN = {
    *("alibaba", "azure", "cerebras", "crusoe", "deepseek", "fireworks", "heroku", "litellm", "moonshotai"),
    *("nebius", "ollama", "openrouter", "ovhcloud", "sambanova", "together", "vercel", "vllm", "zai"),
}


class ResponsesModel(OpenAIResponsesModel):
    """A model on OpenAI, or on any compatible server."""

    @property
    @override
    def _streamed_response_cls(self) -> type[responses.Stream]:
        return responses.Stream

    @override
    async def _map_messages(self, *args: Any, **options: Any) -> Any:
        """OpenAI infers that an item with a role is a message, and llama.cpp does not."""
        instructions, items = await super()._map_messages(*args, **options)
        return instructions, [{"type": "message", **item} if "role" in item else item for item in items]


def model(name: str, client: AsyncOpenAI, table: ProviderTable, is_maker: bool, known: str) -> Model:
    is_openai = client.base_url.host == "api.openai.com"
    settings = OpenAIChatModelSettings()
    # OpenAI keeps responses unless told not to. Some servers of Chat Completions refuse the field.
    if table.api == "openai" or is_openai or (is_maker and families.family_of(name) == "openai"):
        settings["openai_store"] = False
    # Or pydantic-ai would leave out the effort for a model that it does not know.
    profile = OpenAIModelProfile(supports_thinking=families.can_think(name))
    profile["supports_json_schema_output"] = True  # A server that refuses it is asked again without.
    profile["native_output_requires_schema_in_instructions"] = False  # It is there already.
    if table.api == "openai":
        provider = OpenAIProvider(openai_client=client)
        return ResponsesModel(name, provider=provider, profile=profile, settings=settings)
    # Many compatible servers ignore the newer name, and with it the cap that a budget relies on.
    newer_name = table.max_completion_tokens
    profile |= OpenAIModelProfile(
        openai_chat_streaming_requires_finish_reason=True,
        openai_chat_streaming_repeats_usage_totals=True,
        openai_chat_supports_max_completion_tokens=is_openai if newer_name is None else newer_name,
    )
    if known == "openrouter" and "/" not in name:  # pydantic-ai refuses such a name.
        known = ""
    kind: Any = infer_provider_class(known) if known in KNOWN else OpenAIProvider
    if known == "openrouter":
        caching = ModelSettings(cache=table.prompt_caching is not False)
        return RouterModel(name, provider=kind(openai_client=client), profile=profile, settings=caching)
    return ChatModel(name, provider=kind(openai_client=client), profile=profile, settings=settings)
