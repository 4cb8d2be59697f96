"""The tools with which a model spawns, polls, messages and cancels children. All are safe to repeat."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_ai.tools import ToolDefinition

from runtree.agents.decisions import DECIDER
from runtree.agents.specs import Spec, poll_request, spawn_request
from runtree.agents.talk import send_request
from runtree.errors import RuntreeError, from_proto
from runtree.v1.file_pb2 import File
from runtree.v1.run_pb2 import Estimate
from runtree.v1.run_service_pb2 import PollChildrenRequest
from runtree_service import schemas
from runtree_service.agents.model import deciding, history
from runtree_service.agents.model.at_hand import with_values
from runtree_service.agents.model.replies import MIN_ROOM, ReplyLimits, ToolResult, tell
from runtree_service.agents.tools.tool import ToolError
from runtree_service.domain import views
from runtree_service.domain.calls import calls
from runtree_service.domain.children import polling
from runtree_service.domain.commands import spawning
from runtree_service.domain.lifecycle import lifecycle
from runtree_service.domain.rules.rules import MESSAGE_TOOL, Rules
from runtree_service.domain.talk import mailbox
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree.run import Run
from runtree_service.engine.running.execution import Execution

SPAWN = """\
Starts child agents. Delegate only parts that are independent of each other, and do small or \
sequential work yourself. A child sees nothing but its prompt and params, so make them complete. \
Put the whole batch in one call. Synthesise the answers rather than repeating them, and report a \
child that timed out or failed as partial. You may spawn:
"""
POLL = """\
Collects children's answers: by default, all that you have not yet been shown. Waiting costs \
nothing, so prefer one long wait to many short ones. It never cancels a child."""
MESSAGE = "Corrects or informs a run of this tree that is still at work, such as a child in poll mode."
RESULT = {"enum": ["text", "object"], "description": "text (default): a header and the reply. object: JSON."}
AMOUNT = {"type": "integer", "minimum": 1, "maximum": 10**15}
NAMES = {"type": "array", "items": {"type": "string"}}


def definitions(run: Run, rules: Rules, has_files: bool) -> list[ToolDefinition]:
    policy = run.terms.spawn_policy
    child = _object(
        ["agent", "prompt"],
        agent={"type": "string"},
        prompt={"type": "string"},
        params={"type": "object"},
        tools=NAMES | {"description": "Narrows the child's tools." + " Required." * policy.require_tools},
        max_wall_seconds={"type": "number"},
        budget=_object([], max_tokens=AMOUNT, max_cost_micros=AMOUNT)
        | {"description": "The most that it may spend, out of yours. A micro is a millionth of a dollar."},
        idempotency_key={"type": "string", "description": "Entries with one key are one child."},
        conversation={
            "type": "string",
            "description": "A later child with this name remembers this one's work, also in later turns.",
        },
    )
    if has_files:
        child["properties"]["files"] = NAMES | {"description": "The ids of your files that it is to get."}
    modes = (
        "wait (default): returns the answers. poll: returns at once, for poll_agents later. detach: never "
        "collected. inline: one at a time, each continuing this conversation."
    )
    spawn = _object(
        ["agents"],
        agents={"type": "array", "items": child, "minItems": 1},
        mode={"enum": ["wait", "poll", "detach", "inline"], "description": modes},
        result=RESULT,
        max_concurrency={
            "type": "integer",
            "minimum": 0,
            "maximum": 10**6,
            "description": f"Run this many at a time. Needed for more than {policy.max_children} children.",
        },
        dry_run={"type": "boolean", "description": "Only estimate time and cost."},
    )
    poll = _object(
        [],
        run_ids=NAMES,
        timeout_seconds={"type": "number", "minimum": 0, "maximum": 10**9, "description": "0 does not wait."},
        return_when={"enum": ["all", "any"]},
        result=RESULT,
        offset={"type": "integer", "minimum": 0, "description": "Reads on in a reply that was cut."},
    )
    message = _object(
        ["run_id", "text"],
        run_id={"type": "string"},
        text={"type": "string"},
        topic={"type": "string"},
        interrupt={"type": "boolean", "description": "Cut short what it is doing."},
    )
    agents = "\n".join(_describe(name, run.terms.tenant, rules) for name in run.terms.spawnable)
    tools = {
        "spawn_agents": (SPAWN + agents, spawn),
        "poll_agents": (POLL, poll),
        "cancel_agents": ("Stops children that you no longer need.", _object(["run_ids"], run_ids=NAMES)),
        MESSAGE_TOOL: (MESSAGE + (f" Your parent is {run.parent.id}." if run.parent else ""), message),
    }
    return [
        ToolDefinition(name=name, description=text, parameters_json_schema=schema, strict=False)
        for name, (text, schema) in tools.items()
    ]


