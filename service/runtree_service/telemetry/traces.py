"""Exports each span once the event that ends it is committed.

Only a tree's owner hears of a commit, and only once, so a replay or a move repeats no span. The price is that
a replica which is killed loses those that it had yet to send.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from runtree.v1.event_pb2 import RunEvent
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.telemetry.spans import Span, TreeSpans, derive_id

log = logging.getLogger("runtree.telemetry")

SCOPE = InstrumentationScope("runtree")
SAMPLED = TraceFlags(TraceFlags.SAMPLED)
BATCH_SPANS = 512
GATHER_SECONDS = 0.2
FLUSH_SECONDS = 5
MAX_WAITING_SPANS = 200_000


class Trace(NamedTuple):
    """A tree's."""

    id: int
    caller: SpanContext | None
    is_sampled: bool


class Traces(Listener):
    """It has a queue of its own: the SDK's batch processor would drop part of a large tree's burst."""

    def __init__(self) -> None:
        provider = TracerProvider(shutdown_on_exit=False)  # Only to read the OTEL_* variables.
        self._sampler, self._resource = provider.sampler, provider.resource
        if str(self._resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({SERVICE_NAME: "runtree"}))
        self._exporter = OTLPSpanExporter()
        self._trace = lru_cache(maxsize=4096)(self._find_trace)
        self._trees: WeakKeyDictionary[LiveTree, TreeSpans] = WeakKeyDictionary()
        self._waiting: deque[tuple[Trace, Span]] = deque()
        self._dropping = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="traces", daemon=True)
        self._thread.start()

    def traceparent(self, caller: str, tree_id: str, span_key: str) -> str:
        trace = self._trace(caller, tree_id)
        return f"00-{trace.id:032x}-{derive_id(span_key):016x}-{trace.is_sampled:02x}"

    def adopted(self, live: LiveTree, crashed: bool) -> None:
        self._trees.setdefault(live, TreeSpans()).resume(live.tree)

    def committed(self, live: LiveTree, events: Sequence[RunEvent]) -> None:
        tree = live.tree
        if (trace := self._trace(tree.root.terms.traceparent, tree.id)).is_sampled:
            ended = self._trees.setdefault(live, TreeSpans()).ended_by(tree, events)
            if len(self._waiting) < MAX_WAITING_SPANS:
                self._waiting += [(trace, span) for span in ended]
            else:
                self._dropping = True

    async def stop(self) -> None:
        self._stopping.set()
        await asyncio.to_thread(self._thread.join, FLUSH_SECONDS)
        if self._thread.is_alive():
            log.warning("the collector is too slow: some spans were not exported")
        self._waiting.clear()
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _run(self) -> None:
        while not self._stopping.wait(GATHER_SECONDS):
            self._export()
        self._export()

    def _export(self) -> None:
        waiting = self._take()
        while batch := list(islice(waiting, BATCH_SPANS)):
            try:
                self._exporter.export(batch)  # It retries, and logs what it gives up on.
            except Exception:
                log.exception("cannot export spans")
            if self._dropping:
                self._dropping = False
                log.warning("the collector is too slow: dropping spans")

    def _take(self) -> Iterator[ReadableSpan]:
        while self._waiting:
            trace, span = self._waiting.popleft()
            yield ReadableSpan(
                span.name,
                _context(trace, span.id),
                _context(trace, span.parent_id) if span.parent_id else trace.caller,
                self._resource,
                span.attributes | {"error.type": span.error} if span.error else span.attributes,
                kind=SpanKind.CLIENT if span.remote else SpanKind.INTERNAL,
                status=Status(StatusCode.ERROR if span.error else StatusCode.UNSET),
                start_time=span.start * 1000,
                end_time=span.end * 1000,
                instrumentation_scope=SCOPE,
            )

    def _find_trace(self, traceparent: str, tree_id: str) -> Trace:
        # A header that is not valid gives an empty context, and so a new trace.
        context = TraceContextTextMapPropagator().extract({"traceparent": traceparent}, Context())
        caller = get_current_span(context).get_span_context()
        trace_id = caller.trace_id or derive_id(tree_id, 16)
        decision = self._sampler.should_sample(context, trace_id, "invoke_agent").decision
        return Trace(trace_id, caller if caller.is_valid else None, decision is Decision.RECORD_AND_SAMPLE)


def _context(trace: Trace, span_id: int) -> SpanContext:
    return SpanContext(trace.id, span_id, is_remote=False, trace_flags=SAMPLED)
