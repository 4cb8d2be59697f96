"""The loopback provider's prompt cache, as Anthropic's and OpenAI's docs describe theirs.

A request is looked up as it arrives, and what it writes can be read only once its response begins.
"""

import json
import math
import re
from hashlib import sha256

CLAUDE_MARK, GPT_MARK = "cache_control", "prompt_cache_breakpoint"
MOST_MARKS, LOOKBACK, GPT_STEP = 4, 20, 128
LIVES = {"5m": 300, "1h": 3600}
# Micros for a token: plain input, read from the cache, written to it, and output. In thousandths.
PRICES = {
    "claude-sonnet-4-5": (3000, 300, 3750, 15000),
    "claude-haiku-4-5": (1000, 100, 1250, 5000),
    "gpt-4.1-mini": (400, 100, 400, 1600),
}
UNMARKED_GPT, MARKED_GPT = "gpt-4.1-mini", "gpt-5.6-luna"  # Other models of OpenAI's have no cache here.


def cost(request, output=True):
    """In micros, at its maker's prices."""
    plain, read, written, wrote = PRICES[request.model]
    uncached = request.input_tokens - request.cached_tokens - request.cache_write_tokens
    reading = uncached * plain + request.cached_tokens * read + request.cache_write_tokens * written
    return math.ceil((reading + output * request.output_tokens * wrote) / 1000)


def refusal(body):
    marked = [block for _, block in _blocks(body) if block.get(CLAUDE_MARK)]
    lives = [LIVES[each[CLAUDE_MARK].get("ttl", "5m")] for each in [*marked, body] if each.get(CLAUDE_MARK)]
    if len(lives) > MOST_MARKS:
        return f"A maximum of {MOST_MARKS} blocks with cache_control may be provided"
    if lives != sorted(lives, reverse=True):
        return "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block"
    if any(
        block.get("type") in ("thinking", "redacted_thinking") or block.get("text") == "" for block in marked
    ):
        return "cache_control cannot be set for thinking blocks or empty text blocks"
    if GPT_MARK in json.dumps(body) and body["model"] != MARKED_GPT:
        return f"{GPT_MARK} is not supported on this model"
    return ""


class Lookup:
    """One request's use of `entries`, which has the tokens of each cached prefix."""

    def __init__(self, entries, request, is_messages):
        self._entries, self._request, self._is_messages = entries, request, is_messages
        is_claude = is_messages or request.model == "claude"  # That one also as a router serves it.
        body, key = request.body, request.headers.get("x-api-key") or request.headers.get("authorization")
        self._least = 4096 if re.search("haiku-4|opus-4-[56]", request.model or "") else 1024
        self._prefixes, self._marks, self._read = [], [], 0
        if not (is_claude or request.model in (UNMARKED_GPT, MARKED_GPT)):
            return
        digest, size, blocks = sha256(f"{key} {request.model}".encode()), 0, list(_blocks(body))
        for role, block in blocks:
            text = json.dumps([role, {k: v for k, v in block.items() if k not in (CLAUDE_MARK, GPT_MARK)}])
            digest.update(text.encode())
            self._prefixes.append((digest.digest(), (size := size + len(text)) // 4))
        name = CLAUDE_MARK if is_claude else GPT_MARK
        self._marks = [n for n, (_, block) in enumerate(blocks) if block.get(name)]
        if request.model == UNMARKED_GPT:
            self._marks = list(range(len(blocks)))
        elif body.get(CLAUDE_MARK) or not is_claude:
            self._marks.append(len(blocks) - 1)
        seen = (n for mark in self._marks for n in range(max(mark - LOOKBACK * is_claude, 0), mark + 1))
        self._read = max((entries.get(self._prefixes[n][0], 0) for n in seen), default=0)

    def begin(self):
        """Bills the request, whose input has been counted, and makes its entries readable."""
        request, last = self._request, len(self._prefixes) - 1
        written = {
            self._prefixes[n][0]: min(math.inf if n == last else self._prefixes[n][1], request.input_tokens)
            for n in self._marks
        }
        written = {digest: tokens for digest, tokens in written.items() if tokens >= self._least}
        self._entries.update(written)
        request.cached_tokens = min(self._read, request.input_tokens)
        if request.model == UNMARKED_GPT:
            request.cached_tokens -= request.cached_tokens % GPT_STEP
        elif written:
            request.cache_write_tokens = max(max(written.values()) - request.cached_tokens, 0)
        elif self._is_messages:
            request.cached_tokens = 5  # So that a client which overlooks cached input is always found out.


def _blocks(body):
    yield from (("tool", tool) for tool in body.get("tools") or ())
    items = body.get("messages") or body.get("input") or []
    system = {"role": "system", "content": body.get("system") or body.get("instructions") or []}
    for item in [system, *(items if isinstance(items, list) else [{"role": "user", "content": items}])]:
        content = item.get("content")
        if isinstance(content, str):
            content = [{"type": "input_text" if "input" in body else "text", "text": content}]
        yield from ((item.get("role"), block) for block in ([item] if content is None else content))
