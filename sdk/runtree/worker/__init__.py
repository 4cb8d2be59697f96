"""Serves @agent functions outside the server, through WorkerService."""

import asyncio
import itertools
import logging
import signal
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ParamSpec

from runtree.admission.permits import Permits
from runtree.agents.definitions import CodeAgent
from runtree.agents.lifespans import Lifespan, open_deps
from runtree.client.tokens import Token
from runtree.errors import RuntreeError, SetupError, Unavailable, WrongState
from runtree.runs import PROTOCOL
from runtree.v1 import worker_service_pb2 as rpc
from runtree.v1.run_pb2 import SpawnPolicy
from runtree.values import object_payload
from runtree.worker.line import Line
from runtree.worker.tokens import WorkerToken

P = ParamSpec("P")

log = logging.getLogger("runtree.worker")

RECONNECT_SECONDS = 0.3
LEAVE_SECONDS = 3
DEFAULT_STEPS = 256


async def serve(
    *members: CodeAgent | Lifespan,
    server: str | Sequence[str] = "127.0.0.1:50051",
    token: Token = "",
    tls: bool | bytes = False,
    deps: Any = None,
    capacity: int = 64,
    max_concurrent_steps: int = 0,
    drain_seconds: float = 25,
) -> None:
    """Serves these agents until it is cancelled. `ctx.deps` is `deps`, or what a @lifespan among them yields.

    A cancel lets steps in flight finish, for up to `drain_seconds` or until a second cancel. It waits for a
    server that is away, and raises if one refuses the worker. It installs no signal handlers.
    """
    agents = _checked([member for member in members if not isinstance(member, Lifespan)])
    addresses = [server] if isinstance(server, str) else server
    if not addresses:
        raise SetupError("`server` is empty: give at least one HOST:PORT")
    async with open_deps([member for member in members if isinstance(member, Lifespan)], deps) as shared:
        agents = [replace(agent, deps=shared) for agent in agents]
        worker = Worker(agents, addresses, capacity, token, tls, max_concurrent_steps)
        try:
            await worker.run(until=asyncio.Event())
        except asyncio.CancelledError:
            log.info("draining for up to %g s", drain_seconds)
            try:
                await asyncio.wait_for(worker.drain(), drain_seconds)
            except TimeoutError:
                log.warning("stopping before the drain is done: calls in flight are cut short")
            raise
        finally:
            await worker.leave()


def _until_signal(function: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        """`serve` as a script's main loop. SIGTERM or Ctrl-C drains, and a second signal stops at once."""
        with asyncio.Runner() as runner, suppress(asyncio.CancelledError):
            loop = runner.get_loop()
            serving = loop.create_task(function(*args, **kwargs))
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, serving.cancel)
            loop.run_until_complete(serving)

    return run


run = _until_signal(serve)


class Worker:
    """Keeps one line open, to any of the replicas. Others may still be draining beside it."""

    def __init__(
        self,
        agents: Sequence[CodeAgent],
        addresses: Sequence[str],
        capacity: int,
        token: Token,
        tls: bool | bytes,
        max_concurrent_steps: int = 0,
    ) -> None:
        self._agents = {agent.name: agent for agent in agents}
        self._hello = rpc.ServeAgentsRequest(
            agents=map(_described, agents), capacity=capacity, protocol=PROTOCOL
        )
        self._addresses, self._token, self._tls = addresses, WorkerToken(token), tls
        self._permits = Permits(max_concurrent_steps or max(DEFAULT_STEPS, capacity))
        self._lines: dict[Line, asyncio.Task[RuntreeError | None]] = {}

    async def run(self, until: asyncio.Event) -> None:
        """Raises if the server refuses the worker. Its runs go on afterwards, until `drain` or `leave`."""
        tasks = [asyncio.create_task(self._keep_connected()), asyncio.create_task(until.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        done.pop().result()

    async def drain(self) -> None:
        """Starts nothing new, and returns when all runs have been given back."""
        for line in self._lines:
            line.drain()
        if self._lines:
            await asyncio.wait(self._lines.values())

    async def leave(self) -> None:
        for line in self._lines:
            line.leave()
        if self._lines:
            await asyncio.wait(self._lines.values(), timeout=LEAVE_SECONDS)

    async def _keep_connected(self) -> None:
        warned_of, has_served = "", False
        for address in itertools.cycle(self._addresses):
            line = Line(self._agents, self._permits, address, self._token, self._tls)
            serving = self._lines[line] = asyncio.create_task(self._serve(line))
            await line.spent.wait()
            if not line.draining and (error := await asyncio.shield(serving)):
                if not (line.worker_id or self._may_pass(error, has_served)):
                    raise error
                if line.worker_id or error.reason != warned_of:
                    log.warning("%s; will keep trying to connect", error)
                warned_of = error.reason
                await asyncio.sleep(RECONNECT_SECONDS)
            has_served |= bool(line.worker_id)

    def _may_pass(self, error: RuntreeError, has_served: bool) -> bool:
        if error.code == "UNAUTHENTICATED":  # The next token may only be late.
            return has_served and self._token.renews
        return isinstance(error, Unavailable | WrongState) or error.code == "INTERNAL"

    async def _serve(self, line: Line) -> RuntreeError | None:
        try:
            await line.serve(self._hello)
        except RuntreeError as error:
            return error
        finally:
            del self._lines[line]
        return None


def _checked(agents: list[CodeAgent]) -> list[CodeAgent]:
    if not agents:
        raise SetupError("a worker needs at least one @agent function")
    names = set()
    for agent in agents:
        if not isinstance(agent, CodeAgent):
            raise SetupError(f"a worker serves only @agent functions and one @lifespan, not {agent!r}")
        if agent.name in names:
            raise SetupError(f"two agents are named {agent.name!r}")
        names.add(agent.name)
        agent.check()
    return agents


def _described(agent: CodeAgent) -> rpc.WorkerAgent:
    return rpc.WorkerAgent(
        name=agent.name,
        description=agent.description,
        input_schema_payload=object_payload(agent.input_schema or {}, "input_schema"),
        spawn_policy=SpawnPolicy(**agent.spawn_policy or {}),
        limit=agent.limit,
    )
