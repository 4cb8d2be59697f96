"""Bounds a request that the meter cannot see on the wire, such as one to Gemini's or Bedrock's own API."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_ai import messages as m
from pydantic_ai.models import Model, ModelRequestParameters

from runtree.metered import bounds
from runtree.pydantic_ai.content import as_json
from runtree.v1.action_pb2 import Doubt, Reserve, Settle
from runtree.v1.run_pb2 import Usage

# pydantic-ai's settings that are bounded, besides those named as a bounded field is. None has its prefix.
BOUNDED = """
    max_tokens max_retries timeout request_timeout first_event_timeout extra_headers framing_announcement
    thinking_summary thinking_config thinking_display citations safety_settings labels request_metadata
    guardrail_config cache cache_instructions cache_messages cache_tool_definitions inference_profile
    store_messages include_encrypted_content
""".split()  # noqa: SIM905


def reserve(
    model: Model,
    messages: Sequence[m.ModelMessage],
    settings: Mapping[str, Any],
    parameters: ModelRequestParameters,
    counts: dict[bytes, int],
) -> tuple[Reserve, bounds.Prompt]:
    """It is measured as if it were a chat, with each of pydantic-ai's messages as text."""
    tools = [
        (tool.name, tool.description, tool.parameters_json_schema)
        for tool in (*parameters.function_tools, *parameters.output_tools)
    ]
    given = [each.instructions for each in messages if isinstance(each, m.ModelRequest)]
    instructions = [part.content for part in parameters.instruction_parts or ()] or given[-1:]
    shown = [parameters.deferred_capabilities, parameters.tool_visibility, parameters.revealed_tool_names]
    prefix, files = f"{model.system}_", list[Any]()
    named = {name.removeprefix(prefix): value for name, value in settings.items()}
    body = {name: value for name, value in named.items() if name not in (*BOUNDED, "extra_body")} | {
        "instructions": as_json([instructions, shown, parameters.output_object]),
        "tools": [{"function": as_json(tool)} for tool in tools],
        "response_format": bool(parameters.output_object),
        "messages": [_item(message, files) for message in messages],
    }
    prompt = bounds.Prompt(model.model_id, model.model_name, body, counts)
    doubts = [*prompt.doubts.values(), *_doubts(named, parameters, files)]
    cap = settings.get("max_tokens") or 0
    request = Reserve(model=model.model_name, input_tokens=prompt.bound, max_output_tokens=cap, doubts=doubts)
    request.has_documents = prompt.has_documents
    return request, prompt


def settle(response: m.ModelResponse) -> Settle:
    used = response.usage
    usage = Usage(
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cached_tokens=used.cache_read_tokens,
        cache_write_tokens=used.cache_write_tokens,
        reasoning_tokens=used.output_reasoning_tokens,
    )
    return Settle(usage=usage, model=response.model_name or "") if usage.ByteSize() else Settle()


def _item(message: m.ModelMessage, files: list[Any]) -> dict[str, Any]:
    own: list[Any] = []
    content: list[Any] = [as_json(message, own)]
    for file in own:
        if isinstance(file, m.ImageUrl) or (isinstance(file, m.BinaryContent) and file.is_image):
            content.append({"type": "image_url", "image_url": "data:image/"})
        elif isinstance(file, m.BinaryContent) and file.media_type == "application/pdf":
            content.append({"type": "input_file", "file_data": "data:application/pdf;base64,"})
        elif isinstance(file, m.BinaryContent) and file.media_type.startswith("text/"):
            content.append(file.data.decode(errors="replace"))
        else:
            files.append(file)
    return {"content": content}


def _doubts(
    settings: Mapping[str, Any], parameters: ModelRequestParameters, files: list[Any]
) -> Iterator[Doubt]:
    for tool in parameters.native_tools:
        yield bounds.doubt(tool.kind, "is a tool that the provider defines or runs")
    for file in files:
        yield bounds.doubt(type(file).__name__, "is content whose size is not known")
    if settings.get("extra_body"):
        yield bounds.doubt("extra_body", "could replace what was measured")
    for name, value in settings.items():
        if (
            name.startswith("cache")
            and (value.get("retention") if isinstance(value, dict) else value) == "1h"
        ):
            yield bounds.doubt(name, "asks for a price above the standard one", only_price=True)
