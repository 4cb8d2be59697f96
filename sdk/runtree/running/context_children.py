"""The part of `ctx` that starts children and waits for them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from runtree.agents import decisions
from runtree.agents.decisions import DecideOptions, Decision, Questions
from runtree.agents.definitions import CodeAgent, In
from runtree.agents.results import Child, Out, Result, in_order, never_started, to_result
from runtree.agents.specs import NO_PROMPT, Mode, Options, Spec, When, poll_request, spawn_request
from runtree.errors import from_proto
from runtree.replay import passages
from runtree.replay.journal import Journal
from runtree.running.defaults import keep_made_fields
from runtree.v1.action_pb2 import Action, Outcome
from runtree.values.shapes import Shape


class Children(ABC):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._shapes: dict[str, Shape | None] = {}  # Of each child's value.

    @overload
    async def spawn(
        self,
        agent: str | CodeAgent[In, Out],
        prompt: In = ...,
        *,
        mode: Literal["wait", "inline"] = ...,
        **o: Unpack[Options],
    ) -> Result[Out]: ...
    @overload
    async def spawn(
        self,
        agent: str | CodeAgent[In, Out],
        prompt: In = ...,
        *,
        mode: Literal["poll", "detach"],
        **o: Unpack[Options],
    ) -> Child[Out]: ...
    async def spawn(
        self, agent: str | CodeAgent, prompt: Any = NO_PROMPT, *, mode: Mode = "wait", **o: Unpack[Options]
    ) -> Result | Child:
        """Spawns one child. Raises if it is refused; a child that fails is a result like any other."""
        child: Result | Child = (await self.spawn_many(agent, [prompt], mode=mode, **o))[0]
        if child.error and not child.run_id:
            raise child.error
        return child

    @overload
    async def spawn_many(
        self,
        agent: str | CodeAgent[In, Out] | Sequence[Spec[Out]],
        prompts: Sequence[In] = ...,
        *,
        mode: Literal["wait", "inline"] = ...,
        max_concurrency: int = ...,
        **options: Unpack[Options],
    ) -> list[Result[Out]]: ...
    @overload
    async def spawn_many(
        self,
        agent: str | CodeAgent[In, Out] | Sequence[Spec[Out]],
        prompts: Sequence[In] = ...,
        *,
        mode: Literal["poll", "detach"],
        max_concurrency: int = ...,
        **options: Unpack[Options],
    ) -> list[Child[Out]]: ...
    async def spawn_many(
        self,
        agent: str | CodeAgent | Sequence[Spec],
        prompts: Sequence[Any] = (),
        *,
        mode: Mode = "wait",
        max_concurrency: int = 0,
        **options: Unpack[Options],
    ) -> list[Any]:
        """Spawns a batch: one agent with many prompts, or one `Spec` per child.

        Returns a `Result` (wait, inline) or a `Child` (poll, detach) for each, refused ones included.
        If a cap would refuse any, it starts none and raises `LimitExceeded`.
        """
        if isinstance(prompts, str) or (not isinstance(agent, str | CodeAgent) and (prompts or options)):
            raise TypeError("spawn_many takes an agent and a list of prompts, or only a list of Spec")
        if isinstance(agent, str | CodeAgent):
            agent = [Spec(agent, prompt, **options) for prompt in prompts]
        specs = agent
        if not specs:
            return []
        self._refuse_inside_step()
        if mode in ("poll", "detach"):
            passages.refuse_inside(f"a {mode} spawn")
        await keep_made_fields(specs, self._journal)
        names = ", ".join(dict.fromkeys(spec.proto.agent for spec in specs))
        action = Action(spawn=spawn_request(specs, mode, max_concurrency))
        outcome = await self._call(f"a {mode} spawn of {len(specs)} ({names[:100]})", action)
        answers: list[Result | Child] = []
        for spec, child in zip(specs, outcome.spawn.children, strict=False):
            self._shapes[child.child_run_id] = spec.gives
            error = from_proto(child.error) if child.HasField("error") else None
            if mode in ("poll", "detach"):
                answers.append(Child(child.child_run_id, child.deduplicated, error))
            else:
                answers.append(never_started(error) if error else to_result(child.result, spec.gives))
        return answers

    async def poll(
        self,
        children: Sequence[Child[Out]] | None = None,
        *,
        timeout: float | None = None,
        return_when: When = "all",
    ) -> list[Result[Out]]:
        """Waits for children (default: all in poll mode), and returns their results in the order asked.

        One that has not ended by then has only its `run_id` and `status`, and goes on.
        """
        passages.refuse_inside("ctx.poll")
        run_ids = [child.run_id for child in children or () if child.run_id]
        results = []
        if run_ids or children is None:
            outcome = await self._call("a poll", Action(poll=poll_request(run_ids, timeout, return_when)))
            results = in_order(outcome.poll, run_ids, self._shapes)
        if children is None:
            return results
        started = iter(results)
        return [next(started) if child.run_id else never_started(child.error) for child in children]

    async def cancel(self, children: Sequence[Child[Any]]) -> None:
        """Cancels those of these children that have not ended, and waits until they have cleaned up."""
        passages.refuse_inside("ctx.cancel")
        if run_ids := [child.run_id for child in children if child.run_id]:
            await self._call("a cancel", Action(cancel_children=poll_request(run_ids, None, "all")))

    async def decide(
        self, data: object, asked: Questions, /, **o: Unpack[DecideOptions]
    ) -> dict[str, Decision]:
        """Answers each question about the data, with probabilities. Below `min_confidence` a person does."""
        spec = decisions.spec_of(data, asked, o)
        return decisions.read((await self.spawn_many([spec], max_concurrency=1))[0])  # So that it may queue.

    @abstractmethod
    async def _call(self, label: str, action: Action) -> Outcome: ...

    @abstractmethod
    def _refuse_inside_step(self) -> None: ...
