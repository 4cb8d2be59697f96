"""The loopback provider's streams in OpenAI's Responses format and Anthropic's Messages format."""

import json
import uuid

from tests.support import makers


def responses(request, reply, text):
    response = {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": 1,
        "model": request.model,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    yield {"type": "response.created", "response": response | {"status": "in_progress"}}
    output = []
    if text:
        item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "in_progress", "content": []}
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}
        where = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "logprobs": []}
        for piece in _pieces(text):
            yield {"type": "response.output_text.delta", "delta": piece, **where}
        if logprobs := makers.logprobs(request.body, reply):
            yield {"type": "response.output_text.done", "text": text, **where, "logprobs": logprobs}
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output.append(item | {"status": "completed", "content": content})
        if reply.then != "cut":
            yield {"type": "response.output_item.done", "output_index": 0, "item": output[-1]}
    for n, (name, arguments) in enumerate(reply.calls, bool(text)):
        item = {
            "type": "function_call",
            "id": f"fc_{n}",
            "call_id": reply.call_id(n - bool(text)),
            "name": name,
        }
        yield {"type": "response.output_item.added", "output_index": n, "item": item | {"arguments": ""}}
        where = {"item_id": f"fc_{n}", "output_index": n}
        for piece in _pieces(json.dumps(arguments)):
            yield {"type": "response.function_call_arguments.delta", "delta": piece, **where}
        output.append(item | {"status": "completed", "arguments": json.dumps(arguments)})
        if reply.then != "cut":
            yield {"type": "response.output_item.done", "output_index": n, "item": output[-1]}
    if reply.then == "cut":
        return
    reason = reply.reason or ("max_output_tokens" if text != reply.text else "completed")
    status = reason if reason in ("completed", "failed") else "incomplete"
    response["incomplete_details"] = {"reason": reason} if status == "incomplete" else None
    response["usage"] = {
        "input_tokens": request.input_tokens,
        "input_tokens_details": cached_input(request),
        "output_tokens": request.output_tokens,
        "output_tokens_details": {"reasoning_tokens": request.reasoning_tokens},
        "total_tokens": request.input_tokens + request.output_tokens,
    }
    yield {"type": f"response.{status}", "response": response | {"status": status, "output": output}}


def cached_input(request):
    return {"cached_tokens": request.cached_tokens, "cache_write_tokens": request.cache_write_tokens}


def messages(request, reply, text):
    # Anthropic counts cached input apart from the rest.
    usage = {
        "input_tokens": request.input_tokens - request.cached_tokens - request.cache_write_tokens,
        "cache_read_input_tokens": request.cached_tokens,
        "cache_creation_input_tokens": request.cache_write_tokens,
        "output_tokens": 1,
    }
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": request.model, "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    blocks = [({"type": "text", "text": ""}, "text_delta", "text", text)] if text else []
    if reply.thinks:
        block = {"type": "thinking", "thinking": "Hm.", "signature": makers.signature(request.body)}
        blocks.insert(0, (block, "thinking_delta", "thinking", " I see."))
    for n, (name, arguments) in enumerate(reply.calls):
        block = {"type": "tool_use", "id": reply.call_id(n), "name": name, "input": {}}
        blocks.append((block, "input_json_delta", "partial_json", json.dumps(arguments)))
    for index, (block, kind, field, content) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for piece in _pieces(content):
            yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, field: piece}}
        if reply.then == "cut":
            return
        yield {"type": "content_block_stop", "index": index}
    reason = reply.reason or (
        "max_tokens" if text != reply.text else "tool_use" if reply.calls else "end_turn"
    )
    usage = {"output_tokens": request.output_tokens}
    usage["output_tokens_details"] = {"thinking_tokens": request.reasoning_tokens}
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


def _pieces(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def as_whole(path, stream):
    """The response that has what this stream has."""
    events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data: {")]
    whole = {"/v1/responses": lambda events: events[-1]["response"], "/v1/messages": _whole_message}
    return whole.get(path, _whole_chat)(events)


def _whole_chat(chunks):
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    message = {"role": "assistant", "content": "".join(c["delta"].get("content") or "" for c in choices)}
    if calls := choices[-1]["delta"].get("tool_calls"):
        message |= {"tool_calls": calls, "content": message["content"] or None}
    choice = {key: value for key, value in choices[-1].items() if key != "delta"}
    return chunks[-1] | {"object": "chat.completion", "choices": [choice | {"message": message}]}


def _whole_message(events):
    message, blocks = events[0]["message"], [e["content_block"] for e in events if "content_block" in e]
    for event in (event for event in events if event["type"] == "content_block_delta"):
        [(field, piece)] = [each for each in event["delta"].items() if each[0] != "type"]
        blocks[event["index"]][field] = blocks[event["index"]].get(field, "") + piece
    for block in (block for block in blocks if "partial_json" in block):
        block["input"] = json.loads(block.pop("partial_json"))
    return (
        message | events[-2]["delta"] | {"content": blocks, "usage": message["usage"] | events[-2]["usage"]}
    )


WIRES = {"/v1/responses": responses, "/v1/messages": messages}