class Delegation:
    """One method per tool."""

    def __init__(self, execution: Execution) -> None:
        self.files: dict[str, File] = {}  # Those that the model has been told of, by their short ids.
        self._execution = execution
        self._run = execution.run
        self._rules = execution.rules
        self._calls = execution.run[calls.Calls].numbered

    async def spawn_agents(self, call_id: str, arguments: dict[str, Any], room: ReplyLimits) -> ToolResult:
        # The rules let it spawn a decision for its tool, whose arguments and approval this would get round.
        is_decision = any(entry["agent"] == DECIDER for entry in arguments["agents"])
        if is_decision and DECIDER not in self._run.terms.spawnable:
            raise ToolError(f"you may not spawn {DECIDER}")
        return await self._spawn(call_id, arguments, room)

    async def _spawn(self, call_id: str, arguments: dict[str, Any], room: ReplyLimits) -> ToolResult:
        execution, mode = self._execution, arguments.get("mode", "wait")
        specs = {i: _spec(entry, self.files) for i, entry in enumerate(arguments["agents"])}
        valid = [spec for spec in specs.values() if isinstance(spec, Spec)]
        if not valid:
            raise ToolError("; ".join(f"agents[{i}]: {why}" for i, why in specs.items()))
        request = spawn_request(valid, mode, int(arguments.get("max_concurrency", 0)))
        request.request_id, request.dry_run = call_id, arguments.get("dry_run", False)
        past = await execution.past.read(self._run.terms.tenant, request)
        if request.dry_run:
            response = await schemas.patiently(
                lambda: execution.decide(spawning.dry_run, request, self._rules, past)
            )
        else:
            await execution.until(lambda: not self._run.paused)

            def spawn() -> int:  # Another call may take the next number while a schema is checked.
                identity = calls.next_identity(self._run, call_id)
                return execution.decide(spawning.spawn, request, self._rules, past, identity)

            call = self._calls[await schemas.patiently(spawn)]
            await self._wait_for(call)
            response = views.spawn_response(self._run, call)
        placed, entries = iter(response.children), list[Run | str]()
        for i, spec in specs.items():
            child = next(placed) if isinstance(spec, Spec) else None
            if child is None or child.HasField("error"):
                entries.append(
                    f"agents[{i}]: {from_proto(child.error) if child else spec}".replace("spec.", "", 1)
                )
            elif child.child_run_id:
                entries.append(self._run.child(child.child_run_id))
        if request.dry_run:
            estimate = {f.name: getattr(response.estimate, f.name) for f in Estimate.DESCRIPTOR.fields}
            return ToolResult(json.dumps({"dry_run": True, "estimate": estimate, "refused": entries}))
        if mode == "inline":  # Their conversations are in the window too.
            added = await with_values(execution, _size_of_turns, entries, room.each)
            room = ReplyLimits(room.each, max(room.total - added // 2, MIN_ROOM))
        elif mode != "wait":
            entries = [e if isinstance(e, str) else _as_started(e) for e in entries]
        return await self._tell(entries, room, arguments.get("result") == "object")

    async def decide(self, call_id: str, arguments: dict[str, Any], room: ReplyLimits) -> ToolResult:
        return await self._spawn(call_id, deciding.as_spawn(arguments, self._run.terms.spec.model), room)

    async def poll_agents(self, call_id: str, arguments: dict[str, Any], room: ReplyLimits) -> ToolResult:
        run_ids = arguments.get("run_ids") or [child.id for child in self.unseen()]
        if not run_ids:
            return ToolResult("You have been shown the answers of all your children.")
        request = poll_request(run_ids, arguments.get("timeout_seconds"), arguments.get("return_when", "all"))
        children = await self._poll(call_id, request)
        return await self._tell(
            children, room, arguments.get("result") == "object", int(arguments.get("offset", 0))
        )

    async def cancel_agents(self, call_id: str, arguments: dict[str, Any], room: ReplyLimits) -> ToolResult:
        decide = self._execution.decide
        children = [decide(polling.own_child, run_id, "run_ids") for run_id in arguments["run_ids"]]
        for child in children:
            self._execution.live.decide(lifecycle.cancel, child)
        await self._execution.until(lambda: all(child.ended for child in children))
        return await self._tell(children, room)

    async def message_agent(self, call_id: str, arguments: dict[str, Any], room: ReplyLimits) -> ToolResult:
        topic, interrupt, live = (
            arguments.get("topic", ""),
            arguments.get("interrupt", False),
            self._execution.live,
        )
        request = send_request(arguments["run_id"], arguments["text"], None, topic, interrupt)
        request.idempotency_key = call_id
        await self._execution.cleared()
        live.decide(mailbox.send, live.tree.run(request.run_id), request, self._run.id, self._rules)
        return ToolResult("Sent.")

    def unseen(self, only_owed: bool = False) -> list[Run]:
        """`only_owed` leaves out the children whose answers their spawn returned, or had no room for."""
        shown = {
            run_id
            for event in self._run[Transcript].events
            for run_id in (*event.tool_finished.shown_run_ids, *event.prompted.shown_run_ids)
        }
        attached = (child for child in self._run.children if not child.detached and child.id not in shown)
        return [child for child in attached if not only_owed or self._outlasted_its_spawn(child)]

    async def _tell(
        self, entries: Sequence[Run | str], room: ReplyLimits, as_object: bool = False, offset: int = 0
    ) -> ToolResult:
        return await with_values(self._execution, tell, entries, room, as_object, offset)

    def _outlasted_its_spawn(self, child: Run) -> bool:
        answer = self._calls[child.terms.parent_call].answer
        return answer is not None and (not child.ended or child.last_sequence > answer.sequence)

    async def _wait_for(self, call: calls.Call) -> None:
        await self._execution.until(lambda: call.answer or mailbox.is_interrupted(self._run))
        if call.answer is None:
            self._execution.decide(polling.cut_short)

    async def collect(
        self, label: str, children: Sequence[Run], room: ReplyLimits, seconds: float | None = None
    ) -> ToolResult:
        request = poll_request([child.id for child in children], seconds, "all")
        return await self._tell(await self._poll(label, request), room)

    async def _poll(self, label: str, request: PollChildrenRequest) -> list[Run]:
        # After a crash the poll may be there already, with its deadline running.
        known = next((call for call in self._calls.values() if call.label == label), None)
        identity = calls.next_identity(self._run, label)
        call = known or self._calls[self._execution.decide(polling.poll, request, self._rules, identity)]
        await self._wait_for(call)
        assert call.answer
        return [self._run.child(child.child_run_id) for child in call.answer.polled.children]


def _size_of_turns(entries: Sequence[Run | str], reply_bytes: int) -> int:
    return sum(history.size(history.own(each, reply_bytes)) for each in entries if isinstance(each, Run))


def _as_started(child: Run) -> Run:
    """A poll or detach spawn reports no answer, even of a child that was quick."""
    return Run(child.id, None, child.terms, 0, started_at=child.started_at)


def _spec(entry: dict[str, Any], files: Mapping[str, File]) -> Spec | str:
    if unknown := [each for each in entry.get("files", ()) if each not in files]:
        return f"files: you have no file with the id {unknown[0][:100]!r}"
    try:
        spec = Spec(**{name: value for name, value in entry.items() if name not in ("files", "budget")})
        for name, limit in entry.get("budget", {}).items():
            setattr(spec.proto.budget, name, int(limit))  # JSON Schema counts 5.0 as an integer.
        spec.proto.files.extend(files[each] for each in entry.get("files", ()))
        return spec
    except (RuntreeError, ValueError, OverflowError) as error:
        return str(error)


def _object(required: list[str], **properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _describe(name: str, tenant: str, rules: Rules) -> str:
    agent = rules.agents.get(name)
    if agent is None:
        return f"- {name}"
    tools = ", ".join(
        filter(rules.tenant(tenant).may_call, sorted(rules.tools) if agent.tools is None else agent.tools)
    )
    details = [
        tools and f"Tools: {tools}.",
        agent.input_schema and f"Params: {json.dumps(agent.input_schema)}",
    ]
    return " ".join([f"- {name}: {agent.description}", *(str(detail) for detail in details if detail)])
