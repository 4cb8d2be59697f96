"""Carries out one turn's tool calls, within what the run was granted."""

import asyncio
import json
from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pydantic_ai.tools import ToolDefinition

from runtree.admission.permits import Permit
from runtree.agents.definitions import ToolContext
from runtree.agents.policies import AttemptTimeout, backoff
from runtree.errors import RuntreeError, Unavailable
from runtree.errors.masking import masked
from runtree.errors.secrets import known_secrets
from runtree.replay import exceptions, files
from runtree.tasks.tracing import in_span
from runtree.v1.event_pb2 import ToolCall, ToolFinished
from runtree.v1.file_pb2 import File
from runtree.values import from_payload, to_payload
from runtree.values.files import File as Stored
from runtree_service import schemas
from runtree_service.agents import secrets
from runtree_service.agents.model import attachments, deciding, delegation, images
from runtree_service.agents.model.at_hand import whole, with_values
from runtree_service.agents.model.history import storable
from runtree_service.agents.model.people import ASK_USER, People
from runtree_service.agents.model.replies import ReplyLimits, ToolResult, cut
from runtree_service.agents.tools.output import InSandbox, Output
from runtree_service.agents.tools.tool import OutcomeUnknown, Tool, ToolError
from runtree_service.domain import tracing
from runtree_service.domain.calls import retries, state
from runtree_service.domain.calls.calls import Calls
from runtree_service.domain.forks import messages, originals, turns
from runtree_service.domain.forks import tools as past_tools
from runtree_service.domain.lifecycle import effects
from runtree_service.domain.rules.rules import ASK_TOOL, DECIDE_TOOL, MESSAGE_TOOL, SPAWN_TOOLS
from runtree_service.domain.talk import transcript
from runtree_service.domain.talk.transcript import UNKNOWN_OUTCOME
from runtree_service.engine.running.execution import Execution
from runtree_service.engine.values import through_outages
from runtree_service.settings import Settings

MAX_CHANGED_PATHS = 100
UPDATE_STATE = ToolDefinition(
    name="update_state",
    description="Sets keys of your durable state, which your caller gets too. Returns the state.",
    parameters_json_schema={
        "type": "object",
        "properties": {"state": {"type": "object"}},
        "required": ["state"],
    },
    strict=False,
)


