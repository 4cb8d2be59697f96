"""Bounds a request that the meter cannot see on the wire, such as one to Gemini's or Bedrock's own API."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_ai import messages as m
from pydantic_ai.models import Model, ModelRequestParameters

from runtree.adapters import Doubt, Unseen, Usage
from runtree.pydantic_ai.content import as_json

# pydantic-ai's settings that are bounded, besides those named as a bounded field is. None has its prefix.
BOUNDED = """
    max_tokens max_retries timeout request_timeout first_event_timeout extra_headers framing_announcement
    thinking_summary thinking_config thinking_display citations safety_settings labels request_metadata
    guardrail_config cache cache_instructions cache_messages cache_tool_definitions inference_profile
    store_messages include_encrypted_content
""".split()  # noqa: SIM905


def describe(
    model: Model,
    messages: Sequence[m.ModelMessage],
    settings: Mapping[str, Any],
    parameters: ModelRequestParameters,
) -> Unseen:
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
    offered = [{"name": name, "description": about, "parameters": schema} for name, about, schema in tools]
    said = [each for message in messages for each in as_chat(message)]
    return Unseen(
        measured=body,
        shown={"tools": offered, "instructions": "\n\n".join(filter(None, instructions)), "messages": said},
        max_tokens=settings.get("max_tokens") or 0,
        doubts=list(_doubts(named, parameters, files)),
        url=(model.base_url or "") if model.provider else None,
    )


def as_chat(message: m.ModelMessage) -> Iterator[dict[str, Any]]:
    """For the transcript."""
    if isinstance(message, m.ModelResponse):
        calls = [
            {
                "id": call.tool_call_id,
                "function": {"name": call.tool_name, "arguments": call.args_as_json_str()},
            }
            for call in message.tool_calls
        ]
        yield {
            "role": "assistant",
            "content": message.text,
            "reasoning": message.thinking,
            "tool_calls": calls,
        }
    for part in message.parts:
        if isinstance(part, m.ToolReturnPart):
            yield {"role": "tool", "content": part.model_response_str(), "tool_call_id": part.tool_call_id}
        elif isinstance(part, m.RetryPromptPart):
            role = "tool" if part.tool_name else "user"
            yield {"role": role, "content": part.model_response(), "tool_call_id": part.tool_call_id}
        elif isinstance(part, m.SystemPromptPart):
            yield {"role": "system", "content": part.content}
        elif isinstance(part, m.UserPromptPart):
            items = [part.content] if isinstance(part.content, str) else part.content
            blocks = [{"text": each} if isinstance(each, str) else {"type": each.kind} for each in items]
            yield {"role": "user", "content": blocks}


def doubt(name: str, why: str, only_price: bool = False) -> Doubt:
    return Doubt(name=name, why=why, only_price=only_price)


def usage_of(response: m.ModelResponse) -> Usage:
    used = response.usage
    return Usage(
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cached_tokens=used.cache_read_tokens,
        cache_write_tokens=used.cache_write_tokens,
        reasoning_tokens=used.output_reasoning_tokens,
    )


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
        yield doubt(tool.kind, "is a tool that the provider defines or runs")
    for file in files:
        yield doubt(type(file).__name__, "is content whose size is not known")
    if settings.get("extra_body"):
        yield doubt("extra_body", "could replace what was measured")
    for name, value in settings.items():
        if (
            name.startswith("cache")
            and (value.get("retention") if isinstance(value, dict) else value) == "1h"
        ):
            yield doubt(name, "asks for a price above the standard one", only_price=True)
