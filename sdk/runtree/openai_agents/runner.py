"""The framework's own runner does the work. It is given a model provider, hooks and a session of ours."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import agents
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from runtree import adapters
from runtree.openai_agents import refusals, sessions
from runtree.openai_agents.conversation import Turn
from runtree.openai_agents.hooks import Hooks
from runtree.openai_agents.models import ANY_MODEL, Models

# How many of the framework's runs are open here. None outside our Runner.
_depth: ContextVar[int | None] = ContextVar("depth_of_agents", default=None)


class Runner(agents.Runner):
    """As the framework's. In a Runtree run, each model request and tool call is a step."""

    @classmethod
    async def run(cls, *args: Any, **options: Any) -> agents.RunResult:
        with _durably():
            return await super().run(*args, **options)

    @classmethod
    def run_sync(cls, *args: Any, **options: Any) -> agents.RunResult:
        with _durably():
            return super().run_sync(*args, **options)

    @classmethod
    def run_streamed(cls, *args: Any, **options: Any) -> agents.RunResultStreaming:
        with _durably():
            return super().run_streamed(*args, **options)


@contextmanager
def _durably() -> Iterator[None]:
    """Through the default runner, since `as_tool` and guardrails in other modules use the plain Runner."""
    if not adapters.current():
        yield
        return
    if not isinstance(plain := get_default_agent_runner(), _DurableRunner):
        set_default_agent_runner(_DurableRunner(plain))
    token = _depth.set(_depth.get() or 0)
    try:
        yield
    finally:
        _depth.reset(token)


class _DurableRunner(AgentRunner):
    def __init__(self, plain: AgentRunner) -> None:
        self._plain = plain

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> agents.RunResult:
        if _depth.get() is None:
            return await self._plain.run(starting_agent, input, **options)
        run = _Run(starting_agent, input, options)
        async with run.turn.open():
            with run.section():
                return await self._plain.run(starting_agent, input, **run.options)

    def run_sync(self, starting_agent: Any, input: Any, **options: Any) -> agents.RunResult:
        if _depth.get() is None:
            return self._plain.run_sync(starting_agent, input, **options)
        return adapters.from_thread(partial(self.run, starting_agent, input, **options))

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> agents.RunResultStreaming:
        if _depth.get() is None:
            return self._plain.run_streamed(starting_agent, input, **options)
        run, inside = _Run(starting_agent, input, options), copy_context()

        def start() -> agents.RunResultStreaming:
            with ExitStack() as stack:  # The section lasts as long as the framework's task.
                stack.enter_context(run.section())
                result = self._plain.run_streamed(starting_agent, input, **run.options)
                assert result.run_loop_task
                section = stack.pop_all()
                result.run_loop_task.add_done_callback(lambda _: section.close(), context=inside)
                return result

        result = inside.run(start)
        if run.turn.is_wanted and (loop := result.run_loop_task):
            result.run_loop_task = asyncio.create_task(run.turn.follow(result, loop))
            result.run_loop_task.add_done_callback(lambda _: loop.cancel())
        return result


class _Run:
    """One run of the framework's, and the options that make it durable."""

    def __init__(self, agent: agents.Agent[Any], given: Any, options: dict[str, Any]) -> None:
        refusals.check_run(given, options)
        refusals.check_agent(agent)
        self._agent, self._given, self._depth = agent, given, _depth.get() or 0
        config, session = options.get("run_config") or {}, options.get("session")
        config = agents.RunConfig(**config) if isinstance(config, dict) else config
        self._models = models = Models(agent, config, streams=not self._depth)
        is_at_provider = options.get("previous_response_id") or options.get("auto_previous_response_id")
        self.turn = Turn(agent, given, models, not (self._depth or session is not None or is_at_provider))
        is_untraced = config.tracing_disabled or adapters.is_replaying()
        self.options: dict[str, Any] = options | {
            "run_config": replace(
                config, model=ANY_MODEL, model_provider=models, tracing_disabled=is_untraced
            ),
            "hooks": Hooks(options.get("hooks"), models, self.turn),
        }
        if session is not None or self.turn.is_wanted:
            self.options["session"] = self.turn if session is None else sessions.recorded(session)

    @contextmanager
    def section(self) -> Iterator[None]:
        context = self.options.get("context")
        context = context.context if isinstance(context, agents.RunContextWrapper) else context
        token = _depth.set(self._depth + 1)
        try:
            label = f"a run of {self._agent.name}"
            with adapters.section(label, {"input": self._given}, unseen=[context]) as section:
                self._models.context_looks = section.looks
                yield
        finally:
            _depth.reset(token)
