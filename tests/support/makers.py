"""What Anthropic and OpenAI refuse, for the loopback provider."""

import hashlib
import json
import math
import re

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
    return _logprobs_refusal(body)


def _wants_logprobs(body):
    return body.get("logprobs") is True or "message.output_text.logprobs" in body.get("include", ())


def _logprobs_refusal(body):
    if not (_wants_logprobs(body) or {"logprobs", "top_logprobs"} & body.keys()):
        return ""
    if body["model"].startswith("claude") or ("input" in body and "logprobs" in body):
        return "logprobs: Extra inputs are not permitted"
    if "messages" in body and "top_logprobs" in body and not body.get("logprobs"):
        return "top_logprobs is only allowed when logprobs is enabled"
    if body.get("top_logprobs", 0) not in range(21):
        return "top_logprobs must be an integer from 0 to 20"
    if body.get("max_output_tokens", 16) < 16:
        return "max_output_tokens must be at least 16"
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")
    if re.match(r"o\d|gpt-5(?!\.)", body["model"]) or effort not in (None, "none"):
        return "logprobs are not supported with reasoning models"
    return ""


def logprobs(body, reply):
    """Only if they were asked for, and only so many. A token that is not among the top 20 has -9999."""

    def entry(token, probability):
        logprob = math.log(probability) if probability else -9999.0
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    entries = []
    for token, shares in reply.logprobs if _wants_logprobs(body) else ():
        top = sorted(shares.items(), key=lambda each: -each[1])[:20]
        others = [entry(*each) for each in top[: body.get("top_logprobs", 0)]]
        entries.append(entry(token, dict(top).get(token)) | {"top_logprobs": others})
    return entries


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