class Toolbox:
    """The tools of one run."""

    def __init__(
        self, execution: Execution, tools: Mapping[str, Tool], taken: Container[str], settings: Settings
    ) -> None:
        self.delegation = delegation.Delegation(execution)
        self._execution = execution
        self._settings = settings
        self._people = People(execution)
        self._tools = tools
        self._taken_names = taken
        self._define()

    def offer_files(self, offered: Sequence[File]) -> None:
        """Lets the model hand these to its children."""
        self.delegation.files = {attachments.short_id(file): file for file in offered}
        self._define()

    def _define(self) -> None:
        execution, run = self._execution, self._execution.run
        self.definitions = [
            ToolDefinition(
                name=t.name, description=t.description, parameters_json_schema=t.schema, strict=False
            )
            for t in self._tools.values()
        ]
        has_files = bool(self.delegation.files)
        built_in = delegation.definitions(run, execution.rules, has_files) if run.terms.spawnable else []
        built_in += [UPDATE_STATE] * run.terms.stateful + [ASK_USER] * (ASK_TOOL in run.terms.granted_tools)
        if DECIDE_TOOL in run.terms.granted_tools:
            built_in.append(deciding.definition(may_ask=ASK_TOOL in run.terms.granted_tools))
        # A folder's own tool keeps a name that Runtree has come to use too.
        self.definitions += [each for each in built_in if each.name not in self._taken_names]
        self._schemas = {
            definition.name: definition.parameters_json_schema for definition in self.definitions
        }

    async def run_all(self, calls: Sequence[ToolCall], at_once: int, room: ReplyLimits) -> None:
        places = asyncio.Semaphore(at_once)
        async with asyncio.TaskGroup() as group:
            for call in calls:
                group.create_task(self._settle(call, places, room))

    def finish(self, call: ToolCall, result: ToolResult, error: Exception | None = None) -> None:
        execution = self._execution
        event = ToolFinished(id=call.id, name=call.name, content=result.content, shown_run_ids=result.shown)
        event.images.extend(result.images)
        event.workspace_id, event.changed_paths[:] = result.workspace_id, result.changed_paths
        event.is_error, event.outcome_unknown = error is not None, isinstance(error, OutcomeUnknown)
        is_replayed = self._delegates(call) and execution.run.is_forked
        reused = bool(is_replayed) and execution.decide(turns.as_before, event)
        execution.decide(transcript.add, reused, tool_finished=event)

    def fail(self, call: ToolCall, why: str) -> None:
        self.finish(call, ToolResult(why), ToolError(why))

    async def _settle(self, call: ToolCall, places: asyncio.Semaphore, room: ReplyLimits) -> None:
        note, tool = "", self._tools.get(call.name)
        failure: Exception | None
        try:
            arguments = await schemas.patiently(self._arguments, call)
            earlier = self._execution.decide(past_tools.earlier, call)
            if earlier.result is not None and self._is_reusable(call, arguments, earlier.result):
                event = ToolFinished(id=call.id, name=call.name, content=earlier.result.content)
                event.images.extend(earlier.result.images)
                event.is_error, event.workspace_id = earlier.result.is_error, earlier.result.workspace_id
                event.changed_paths.extend(earlier.result.changed_paths)
                return self._execution.decide(transcript.add, True, tool_finished=event)
            # A call that waits for a person takes no place from the others.
            may_have_run = earlier.outcome_unknown and tool is not None and not tool.safe_to_repeat
            schema = self._schemas[call.name]
            approved, note = await self._people.approve(call, arguments, schema, tool, may_have_run)
            shown = call.arguments if approved == arguments else json.dumps(approved)
            call = ToolCall(id=call.id, name=call.name, arguments=shown, key=earlier.key)
            async with nullcontext() if call.name == ASK_TOOL and not tool else places:
                result = await self._run(call, approved, room)
            failure = ToolError(result.content) if result.is_error else None
        except Unavailable:
            raise
        except (ToolError, RuntreeError) as error:
            if isinstance(error, RuntreeError) and self._execution.decide(effects.heed, error.to_proto()):
                return await self._execution.cleared()
            result, failure = ToolResult(_fitted(masked(str(error)), max(room.each, 1000))), error
        return self.finish(call, replace(result, content=_fitted(note, room.each) + result.content), failure)

    def _delegates(self, call: ToolCall) -> bool:
        return call.name in (*SPAWN_TOOLS, MESSAGE_TOOL, DECIDE_TOOL) and call.name not in self._tools

    def _is_reusable(self, call: ToolCall, arguments: dict[str, Any], result: ToolFinished) -> bool:
        """The others act on the tree itself, so a fork needs them done again."""
        if call.name == MESSAGE_TOOL and self._delegates(call):
            return messages.needs_no_resend(self._execution.live.tree, arguments["run_id"])
        if self._execution.run.terms.rehearsal:
            return call.name in self._tools or call.name == ASK_TOOL
        if result.workspace_id:
            return self._execution.decide(past_tools.stands_in_sandbox, result)
        is_ask = call.name == ASK_TOOL and past_tools.is_reused_turn(self._execution.run)
        return call.name in self._tools or is_ask

    async def _run(self, call: ToolCall, arguments: dict[str, Any], room: ReplyLimits) -> ToolResult:
        execution = self._execution
        begun = execution.run[Calls].unsettled[call.id] > 0
        tool = self._tools.get(call.name)
        if tool is None:
            await execution.until(lambda: not execution.run.paused)
            if not begun:
                execution.decide(transcript.add, tool_started=call)
            if call.name == ASK_TOOL:
                return ToolResult(_fitted(await self._people.ask(call, arguments), room.each))
            if call.name == UPDATE_STATE.name:
                return await with_values(self._execution, self._update_state, arguments["state"], room)
            result: ToolResult = await getattr(self.delegation, call.name)(call.id, arguments, room)
            return result
        output, limit = await self._attempt(tool, call, arguments), min(room.each, room.total)
        without_secrets = known_secrets.get().masked
        if isinstance(output, str):
            return ToolResult(_fitted(without_secrets(output), limit))
        if isinstance(output, InSandbox):  # No await may come before its event: the next call has its turn.
            paths = [storable(path) for path in output.changed_paths[:MAX_CHANGED_PATHS]]
            result = ToolResult(_fitted(without_secrets(output.text), limit), is_error=output.is_error)
            return replace(result, workspace_id=output.workspace_id, changed_paths=paths)
        shown, notes = await asyncio.to_thread(images.fit, output.images, self._settings)
        return ToolResult(_fitted(without_secrets(output.text), limit) + notes, images=shown)

    async def _attempt(self, tool: Tool, call: ToolCall, arguments: dict[str, Any]) -> Output:
        execution, run = self._execution, self._execution.run
        if run[Calls].unsettled[call.id] > retries.failures(run, call.id) and not tool.safe_to_repeat:
            raise OutcomeUnknown(UNKNOWN_OUTCOME)
        while True:
            for name in tool.secrets:  # First, so that a wait for one holds nothing, and outlasts a crash.
                await secrets.get(execution, name)
            async with execution.attempt(
                call.id, tool.policy.limit, tool.queue, read_only=tool.read_only
            ) as permit:
                execution.decide(transcript.add, tool_started=call)
                await execution.cleared()
                value, raised = await tool.policy.attempt(
                    partial(self._call, tool, call, arguments, permit), is_async=True
                )
            if raised is None:
                return cast(Output, value)
            kind = OutcomeUnknown if isinstance(raised, AttemptTimeout) else ToolError
            error = raised if isinstance(raised, ToolError) else kind(exceptions.summary(raised))
            if not tool.policy.retries(raised, failures := retries.failures(run, call.id)):
                if isinstance(raised, AttemptTimeout) and not tool.safe_to_repeat:
                    raise OutcomeUnknown(f"{error}, so its outcome is unknown")
                raise error
            failed, after = (
                RuntreeError("TOOL_ERROR", str(error)).to_proto(),
                round(backoff(failures + 1) * 1e6),
            )
            execution.decide(retries.back_off, call.id, failed, after, execution.rules)

    async def _call(self, tool: Tool, call: ToolCall, arguments: dict[str, Any], permit: Permit) -> Output:
        """It can read its user's files, and those that it returns are stored."""
        shelf = self._execution.files
        traceparent = tracing.of_tool(self._execution.run, call.id, self._execution.rules)
        with files.tray_for(shelf, lambda: None) as tray, in_span(traceparent):
            output = await tool.call(deepcopy(arguments), self._context(call, permit))
        for file in tray.files.values():
            if file.is_local:
                await through_outages(partial(shelf.keep, file))
        return output

    def _context(self, call: ToolCall, permit: Permit) -> ToolContext:
        run = self._execution.run
        key = call.key or f"{run.id}/{call.id}"
        terms, get_secret = run.terms, partial(secrets.get, self._execution, permit=permit)
        labels, given = dict(terms.spec.labels), [*map(Stored.from_proto, terms.spec.files)]
        return ToolContext(run.id, terms.tenant, terms.user, labels, key, None, get_secret, given)

    def _arguments(self, call: ToolCall) -> dict[str, Any]:
        """A model can name any tool, whatever it was offered, so the grant is checked here."""
        offered = self._schemas
        if call.name not in offered:
            raise ToolError(f"you may not call {call.name!r}: your tools are {', '.join(offered) or 'none'}")
        try:
            arguments = json.loads(call.arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise ToolError(f"the arguments are not JSON: {error}") from None
        if not isinstance(arguments, dict):
            raise ToolError("the arguments must be a JSON object")
        if self._delegates(call):
            # Models often write null for what they mean to leave out.
            arguments = _without_nulls(arguments)
            for name in ("agents", "questions"):
                if isinstance(arguments.get(name), list):
                    arguments[name] = [_without_nulls(entry) for entry in arguments[name]]
                    for entry in arguments[name]:
                        if isinstance(entry, dict) and "budget" in entry:
                            entry["budget"] = _without_nulls(entry["budget"])
        schemas.validate(arguments, offered[call.name], "arguments")
        if self._delegates(call):  # In a fork, a reused transcript has the original's ids.
            today = partial(originals.counterpart, self._execution.run)
            arguments |= {name: today(run_id) for name, run_id in arguments.items() if name == "run_id"}
            arguments |= {name: list(map(today, ids)) for name, ids in arguments.items() if name == "run_ids"}
        return dict(arguments)

    def _update_state(self, changes: dict[str, Any], room: ReplyLimits) -> ToolResult:
        execution = self._execution
        current = execution.run[state.State].value
        changed = to_payload((from_payload(whole(current)) if current else {}) | changes, "state")
        execution.decide(state.replace, changed, execution.rules)
        return ToolResult(_fitted(json.dumps(from_payload(changed), ensure_ascii=False), room.each))


def _without_nulls(value: Any) -> Any:
    return (
        {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value
    )


def _fitted(text: str, limit: int) -> str:
    text = storable(text)
    kept = cut(text, limit)
    return (
        text
        if kept == text
        else f"{kept}\n[cut at character {len(kept)} of {len(text)}: ask for less at a time]"
    )
