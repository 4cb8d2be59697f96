"""An OTLP/HTTP receiver on loopback."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.waiting import eventually


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    client: bool
    failed: bool
    attributes: dict
    resource: dict


class Collector:
    def __init__(self):
        self.spans, self.bodies = [], []
        self.answering = threading.Event()  # While it is clear, the exporter is kept waiting.
        self.answering.set()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.collector = self
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._http.server_port}"}

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._http.shutdown()
        self._http.server_close()

    def of(self, run_id):
        """The spans of a run and its descendants."""
        return [span for span in self.spans if span.attributes["runtree.run.id"].startswith(run_id)]

    async def trace(self, run_id, count=1):
        await eventually(lambda: len(self.of(run_id)) >= count)
        return self.of(run_id)

    async def runs(self, run_id, count=1):
        """The same, with only the runs' own spans."""

        def found():
            spans = [span for span in self.of(run_id) if "runtree.run.status" in span.attributes]
            return spans if len(spans) >= count else None

        return await eventually(found)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        assert self.path == "/v1/traces"
        collector, body = self.server.collector, self.rfile.read(int(self.headers["Content-Length"]))
        collector.bodies.append(body)
        collector.spans += [
            Span(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.kind == span.SPAN_KIND_CLIENT,
                span.status.code == span.status.STATUS_CODE_ERROR,
                _attributes(span),
                _attributes(group.resource),
            )
            for group in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        collector.answering.wait(30)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


def _attributes(holder):
    return {pair.key: _value(pair.value) for pair in holder.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return list(map(_value, value.array_value.values)) if kind == "array_value" else getattr(value, kind)
