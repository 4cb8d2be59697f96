"""What Anthropic and OpenAI refuse, for the loopback provider."""

import hashlib
import json

MIN_THINKING = 1024
BINDS_THINKING = ("claude-opus-5-5", "house-claude")


def refusal(body):
    for tool in body.get("tools") or ():
        schema = tool.get("input_schema") or tool.get("function", tool).get("parameters")
        if schema and (schema.get("type") != "object" or {"anyOf", "oneOf", "allOf", "not"} & set(schema)):
            return "a tool's schema must be an object, with no oneOf, allOf, anyOf or not at the top level"
    thinking = body.get("thinking") or {}
    if (
        thinking.get("type") == "enabled"
        and not MIN_THINKING <= thinking["budget_tokens"] < body["max_tokens"]
    ):
        return "max_tokens must be greater than thinking.budget_tokens"
    for at, message in enumerate(body.get("messages", ())):
        if message.get("content") == []:
            return "all messages must have non-empty content"
        for block in message["content"] if isinstance(message.get("content"), list) else ():
            if block["type"] == "text" and not block["text"].strip():
                return "text content blocks must contain non-whitespace text"
            if block["type"] == "thinking" and block["signature"] != signature(body, at):
                return "Invalid `signature` in `thinking` block"
    return ""


def signature(body, messages=None):
    """For thinking that follows so many of the request's messages."""
    bound = _prefix(body, messages) if body["model"] in BINDS_THINKING else ""
    return hashlib.sha256(bound.encode()).hexdigest()


def _prefix(body, messages):
    def unmarked(value):
        if isinstance(value, dict):
            return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
        return [unmarked(item) for item in value] if isinstance(value, list) else value

    return json.dumps(unmarked([body.get("system"), body.get("tools"), body["messages"][:messages]]))
