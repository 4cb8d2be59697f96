"""A real MinIO. It looks for updates, so it runs in a network namespace that has only loopback."""

import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx2
from obstore.store import S3Store

from tests.support.server import Process

BINARY = Path(__file__).parents[2] / ".tools/minio/bin/minio"
RELAY = Path(__file__).with_name("relay.py")
KEYS = {"AWS_ACCESS_KEY_ID": "dummy-user", "AWS_SECRET_ACCESS_KEY": "dummy-password"}
APART = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "sh", "-c")
INSIDE = """
PATH="$PATH:/usr/sbin" ip link set lo up && mkdir -p data/runtree || exit
"$1" "$2" socket 9000 &
exec "$3" server --address 127.0.0.1:9000 data
"""


class Relay(Process):
    """The way to the namespace's socket, or to a port. A restart keeps its own port."""

    def __init__(self, socket):
        super().__init__([sys.executable, RELAY, 0, socket], r"relaying from \('127.0.0.1', (\d+)")

    def started(self, match):
        self.command[2] = self.port = match[1]


class Minio(Process):
    def __init__(self):
        env = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        super().__init__(
            [*APART, INSIDE, "sh", sys.executable, RELAY, BINARY], r"(?s)(?=.*relaying).*API:", env
        )


class Bucket:
    """A prefix of its own, for `Server(blobs=bucket.url, env=bucket.env)`."""

    def __init__(self, relay):
        self.url = f"s3://runtree/{uuid.uuid4().hex}"
        endpoint = f"http://127.0.0.1:{relay.port}"
        self.env = KEYS | {"AWS_ENDPOINT_URL": endpoint}
        self._relay = relay
        self.store = S3Store.from_url(self.url, config=self.env, client_options={"allow_http": True})
        deadline = time.monotonic() + 30
        while httpx2.get(f"{endpoint}/minio/health/cluster", trust_env=False).is_error:
            assert time.monotonic() < deadline, "MinIO did not get ready"
            time.sleep(0.05)

    def objects(self):
        """The bytes of each, by its name."""
        return {
            each["path"]: bytes(self.store.get(each["path"]).bytes()) for each in self.store.list().collect()
        }

    @contextmanager
    def away(self):
        self._relay.kill()
        try:
            yield
        finally:
            self._relay.start()
