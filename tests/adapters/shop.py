"""What the suite's tools do: each call is one request to a server on loopback, which keeps a ledger."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, build_opener

_open = build_opener(ProxyHandler({})).open


def use(url, tool, *arguments):
    """GET URL/look_up/WORD, or URL/refund/ORDER/CENTS. The text of the response is the tool's result."""
    with _open("/".join(map(str, [url, tool, *arguments])), timeout=60) as response:
        return response.read().decode()


class Shop(ThreadingHTTPServer):
    """A call with an argument that begins with "held" waits until the `gate` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.calls, self.gate = f"http://127.0.0.1:{self.server_port}", [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.gate.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        _, tool, *arguments = self.path.split("/")
        self.server.calls.append(" ".join([tool, *arguments]))
        if arguments[0].startswith("held"):
            self.server.gate.wait(60)
        with suppress(OSError):  # Its caller may be gone.
            self.send_response(200)
            self.end_headers()
            self.wfile.write("=".join(arguments).upper().encode())
