"""A real `runtree serve` process."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import psycopg

from runtree import Client
from tests.support.forked import Forked

RUNTREE = str(Path(sys.executable).with_name("runtree"))
AGENTS = Path(__file__).parents[1] / "agents"


def environment(**variables):
    """Without the developer's own settings and keys, and with bytecode cached, for quick starts."""
    foreign = ("RUNTREE_", "OPENAI_", "ANTHROPIC_", "OTEL_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)} | variables


def may_fork(command, env):
    """Not in benchmarks, nor with a variable that Python reads as it starts, such as PYTHONHASHSEED."""
    changed = (name for name, value in env.items() if os.environ.get(name) != value)
    if "PYTEST_VERSION" not in os.environ or "--replay" in command:  # That one uses multiprocessing itself.
        return False
    is_script = command[0] == RUNTREE or (command[0] == sys.executable and command[1].endswith(".py"))
    return is_script and not any(name.startswith("PYTHON") for name in changed)


def runtree(*args, env=None, cwd=".", **options):
    """Runs a command to its end."""
    command, env = [RUNTREE, *map(str, args)], environment(**env or {})
    if options or not may_fork(command, env):
        return subprocess.run(
            command, env=env, cwd=cwd, capture_output=True, text=True, timeout=90, **options
        )
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "out"), Path(folder, "err")
        process = Forked(command, env, cwd, *outputs)
        try:
            return subprocess.CompletedProcess(command, process.wait(90), *map(Path.read_text, outputs))
        finally:
            process.kill()


def token_entry(token, tenant, user, scopes):
    """For runtree.toml."""
    fields = {
        "sha256": sha256(token.encode()).hexdigest(),
        "tenant": tenant,
        "user": user,
        "scopes": scopes.split(),
    }
    return "[[tokens]]\n" + "".join(f"{name} = {value!r}\n" for name, value in fields.items())


def sql(url, statement):
    """Looks into a store, or damages it."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=10)) as connection, connection:
            return connection.execute(statement).fetchall()
    with psycopg.connect(url, autocommit=True, options="-c search_path=runtree") as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


class Process:
    """A long-lived command whose output goes to a file."""

    def __init__(self, command, ready, env=None):
        self.command, self._ready = [str(word) for word in command], ready
        self.env = environment(**env or {})
        self._folder = tempfile.TemporaryDirectory(prefix="runtree-test-")
        self.folder = Path(self._folder.name)
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        print(self.log[-4000:])
        self._folder.cleanup()

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def start(self):
        with (self.folder / "log").open("a") as log:
            earlier = len(self.log)
            if may_fork(self.command, self.env):
                self.process = Forked(self.command, self.env, self.folder, log.name, log.name)
            else:
                self.process = subprocess.Popen(
                    self.command, env=self.env, cwd=self.folder, stdout=log, stderr=log
                )
        deadline = time.monotonic() + 60
        while not (found := re.search(self._ready, self.log[earlier:])):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"{self.command[1]} did not start:\n{self.log[earlier:]}")
            time.sleep(0.02)
        self.started(found)
        return self

    def started(self, match):
        pass

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(20)

    def restart(self):
        """kill -9, then the same command again."""
        self.kill()
        return self.start()


class Server(Process):
    """Keyword arguments are settings. A restart keeps the port."""

    def __init__(self, db, agents=AGENTS, *, config="", env=None, program=(RUNTREE, "serve"), **settings):
        settings = {"db": db, "agents": agents, "listen": "127.0.0.1:0", "lease_seconds": 4} | settings
        settings.setdefault("drain_seconds", 0.2)  # Many tests stop a server whose steps wait at a gate.
        variables = {
            f"RUNTREE_{name.upper()}": str(value) for name, value in settings.items() if value is not None
        }
        super().__init__(program, r"listening on (\S+)\n", variables | (env or {}))
        (self.folder / "runtree.toml").write_text(config)
        self.db = db

    def started(self, match):
        self.address = self.env["RUNTREE_LISTEN"] = match[1]
        if "RUNTREE_HTTP" in self.env:
            self.url = re.search(r"dashboard at (\S+)", self.log)[1]
            self.env["RUNTREE_HTTP"] = self.url.partition("://")[2]

    def client(self, **options):
        return Client(self.address, **options)
