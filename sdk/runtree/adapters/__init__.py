"""All that an adapter for an agent framework needs of Runtree. docs/guides/adapters.md describes it."""

from runtree.extras import needs_extra

with needs_extra("http", "runtree.adapters"):
    from runtree.adapters.calls import (
        DEFAULT_RETRIES,
        Identity,
        Unfinished,
        from_the_top,
        is_read_only,
        model_call,
        passage,
        step,
        tool_call,
        write,
    )
    from runtree.adapters.memory import Memory, can_remember, remember
    from runtree.adapters.meter import Doubt, Meter, Unseen, Usage, pause_before_retry, was_free
    from runtree.adapters.questions import Approval, approve, interrupt
    from runtree.adapters.sections import Section, current, in_step, is_replaying, section
    from runtree.adapters.summaries import Dialect
    from runtree.adapters.threads import from_thread, in_thread

__all__ = [
    "DEFAULT_RETRIES",
    "Approval",
    "Dialect",
    "Doubt",
    "Identity",
    "Memory",
    "Meter",
    "Section",
    "Unfinished",
    "Unseen",
    "Usage",
    "approve",
    "can_remember",
    "current",
    "from_the_top",
    "from_thread",
    "in_step",
    "in_thread",
    "interrupt",
    "is_read_only",
    "is_replaying",
    "model_call",
    "passage",
    "pause_before_retry",
    "remember",
    "section",
    "step",
    "tool_call",
    "was_free",
    "write",
]
