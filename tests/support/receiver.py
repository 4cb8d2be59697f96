"""A webhook's receiver, on loopback."""

import json
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = b64encode(b"not a secret outside these tests").decode()


class Receiver(ThreadingHTTPServer):
    """`script` takes a question's text, in a thread, and gives a status."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = lambda text: 204
        self.posts = []  # Of (path, headers, body).
        self.release = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()

    def texts(self):
        return [json.loads(body)["data"]["question"]["text"] for _, _, body in self.posts]

    def hang(self, text):
        self.release.wait(60)
        return 500

    def handle_error(self, *_):
        """A sender that gave up."""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        script = self.server.script
        self.server.posts.append((self.path, self.headers, body))
        self.send_response(script(json.loads(body)["data"].get("question", {}).get("text")))
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass
