"""A run's secrets. Getting one is no call, so it leaves no record, and replay gets today's value."""

import asyncio
from typing import cast

from runtree.errors.secrets import MaskedStream
from runtree.replay.calls import Wait
from runtree.replay.impasses import CautiousExchange
from runtree.tasks.scope import contain
from runtree.v1.action_pb2 import Action


class DiscreetExchange(CautiousExchange):
    __slots__ = ()

    async def secret(self, name: str, step: int) -> str:
        if self.scope.closed:
            await self.scope.never_return()
        try:
            value = await (self._for_step(name, step) if step else self._for_branch(name))
        except asyncio.CancelledError:
            if self.scope.closed:  # If the host raised it, it has yet to become what the code is to see.
                await self.scope.never_return()
            raise
        self.secrets.add(name, value)
        if not step:  # Replay skips steps, so it would not know those that they got.
            self.digester.learn(name, value)
        return value

    def report(self, action: Action) -> None:
        if self.secrets and action.HasField("text"):
            return self._write(action)
        if self._streams and action.report:  # Numbered reports have to stay in order.
            self._flush_text(0)
        return super().report(action)

    async def _for_step(self, name: str, step: int) -> str:
        while not isinstance(found := await self._host.find_secret(name, step), str):
            permit = call.permit if (call := self._open.get(step)) else None
            await (permit.step_aside(found) if permit else found())
        return found

    async def _for_branch(self, name: str) -> str:
        """Branches get theirs in the order asked, so they go on in the same order on replay."""
        self.scope.claim_current_task()
        self._flush_text(0)
        self._secret_turn = self._secret_turn or asyncio.Lock()
        async with self._secret_turn:
            try:
                while not isinstance(found := await self._fetch(name), str):
                    self._lacks_secret = True
                    await found()
            finally:
                self._lacks_secret = False
                self._stir()
        return found

    async def _fetch(self, name: str) -> str | Wait:
        """No outcome is delivered meanwhile, so to the code it takes no time."""
        async with self._quiet.put_off(self._on_quiet):  # Contained, or gRPC's tasks would be branches.
            found, raised = await contain(lambda: self._host.find_secret(name, 0), is_async=True)
        if raised:
            raise raised
        return cast(str | Wait, found)

    def _write(self, action: Action) -> None:
        stream, _ = self._streams.get(action.during) or (MaskedStream(self.secrets), None)
        self._streams[action.during] = stream, action
        stream.add(action.text)
        # Replay skips a numbered report whole, so such a one is kept back whole, and joins the next.
        if not (action.report and stream.is_in_doubt):
            self._pass_on_text(stream.take(), action)

    def _flush_text(self, step: int) -> None:
        """Where replay does it too: at the code's next call or its end, or at the end of a step's attempt."""
        if step in self._streams:
            stream, latest = self._streams.pop(step) if step else self._streams[step]
            self._pass_on_text(stream.take(flush=True), latest)

    def _pass_on_text(self, text: str, latest: Action) -> None:
        if text:
            super().report(Action(text=text, report=latest.report, during=latest.during))
