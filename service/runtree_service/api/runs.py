"""RunService."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TypeVar

from google.protobuf.message import Message

from runtree.errors import refusal
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.store_pb2 import Command
from runtree_projections import words
from runtree_service import schemas
from runtree_service.api.event_pages import alone, paged
from runtree_service.api.gate import needs
from runtree_service.api.sizes import MAX_MESSAGE_BYTES, cut_error
from runtree_service.domain.commands import commands, spawning
from runtree_service.domain.commands.access import READ, WRITE, Caller
from runtree_service.domain.commands.responses import response_to
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.commands import Commands
from runtree_service.engine.reading.past import PastRuns
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.reading.watches import Watches
from runtree_service.engine.starts import Starts

Response = TypeVar("Response", bound=Message)

DEFAULT_PAGE, MAX_PAGE = 100, 500
MAX_SEARCH_WORDS = 32


class RunService:
    """One handler per RPC."""

    def __init__(
        self,
        starts: Starts,
        commands: Commands,
        readers: Readers,
        projector: Projector,
        watches: Watches,
        past: PastRuns,
        rules: Rules,
    ) -> None:
        self._starts = starts
        self._commands = commands
        self._readers = readers
        self._projector = projector
        self._watches = watches
        self._past = past
        self._rules = rules

    @needs(WRITE)
    async def start_run(
        self, request: rpc.StartRunRequest, caller: Caller
    ) -> AsyncIterator[rpc.StartRunResponse]:
        accepted = await self._start(request, caller, request.after_sequence)
        reader = self._readers.of(accepted.run_id)
        if request.after_sequence:
            await reader.check(caller, request.after_sequence, "after_sequence")
        yield rpc.StartRunResponse(accepted=accepted)
        if not request.result_only:
            async with aclosing(reader.events(request.after_sequence, request.include_descendants)) as events:
                async for event in events:
                    yield rpc.StartRunResponse(event=event)
        yield rpc.StartRunResponse(result=await reader.result(request.include_descendants))

    @needs(WRITE)
    async def create_run(self, request: rpc.CreateRunRequest, caller: Caller) -> rpc.CreateRunResponse:
        accepted = await self._start(request, caller, 0)
        return rpc.CreateRunResponse(run_id=accepted.run_id, deduplicated=accepted.deduplicated)

    @needs(WRITE)
    async def fork_run(self, request: rpc.ForkRunRequest, caller: Caller) -> rpc.ForkRunResponse:
        accepted = await self._starts.fork(caller, request)
        return rpc.ForkRunResponse(run_id=accepted.run_id, deduplicated=accepted.deduplicated)

    @needs(READ)
    async def watch_run(
        self, request: rpc.WatchRunRequest, caller: Caller
    ) -> AsyncIterator[rpc.WatchRunResponse | None]:
        reader = self._readers.of(request.run_id)
        await reader.check(caller, request.after_sequence, "after_sequence")
        yield None
        if not request.result_only:
            async with aclosing(reader.pages(request.after_sequence, request.include_descendants)) as pages:
                async for page in pages:
                    for response in paged(page) if request.in_pages else map(alone, page):
                        yield response
        yield rpc.WatchRunResponse(result=await reader.result(request.include_descendants))

    @needs(READ)
    async def watch_runs(
        self, request: rpc.WatchRunsRequest, caller: Caller
    ) -> AsyncIterator[rpc.WatchRunsResponse | None]:
        projector = self._projector
        check_filter(request.filter)
        await projector.catch_up()
        if not 0 <= request.after_position <= projector.position:
            raise refusal("INVALID_FIELD", f"the log ends at position {projector.position}", "after_position")
        yield None
        async with aclosing(self._watches.follow(caller, request.filter, request.after_position)) as news:
            async for changes in news:
                yield changes

    @needs(READ)
    async def get_run(self, request: rpc.GetRunRequest, caller: Caller) -> rpc.GetRunResponse:
        reader = self._readers.of(request.run_id)
        response = await reader.get(caller, request.include_descendants, request.as_of_sequence)
        if request.include_descendants:
            checks.size(response.ByteSize(), MAX_MESSAGE_BYTES, "include_descendants")
        return response

    @needs(READ)
    async def list_runs(self, request: rpc.ListRunsRequest, caller: Caller) -> rpc.ListRunsResponse:
        check_filter(request.filter)
        size, before = page_bounds(request.page_size, request.page_token)
        return await self._projector.page(caller, request.filter, size, before, request.include_total)

    @needs(WRITE)
    async def spawn_children(
        self, request: rpc.SpawnChildrenRequest, caller: Caller
    ) -> rpc.SpawnChildrenResponse:
        if request.dry_run:
            reader = self._readers.of(request.run_id)
            await reader.require_own(caller)
            past = await self._past.read(caller.tenant, request)

            def plan(tree: Tree) -> rpc.SpawnChildrenResponse:
                commands.require_external(tree.run(request.run_id))
                return spawning.dry_run(tree, tree.run(request.run_id), request, self._rules, past)

            decision = schemas.Decision()
            return await decision.complete(lambda: reader.read(lambda tree: decision.attempt(plan, tree)))
        command = Command(run_id=request.run_id, spawn=request)
        return await self._command(command, caller, rpc.SpawnChildrenResponse)

    @needs(WRITE)
    async def poll_children(
        self, request: rpc.PollChildrenRequest, caller: Caller
    ) -> rpc.PollChildrenResponse:
        command = Command(run_id=request.run_id, poll=request)
        return await self._command(command, caller, rpc.PollChildrenResponse)

    @needs(WRITE)
    async def wait_for_children(
        self, request: rpc.WaitForChildrenRequest, caller: Caller
    ) -> AsyncIterator[rpc.WaitForChildrenResponse | None]:
        if not request.WhichOneof("kind"):
            raise refusal("INVALID_FIELD", "give either spawn or poll", "kind")
        yield None
        if request.HasField("spawn"):
            yield rpc.WaitForChildrenResponse(spawn=await self.spawn_children(request.spawn, caller))
        else:
            yield rpc.WaitForChildrenResponse(poll=await self.poll_children(request.poll, caller))

    @needs(WRITE)
    async def finish_run(self, request: rpc.FinishRunRequest, caller: Caller) -> rpc.FinishRunResponse:
        cut_error(request.error)
        command = Command(run_id=request.run_id, finish=request)
        return await self._command(command, caller, rpc.FinishRunResponse)

    @needs(WRITE)
    async def cancel_run(self, request: rpc.CancelRunRequest, caller: Caller) -> rpc.CancelRunResponse:
        command = Command(run_id=request.run_id, cancel=request)
        return await self._command(command, caller, rpc.CancelRunResponse)

    @needs(WRITE)
    async def pause_run(self, request: rpc.PauseRunRequest, caller: Caller) -> rpc.PauseRunResponse:
        command = Command(run_id=request.run_id, pause=request)
        return await self._command(command, caller, rpc.PauseRunResponse)

    @needs(WRITE)
    async def resume_run(self, request: rpc.ResumeRunRequest, caller: Caller) -> rpc.ResumeRunResponse:
        command = Command(run_id=request.run_id, resume=request, user=caller.user)
        return await self._command(command, caller, rpc.ResumeRunResponse)

    async def _start(
        self, request: rpc.StartRunRequest | rpc.CreateRunRequest, caller: Caller, after_sequence: int
    ) -> rpc.Accepted:
        ttl = None
        if request.HasField("idempotency_ttl") and not (
            ttl := checks.duration(request.idempotency_ttl, "idempotency_ttl")
        ):
            raise refusal("INVALID_FIELD", "must be above 0", "idempotency_ttl")
        if after_sequence < 0:
            raise refusal("INVALID_FIELD", "must not be negative", "after_sequence")
        return await self._starts.start(
            caller, request.spec, request.idempotency_key, ttl, after_sequence > 0
        )

    async def _command(self, command: Command, caller: Caller, kind: type[Response]) -> Response:
        reader = self._readers.of(command.run_id)
        if command.HasField("cancel") and (root := await reader.root()).rehearsal:
            caller.require_may_rehearse(root, command.run_id)
        else:
            await reader.require_own(caller)
        reply = await self._commands.send(command)
        if reply.HasField("response"):
            return kind.FromString(reply.response)
        found = await reader.until(lambda tree: response_to(tree, command, reply.call, self._rules))
        assert isinstance(found, kind)
        return found


def page_bounds(page_size: int, page_token: str, first: int = 2**63 - 1) -> tuple[int, int]:
    if page_size < 0:
        raise refusal("INVALID_FIELD", "must not be negative", "page_size")
    if page_token and not (page_token.isascii() and page_token.isdigit() and len(page_token) < 19):
        raise refusal("INVALID_FIELD", "is not a next_page_token from this server", "page_token")
    return min(page_size or DEFAULT_PAGE, MAX_PAGE), int(page_token or first)


def check_filter(which: rpc.RunFilter) -> None:
    for prefix, part in (("filter", which), ("filter.usage", which.usage)):
        for given, value in part.ListFields():
            if isinstance(value, str):
                check = checks.day if given.name.endswith("_day") else checks.name
                check(value, f"{prefix}.{given.name}")
    if which.text and not words.phrases(which.text):  # It would match every run.
        raise refusal("INVALID_FIELD", "has no letter or digit to search for", "filter.text")
    if len(words.phrases(which.text)) > MAX_SEARCH_WORDS:
        raise refusal("TOO_LARGE", f"give up to {MAX_SEARCH_WORDS} words", "filter.text")
    checks.labels(which.labels, "filter.labels")
    for field in ("spawned_after", "spawned_before"):
        try:
            getattr(which, field).ToMicroseconds()
        except ValueError:
            raise refusal(
                "INVALID_FIELD", "is not a time in the years 1 to 9999", f"filter.{field}"
            ) from None
