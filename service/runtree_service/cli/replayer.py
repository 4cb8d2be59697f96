"""Replays runs on a folder's code, with no effect. It is a process of its own, as code may block or exit."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from runtree.admission.permits import Permit
from runtree.agents.definitions import CodeAgent
from runtree.client.connection import Connection as Line
from runtree.client.files import RemoteShelf
from runtree.errors import from_proto
from runtree.replay.calls import Call
from runtree.replay.files import Shelf
from runtree.replay.journal import Journal
from runtree.running.invoke import invoke
from runtree.tasks.scope import Scope
from runtree.v1.action_pb2 import Action, Grant, Outcome
from runtree.v1.run_pb2 import Error
from runtree.v1.worker_service_pb2 import RecordedCall, RunUpdate
from runtree.values.files import Tray
from runtree_service.agents.folder import Folder, read_folder
from runtree_service.cli.common import bearer, trust
from runtree_service.cli.render import last_frame

# A run that takes longer is left to wait while the next begins.
TURN_SECONDS = 0.02


class Origin(NamedTuple):
    """The command's options, with which runs' files are read."""

    server: str
    token: str
    tls: str


class Case(NamedTuple):
    """A live run, as its next host would be given it."""

    run_id: str
    agent: str
    assignment: RunUpdate
    recorded: list[RecordedCall]
    outcomes: list[Outcome]
    origin: Origin


def main(folder: Path, cases: Sequence[Case], seconds: float, pipe: Connection) -> None:
    """Sends a run's id and None as it begins, and later its id and why it would break, or ""."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Agents' prints are no part of the report.
    logging.getLogger("runtree.agent").disabled = True
    asyncio.new_event_loop().run_until_complete(_replay_all(read_folder(folder), cases, seconds, pipe))


async def _replay_all(folder: Folder, cases: Sequence[Case], seconds: float, pipe: Connection) -> None:
    async def judge(case: Case) -> None:
        pipe.send((case.run_id, None))
        pipe.send((case.run_id, await _replay(agents[case.agent], case, seconds)))

    async with folder.alive() as alive, asyncio.TaskGroup() as group:
        agents = {agent.name: agent for _, agent in alive.agents if isinstance(agent, CodeAgent)}
        for case in cases:
            await asyncio.wait([group.create_task(judge(case))], timeout=TURN_SECONDS)


async def _replay(agent: CodeAgent, case: Case, seconds: float) -> str:
    server, token, tls = case.origin
    line = Line(server.split(","), bearer(token), trust(tls), retry_seconds=0)
    host, scope = _Listener(RemoteShelf(line, case.run_id)), Scope(case.run_id)
    journal = Journal(case.assignment, case.recorded, [], host, scope)
    journal.receive(*case.outcomes)
    scope.start(invoke(agent, journal))
    try:
        await asyncio.wait_for(host.decided.wait(), seconds)
    except TimeoutError:
        if left := next(iter(journal.history.unmatched.values()), None):
            return f"call {left.call} was {left.call_label}, and the code has not reached it in {seconds:g} s"
    finally:
        scope.close()
        await line.close()
    return host.flaw


class _Listener:
    """A host that passes nothing on, and admits no step."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf, self.tray = shelf, Tray()
        self.decided = asyncio.Event()
        self.flaw = ""

    def send(self, action: Action) -> None:
        if action.HasField("mismatch"):
            self.flaw = _words(action.mismatch.error)
        elif action.cancel.superseded:  # It comes together with `matched`.
            self.flaw = f"the question of call {action.call} has changed, so it would be asked again"
        elif action.finish.HasField("error"):  # It comes together with `matched`.
            self.flaw = f"it would fail: {_words(action.finish.error)}"
        if action.WhichOneof("kind") in ("matched", "mismatch", "finish", "continue_as_new"):
            self.decided.set()

    @asynccontextmanager
    async def attempt(self, step: Call) -> AsyncIterator[Permit]:
        yield await asyncio.Future[Permit]()

    def now(self) -> datetime:
        return datetime.now(UTC)

    def reconsider(self) -> None:
        pass

    async def find_secret(self, name: str, during: int) -> str:
        return f"stand-in-for-{name}"  # Calls are known by a secret's name.

    async def reserve(self, action: Action, permit: Permit) -> Grant:
        return await asyncio.Future[Grant]()


def _words(error: Error) -> str:
    frame = last_frame(error.traceback)
    return f"{from_proto(error)}{frame and f' (at {frame})'}"
