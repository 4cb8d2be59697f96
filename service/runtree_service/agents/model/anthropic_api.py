"""A model behind Anthropic's Messages API."""

from anthropic import AsyncAnthropic
from pydantic_ai.models import Model
from pydantic_ai.models.anthropic import AnthropicModel, AnthropicModelSettings
from pydantic_ai.profiles.anthropic import AnthropicModelProfile
from pydantic_ai.providers.anthropic import AnthropicProvider

from runtree_service.agents import families
from runtree_service.settings.tables import ProviderTable


def model(name: str, client: AsyncAnthropic, table: ProviderTable, is_maker: bool) -> Model:
    settings = AnthropicModelSettings()
    if table.prompt_caching is not False and is_maker:
        settings["cache"] = True
    elif table.prompt_caching is not False:  # More servers take marks on blocks than on the whole request.
        settings.update({"anthropic_cache_instructions": True, "anthropic_cache_messages": True})
    profile = AnthropicModelProfile()
    if not families.family_of(name):  # Most likely a gateway's name for a recent model.
        profile.update({"anthropic_supports_adaptive_thinking": True, "anthropic_supports_effort": True})
    # Only an older Claude is known to lack it. A server that refuses it is asked again without.
    is_claude = families.family_of(name) == "anthropic"
    has_schemas = not is_claude or families.profile_of(name).get("supports_json_schema_output")
    profile["supports_json_schema_output"] = bool(has_schemas)
    provider = AnthropicProvider(anthropic_client=client)
    return AnthropicModel(name, provider=provider, profile=profile, settings=settings)
