"""What an agent's code can do."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn, overload
from uuid import UUID

from runtree.agents import talk
from runtree.agents.policies import Policy, Step, backoff, marks_of
from runtree.agents.results import Out
from runtree.agents.specs import duration
from runtree.agents.talk import Message
from runtree.errors import from_proto, refusal
from runtree.errors.causes import coming_from
from runtree.replay import draws, exceptions, old_digests, passages
from runtree.replay.arguments import Transparent, code_of
from runtree.replay.calls import QUESTION, Call, arguments_of
from runtree.replay.journal import Journal
from runtree.replay.old_digests import OldDigest
from runtree.replay.open_passages import innermost
from runtree.running.context_children import Children
from runtree.running.continuing import ContinueAsNew, require_may_continue
from runtree.running.records import record_of
from runtree.running.relay import Relay
from runtree.runs import PATCH
from runtree.tasks.scope import Attempted, current_step
from runtree.v1.action_pb2 import Action, Ask, Outcome, Receive, Retry
from runtree.v1.kept_pb2 import KeptBack
from runtree.v1.label_pb2 import Labelled
from runtree.v1.run_pb2 import Usage
from runtree.values import check_text, object_payload, with_files
from runtree.values.files import File
from runtree.values.secrets import check_name, hidden, refuse_secrets
from runtree.values.shapes import Shape

if TYPE_CHECKING:
    import httpx2
    from pydantic import SecretStr


class Context(Children, Transparent):
    """One run's way to the world. After a crash the code runs again from the top, and each call
    that is already recorded returns what it returned before. So do all I/O inside `step`."""

    def __init__(self, journal: Journal, deps: Any = None) -> None:
        super().__init__(journal)
        self.run_id = journal.scope.run_id
        self.deps = journal.digester.deps = deps
        self.is_continuing = False
        self._relay = Relay(journal)
        self._labelled: Labelled | None = None
        self._times_kept = 0
        self._draws_in_step: dict[int, int] = {}
        self._patches: dict[str, bool] = {}

    @cached_property
    def params(self) -> dict[str, Any]:
        """The run's parameters, as its caller gave them."""
        return with_files(self._journal.assignment.assigned.params_payload.json) or {}

    @cached_property
    def files(self) -> list[File]:
        """Those that the run was given."""
        return [File.from_proto(file) for file in self._journal.assignment.assigned.files]

    @property
    def tenant(self) -> str:
        return self._journal.assignment.tenant

    @property
    def user(self) -> str:
        """Who started the tree."""
        return self._journal.assignment.user

    @property
    def is_rehearsal(self) -> bool:
        """For code outside steps, which a rehearsal runs like any replay."""
        return self._journal.assignment.rehearsal

    @cached_property
    def labels(self) -> Mapping[str, str]:
        """The run's own, and those that it inherits."""
        return dict(sorted(self._journal.assignment.assigned.labels.items()))

    @cached_property
    def _state(self) -> dict[str, Any]:
        return with_files(self._journal.assignment.state_payload.json) or {}

    @overload
    async def step(
        self, name: str, function: Step[..., Awaitable[Out]], /, *args: Any, **kwargs: Any
    ) -> Out: ...
    @overload
    async def step(self, name: str, function: Step[..., Out], /, *args: Any, **kwargs: Any) -> Out: ...
    @overload
    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs `function` (a sync one in a thread) and records what it returns or raises.

        The value comes back as JSON decodes it or, for a @step function, as its return annotation.
        That holds the first time too.
        """
        self._refuse_inside_step()
        digester, (policy, shape, depends_on) = self._journal.digester, marks_of(function)

        def old_digest() -> OldDigest:
            is_shared = partial(digester.is_shared, function)
            return old_digests.of_step(digester.tree_ids, function, args, kwargs, is_shared)

        call = Call("", digester.of_step(function, args, kwargs, depends_on), old_digest=old_digest)
        # It could act on its key before a record that is only made then is durable.
        code = getattr(code_of(function), "__code__", None)
        call.reads_its_key = code is not None and "step_key" in code.co_names
        if depends_on is not None:
            call.all_arguments = cache(partial(digester.of_step, function, args, kwargs))
        is_async = inspect.iscoroutinefunction(function)
        run = partial(policy.attempt, lambda: function(*args, **kwargs), is_async)
        return await self._step(call, name, run, policy, shape, once=True)

    @property
    def step_key(self) -> str:
        """Inside a step: a key that stays the same whenever the step runs again."""
        key = self._journal.step_key(number := current_step.get())
        self._relay.on_loop(self._journal.put_on_record, number)
        return key

    def now(self) -> datetime:
        """The time in UTC. Outside steps it is recorded, so a replay or a retry gets the same."""
        return self._journal.now() if current_step.get() else self._relay.from_loop(draws.now)

    def uuid(self) -> UUID:
        """A random UUID, which is the same on replay and in a retry."""
        return UUID(bytes=self._random_bytes(), version=4)

    def random(self) -> float:
        """A random number from 0 up to 1, which is the same on replay and in a retry."""
        return (int.from_bytes(self._random_bytes()[:7]) >> 3) / 2**53

    async def patched(self, name: str) -> bool:
        """For changing code under live runs: false for a run that had already passed this point."""
        self._refuse_inside_step()
        journal, label = self._journal, PATCH + repr(check_text(name, "name")[:100])
        if name not in self._patches:
            self._patches[name] = not journal.has_passed(label)
            if self._patches[name]:  # A draw is on record before any later call, which a step may not be.
                journal.draw(Call(label, old_digest=partial(old_digests.of_action, (), Action())), "true")
        return self._patches[name]

    def pin(self, name: str, text: str) -> str:
        """The text that this run first pinned here, also after a deploy. A retry or a fork pins its own."""
        self._refuse_inside_step()
        return self._relay.from_loop(partial(draws.pin, name=name, text=text))

    async def sleep(self, seconds: float) -> None:
        """Sleeps until a recorded time, so a restart does not start the sleep again."""
        await self._call("a sleep", Action(sleep=duration(seconds)))

    async def receive(self, topic: str = "", timeout: float | None = None) -> Message | None:
        """The next message on a topic, or None at the timeout. If it is cancelled, it consumes nothing."""
        passages.refuse_inside("ctx.receive")
        receive = Receive(topic=check_text(topic, "topic"), timeout=duration(timeout))
        outcome = await self._call(f"a receive on {topic[:100]!r}", Action(receive=receive))
        return talk.to_message(outcome.message) if outcome.HasField("message") else None

    async def send(
        self, run_id: str, text: str = "", *, data: object = None, topic: str = "", interrupt: bool = False
    ) -> None:
        """Sends a message to a live run of the same tree."""
        passages.refuse_inside("ctx.send")
        await self._call("a send", Action(send=talk.send_request(run_id, text, data, topic, interrupt)))

    async def ask(
        self, text: str, schema: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> Any:
        """Asks a person, and returns the value of their answer. A refusal or a timeout raises `Declined`."""
        ask = Ask(text=check_text(text, "text"), timeout=duration(timeout))
        if schema is not None:
            ask.schema_payload.CopyFrom(object_payload(schema, "schema"))
        return talk.value_of((await self._call(QUESTION, Action(ask=ask))).answer)

    async def secret(self, name: str) -> "SecretStr":
        """The user's secret, or else the tenant's. If there is none it asks, and waits until one is put."""
        return hidden(await self._journal.secret(check_name(name), current_step.get()))

    async def continue_as_new(self, input: object = None) -> NoReturn:
        """Ends the function, and starts it again with no history: with this input, or else the same."""
        require_may_continue(self.run_id)
        self.is_continuing = True
        raise ContinueAsNew(input)

    def emit(self, text: str) -> None:
        """Streams text to watchers. It is the run's partial answer if the run is stopped."""
        self._relay.report(Action(text=check_text(text, "text")))

    def report_usage(self, *, input_tokens: int = 0, output_tokens: int = 0, cost_micros: int = 0) -> None:
        """Adds to what the run has spent."""
        if min(input_tokens, output_tokens, cost_micros) < 0:
            raise refusal("INVALID_FIELD", "must not be negative", "usage")
        usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens, cost_micros=cost_micros)
        self._relay.report(Action(usage=usage))

    def keep_back(self, share: float) -> None:
        """Keeps this share of the run's budget, from 0 to 1, for its own calls. No child can spend it."""
        self._refuse_inside_step()
        if not 0 <= share <= 1:
            raise refusal("INVALID_FIELD", f"must be between 0 and 1, not {share}", "share")
        self._times_kept += 1
        kept = KeptBack(share=share, number=self._times_kept)
        self._relay.on_loop(self._journal.report, Action(keep_back=kept))

    def http_client(self) -> "httpx2.AsyncClient":
        """For the OpenAI or Anthropic SDK. Requests that it sends inside a step are held to the budgets."""
        from runtree.metered.client import new_client  # Slow to import, and most agents never need it.

        return new_client(self._journal.scope.loop)

    @property
    def state(self) -> Mapping[str, Any]:
        """The run's durable state, which its result carries. Change it with `update_state`."""
        return self._state

    def update_state(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Sets keys of the state."""
        self._refuse_inside_step()
        changes = {**(changes or {}), **more}
        if innermost():  # Parallel nodes, each in its thread, would lose each other's keys.
            self._relay.from_loop(lambda _: self._set_state(changes))
        else:
            self._set_state(changes)

    def _set_state(self, changes: Mapping[str, Any]) -> None:
        state = object_payload({**self._state, **changes}, "state")
        if self._journal.secrets:
            refuse_secrets(self._journal.secrets, state.json.encode(), "the state")
        self._state = with_files(state.json)
        passages.note_state(self._journal, {key: self._state[key] for key in changes if key in self._state})
        self._relay.report(Action(state_payload=state))

    def label(self, labels: Mapping[str, str] | None = None, /, **more: str) -> None:
        """Adds or changes labels of the run. Its later usage and later children have them too."""
        self._refuse_inside_step()
        given, before = {**(labels or {}), **more}, self._labelled or Labelled()
        for name, value in given.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise TypeError(f"a label's name and value must be text, and those of {name!r:.100} are not")
            pair = check_text(f"{name}={value}", "labels")
            if self._journal.secrets:
                refuse_secrets(self._journal.secrets, pair.encode(), "a label")
        self._labelled = Labelled(labels={**before.labels, **given}, number=before.number + 1)
        self.labels = dict(sorted({**self.labels, **given}.items()))
        self._relay.on_loop(self._journal.report, Action(label=self._labelled))

    async def _step(
        self,
        call: Call,
        name: str,
        run: Callable[[int], Awaitable[Attempted]],
        policy: Policy,
        shape: Shape | None,
        once: bool = False,
    ) -> Any:
        name = check_text(name[:100], "name")
        if shape:
            shape.check()  # Before the step has its effect.

        async def attempt(call: Call) -> Action:
            if call.permit and call.permit.refusal:
                return Action(step=record_of(name, None, call.permit.refusal, shape))
            self._draws_in_step.pop(call.number, None)
            value, raised = await run(call.number)
            record = record_of(name, value, raised, shape)
            if policy.retries(raised, call.failures):
                return Action(retry=Retry(error=record.error, after=duration(backoff(call.failures + 1))))
            if call.about:
                record.MergeFrom(call.about)
            return Action(step=record)

        call.label, call.attempt, call.limit = f"the step {name!r}", attempt, policy.limit
        call.read_only = policy.read_only
        outcome = await (passages.call_once if once else Journal.call)(self._journal, call)
        if (step := outcome.step).HasField("error"):
            raise coming_from(exceptions.rebuild(step), call=outcome.call)
        value = with_files(step.value)
        return shape.load(value, "value") if shape else value

    async def _call(self, label: str, action: Action) -> Outcome:
        self._refuse_inside_step()
        digester = self._journal.digester
        old_digest = partial(old_digests.of_action, digester.tree_ids, action)
        call = Call(label, digester.of_values(arguments_of(action)), action, old_digest=old_digest)
        outcome = await passages.call_once(self._journal, call)
        if outcome.HasField("error"):
            raise coming_from(from_proto(outcome.error), call=outcome.call)
        return outcome

    def _random_bytes(self) -> bytes:
        if not (step := current_step.get()):
            return self._relay.from_loop(draws.random_bytes)
        count = self._draws_in_step[step] = self._draws_in_step.get(step, 0) + 1
        return draws.expand(self.step_key, count)

    def _refuse_inside_step(self) -> None:
        if current_step.get():
            raise RuntimeError(
                "a step cannot spawn, poll, sleep, step, talk or set state or labels: replay would skip it"
            )
