"""What a run's code calls on: it makes calls, draws values and ends through its journal."""

import asyncio
import weakref
from contextlib import AbstractAsyncContextManager, suppress
from datetime import datetime
from typing import TypeVar, cast

from runtree.errors import RuntreeError, refusal
from runtree.replay import calls, files, mismatches
from runtree.replay.calls import Call
from runtree.replay.history import Originals
from runtree.replay.open_passages import passages
from runtree.replay.secrets import DiscreetExchange
from runtree.tasks.branches import current_branch
from runtree.tasks.tracing import in_span
from runtree.v1.action_pb2 import Action, Grant, Outcome
from runtree.v1.event_pb2 import Drawn, Mismatch
from runtree.values.files import current_tray
from runtree.values.secrets import refuse_secrets

T = TypeVar("T")

# A branch that awaits something of its own on its way out tells nobody when that is over.
UNWINDING_POLL_SECONDS = 0.02


class Journal(DiscreetExchange):
    """One for each time that a run's code starts from the top."""

    __slots__ = ()

    @property
    def is_quiet(self) -> bool:
        """The code has had every outcome that it can use, and has done all that it can with them."""
        is_behind = self.has_history_left or self._arrived or self._held
        return not (self._quiet.is_pending or (is_behind and not self._awaits_new_answer))

    @property
    def has_steps_at_work(self) -> bool:
        """Not those that wait out a back-off."""
        return any(step.number not in self._not_due for step in self._steps())

    @property
    def originals(self) -> Originals | None:
        return self._originals

    def pass_over(self, keys: set[str]) -> None:
        """The code will not make these calls again, so their records are not waited for."""
        for history in filter(None, (self.history, self._originals)):
            for record in filter(None, map(history.find, keys)):
                del history.unmatched[record.call]
        for passage in passages.get():
            passage.made.extend(sorted(keys))
        self._issued += len(keys)
        self._stir()

    def kept(self, kind: type[T]) -> T:
        """This run's one object of a class, for the layers above. It is made at its first use."""
        if kind not in self._kept:
            self._kept[kind] = kind()
        return cast(T, self._kept[kind])

    def now(self) -> datetime:
        return self._host.now()

    def begin(self, home: dict[str, object]) -> None:
        """In the task that is about to call the agent's function, whose globals these are."""
        self._main = asyncio.current_task()
        self.scope.home = self.digester.home = home
        self.scope.on_slow_step = self.put_on_record
        self._host.tray = files.tray_for(self._host.shelf, weakref.WeakMethod(self._reading))
        current_tray.set(self._host.tray)
        if self._arrived:
            self._stir()

    async def call(self, call: Call) -> Outcome:
        """Makes a call, unless the log has it."""
        self.scope.claim_current_task()
        call.branch = branch = current_branch.get()
        if self.scope.closed:
            await self.scope.never_return()
        if self.scope.stopping and not call.attempt:
            await self._refuse_in_clean_up(call)
        if self.secrets:
            self._flush_text(0)
            asked = b"" if call.action is None else call.action.SerializeToString()
            refuse_secrets(self.secrets, call.label.encode() + asked, self.secrets.masked(call.label))
        call.cleans_up = branch is not None and branch.was_stopped
        call.wake = self._loop.create_future()
        try:
            self._issue(call)
            if branch:
                is_old = call.twin is not None or not self._originals
                branch.place.pass_call(call.landmark, is_old, self.digester.of_branch)
            while (outcome := await call.wake) is None:
                call.wake = self._loop.create_future()
                await self._attempt(call)
        except asyncio.CancelledError:
            if self.scope.closed:  # If the host raised it, it has yet to become what the code is to see.
                await self.scope.never_return()
            self._cancelled(call)
            raise
        return outcome

    def draw(self, call: Call, fresh: str, inherits: bool = True) -> str:
        """A call that needs no answer. It gives what the log or the original has, or else records `fresh`."""
        if record := self._look_up(call):
            self._stir()
            return record.drawn
        if self._replaying:
            self._drawn_anew.add(call.label)
        call.number, value = (
            self.history.new_number(call),
            call.twin.drawn if call.twin and inherits else fresh,
        )
        self.report(call.name(Action(draw=Drawn(value=value))))
        return value

    def diverge(self, why: str) -> RuntreeError:
        """Ends a rehearsal's run here, even if a framework catches the error that this gives."""
        error = refusal("DIVERGED", why)
        self._park(Mismatch(error=error.to_proto()))
        return error

    def has_passed(self, patch: str) -> bool:
        """Whether this run, or the one that it is a fork of, got beyond this point before the patch."""
        if self.history.unmatched or self.history.has(patch):
            return not self.history.has(patch)
        originals = None if self.assignment.rehearsal else self._originals  # It is for today's code.
        return originals is not None and originals.has_passed(patch)

    def limit_of(self, number: int) -> str:
        """The shared limit of a step that is at work."""
        return call.limit if (call := self._open.get(number)) else ""

    def step_key(self, number: int) -> str:
        """For a step that is at work."""
        prefix = self.assignment.key_prefix
        if (call := self._open.get(number)) is None:
            raise RuntimeError("step_key is only known inside a step")
        return call.step_key or (
            f"{prefix}/{call.recorded_key}" if prefix else f"{self.scope.run_id}/{number}"
        )

    def put_on_record(self, number: int) -> None:
        """So that a step shows while it runs, and is missed if it is cut off and comes back changed."""
        if (step := self._open.get(number)) and not step.is_on_record:
            self._send(calls.request([step]))

    async def reserve(self, action: Action) -> Grant:
        call = self._open.get(action.during)
        if call is None or call.permit is None:
            raise RuntimeError("call a model inside ctx.step: replay would otherwise make the call again")
        if self.scope.stopping:
            raise refusal("RUN_ENDED", "the run is stopping, so it cannot call a model")
        self.put_on_record(call.number)
        return await self._host.reserve(action, call.permit)

    async def wind_down(self, returned: bool) -> None:
        """For when the agent's function is over. Its other branches are cancelled, and may run last steps."""
        self._ending = True
        if not self.scope.has_branches:
            return
        if returned:  # Spawns that those are about to make still count.
            self._returning = True
            self._stir()
            await self._until_quiet()
            if not self.has_history_left:
                self._release()
            self._returning = False
        with suppress(TimeoutError):
            async with asyncio.timeout(self.assignment.cleanup_seconds):
                self._stir()  # A cancel may be on its way through the branches already.
                self.scope.cancel_strays()
                await self._until_quiet()
                while (cancelled := self.scope.cancel_strays()) or self._is_winding_down:
                    if cancelled:
                        self._stir()
                    await asyncio.wait([self._until_quiet()], timeout=UNWINDING_POLL_SECONDS)

    def finish(self, last: Action) -> None:
        """Ends the run's code, with all its tasks. The action is a `finish` or a `continue_as_new`."""
        request = last.finish
        self._flush_text(0)
        if self.history.unmatched:
            self._drop_what_may_be()
        if first := next(iter(self.history.unmatched.values()), None):
            # It got further the last time, so this is no longer the same code.
            now = f"raises {request.error.message}" if request.HasField("error") else "ends before it"
            where = f"{mismatches.was(first)}, and the code now {now}"
            return self._park(mismatches.mismatch(where, request.error.traceback))
        self._held = [held for held in self._held if isinstance(held, Action)]
        self._release()
        for call in [call for call in self._open.values() if call.receives]:
            self._record_cancel(call)  # So that a message on its way to the code counts as unread.
        # Reports are skipped by their count, which an edit may have changed.
        for latest in filter(None, (self._last_state, self._last_labels)):
            self._send(latest)
        return self._stop(last)

    @property
    def _is_winding_down(self) -> bool:
        """Until the code is quiet, one branch's end may still be on its way to another's `finally` block."""
        return bool(self._quiet.is_pending or self._steps() or self.scope.is_unwinding)

    def _reading(self) -> AbstractAsyncContextManager[None]:
        return self._quiet.put_off(self._on_quiet)

    def _until_quiet(self) -> asyncio.Future[None]:
        self._when_quiet = self._loop.create_future()
        return self._when_quiet

    async def _refuse_in_clean_up(self, call: Call) -> None:
        if call.branch and not call.branch.was_stopped and (task := asyncio.current_task()):
            self._stop_passed_on |= task is self._main
            task.cancel()
        await asyncio.sleep(0.01)  # Or code that swallows errors would hold the event loop.
        raise refusal("RUN_ENDED", f"the run is stopping, so it can run steps, but not make {call.label}")

    async def _traced(self, call: Call) -> Action:
        assert call.attempt
        with in_span(self.assignment.traceparent, call.number):
            return await call.attempt(call)

    async def _attempt(self, call: Call) -> None:
        assert call.attempt
        async with self._host.attempt(call) as call.permit:
            began = self._loop.time()
            try:
                attempted = await (self._traced(call) if self.assignment.traceparent else call.attempt(call))
            finally:
                if self._streams:
                    self._flush_text(call.number)
            call.is_on_record = True
            if attempted.HasField("retry"):
                call.failures += 1
                self._not_due.add(call.number)
            else:
                elapsed = attempted.step.elapsed
                elapsed.seconds, elapsed.nanos = divmod(round((self._loop.time() - began) * 1e9), 10**9)
            self._send(call.name(attempted))
