"""Makes a step's or a tool call's span the current one, so that the code's own spans nest under it."""

import sys
from contextlib import AbstractContextManager, nullcontext


def span_id_after(first: int, step: int) -> int:
    return (first + step) % 2**64


def in_span(traceparent: str, step: int = 0) -> AbstractContextManager[object]:
    """It does nothing while traces are off, or in a program that does not use OpenTelemetry."""
    if not traceparent or "opentelemetry.trace" not in sys.modules:
        return nullcontext()
    from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, use_span

    _, trace_id, first, flags = (int(part, 16) for part in traceparent.split("-"))
    context = SpanContext(trace_id, span_id_after(first, step), is_remote=True, trace_flags=TraceFlags(flags))
    return use_span(NonRecordingSpan(context))  # The server exports the span itself.
