"""Stands before the loopback provider, and turns its streams into plain, compressed responses."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from tests.support.wires import as_whole


class Gateway(ThreadingHTTPServer):
    """While `canned` has any (status, headers, body), it answers with those instead."""

    request_queue_size = 256

    def __init__(self, provider):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = httpx2.Client(base_url=provider.url.removesuffix("/v1"), timeout=60, trust_env=False)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.canned, self.seen = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.upstream.close()

    def handle_error(self, *_):
        """Callers are killed midway."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.seen.append(body)
        status, headers, answer = self.server.canned.pop(0) if self.server.canned else self._ask(body)
        is_stream = isinstance(answer, str)
        content = gzip.compress((answer if is_stream else json.dumps(answer)).encode())
        kind = "text/event-stream" if is_stream else "application/json"
        self.send_response(status)
        usual = {"Content-Type": kind, "Content-Encoding": "gzip", "Content-Length": len(content)}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def _ask(self, body):
        path = self.path.partition("?")[0]
        usage = {"stream_options": {"include_usage": True}} if path.endswith("/completions") else {}
        response = self.server.upstream.post(path, json=body | usage | {"stream": True})
        if response.is_error:
            return response.status_code, {}, response.json()
        return 200, {}, as_whole(path, response.text)
