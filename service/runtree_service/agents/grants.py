"""What an agent file's `tools`, `disallowed_tools` and `approval` come to, among the server's tools."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from runtree.errors import SetupError
from runtree_service.agents.markdown import ModelAgent
from runtree_service.domain.rules.rules import ASK_TOOL, MESSAGE_TOOL, SPAWN_TOOLS
from runtree_service.spelling import meant

DELEGATION, STATE_TOOL = (*SPAWN_TOOLS, MESSAGE_TOOL), "update_state"
# Claude Code's names for tools that Runtree has too.
ALIASES = {"Task": SPAWN_TOOLS[0], "Agent": SPAWN_TOOLS[0], "AskUserQuestion": ASK_TOOL}
# Its other tools. To forbid one that this server lacks is no slip.
CLAUDE_CODE_TOOLS = re.compile(
    "Bash(Output)?|PowerShell|KillShell|Read|Glob|Grep|LS|LSP|Write|(Multi|Notebook)?Edit|NotebookRead"
    "|Web(Fetch|Search)|Todo(Read|Write)|Skill|SlashCommand|(Enter|Exit)PlanMode"
)


@dataclass(frozen=True)
class Grant:
    """What one model agent may do."""

    tools: tuple[str, ...]
    approval: tuple[str, ...]
    spawnable: tuple[str, ...]
    stateful: bool


def grant(agent: ModelAgent, source: str, tools: Sequence[str], notes: list[str]) -> Grant:
    """Whatever cannot be done as the file says goes into `notes`."""
    every = [*tools, *DELEGATION, STATE_TOOL]
    forbidden, spawnable = set[str](), agent.spawnable
    for rule in agent.disallowed_tools:
        name, _, inside = (part.strip() for part in rule.removesuffix(")").partition("("))
        if name in ("Task", "Agent") and inside:
            barred = _barred(inside, agent.spawnable)
            spawnable = tuple(each for each in spawnable if each not in barred)
            for each in inside.split(","):
                if not _barred(each, agent.spawnable):
                    _refuse_slip(each.strip(), agent.spawnable, source)
            if spawnable and not barred:
                notes.append(f"disallowed_tools: {rule!r} matches no agent that it may spawn")
            continue
        # A rule such as Read(*.env) cannot be enforced, so it takes away the whole tool.
        forbidden.update(found := _restricted(name, every))
        if not (found or CLAUDE_CODE_TOOLS.fullmatch(name) or _among_users_own(name, tools)):
            _refuse_slip(name, _forbiddable(agent, tools), source)
            notes.append(f"disallowed_tools: {rule!r} matches no tool, so it takes nothing away")
    if spawnable and (lost := [name for name in DELEGATION if name in forbidden and name not in tools]):
        notes.append(f"{lost[0]} is disallowed, and the delegation tools go together: it may spawn nothing")
        spawnable = ()
    granted = []
    for name in agent.tools:
        meant_ones = [*named(name, tools), *_among_users_own(name, tools)]
        granted += [found for found in meant_ones if found not in forbidden]
        if not meant_ones and not (name in SPAWN_TOOLS and agent.spawnable):
            notes.append(f"the tool {name!r} is not available, so it goes without{_hint(name)}")
    guarded = {name: _restricted(name, every) for name in agent.approval}
    if unknown := [name for name, found in guarded.items() if not (found or _among_users_own(name, tools))]:
        # A misspelt name would leave the real tool unguarded.
        raise SetupError(f"{source}: approval: there is no tool {unknown[0]!r}")
    approval = [tool for found in guarded.values() for tool in found]
    if any(tool.endswith("*") for tool in tools):  # Users' own tools are matched once they are listed.
        approval += [name for name in agent.approval if name not in approval]
    return Grant(
        tools=tuple(dict.fromkeys(granted)),
        approval=tuple(approval),
        spawnable=spawnable,
        stateful=agent.stateful and STATE_TOOL not in forbidden,
    )


def allows(agent: ModelAgent, tool: str) -> bool:
    """For a tool that a granted MCP server has listed for the run's user."""
    forbidden = [rule.partition("(")[0].strip() for rule in agent.disallowed_tools]
    # The agent `general` names none, and has what its spawn lists.
    is_named = not agent.tools or any(named(name, [tool]) for name in agent.tools)
    return is_named and not restricts(forbidden, tool)


def restricts(names: Iterable[str], tool: str) -> bool:
    return any(_restricted(name, [tool]) for name in names)


def _among_users_own(name: str, tools: Sequence[str]) -> list[str]:
    """The `mcp__server__*` that a name falls under, of a server whose tools differ from user to user."""
    return [tool for tool in tools if tool.endswith("*") and name.startswith(tool[:-1])]


def _refuse_slip(name: str, granted: Sequence[str], source: str) -> None:
    """A misspelt name would leave the agent what it was meant to lose."""
    if intended := meant(name, granted):
        raise SetupError(f"{source}: disallowed_tools: {name!r} matches nothing: did you mean `{intended}`?")


def _forbiddable(agent: ModelAgent, tools: Sequence[str]) -> list[str]:
    """Its tools, and the MCP servers that they are of."""
    granted = [found for name in agent.tools for found in named(name, tools)]
    servers = [tool.rpartition("__")[0] for tool in granted if tool.startswith("mcp__")]
    return [*granted, *servers, *DELEGATION * bool(agent.spawnable), *[STATE_TOOL] * agent.stateful]


def _barred(listed: str, agents: Sequence[str]) -> list[str]:
    """The agents of Agent(a, b)."""
    return [agent for agent in agents for glob in listed.split(",") if fnmatchcase(agent, glob.strip())]


def named(name: str, tools: Sequence[str]) -> list[str]:
    """Only MCP tools are granted by a glob. `mcp__server` stands for all of that server's."""
    if not name.startswith("mcp__"):
        return [name] if name in tools else []
    return [tool for tool in tools if fnmatchcase(tool, name) or fnmatchcase(tool, f"{name}__*")]


def _restricted(name: str, tools: Sequence[str]) -> list[str]:
    """A restriction takes any glob, and an MCP tool's name as its server spells it too."""
    if name.startswith("mcp__"):
        return named(re.sub(r"[^A-Za-z0-9_*?\[\]!,{}()\s-]", "_", name), tools)
    return [tool for tool in tools if fnmatchcase(tool, name) or tool == ALIASES.get(name)]


def _hint(tool: str) -> str:
    if tool in ("Read", "Glob", "Grep"):
        return ": set `workspace`"
    if tool == "Skill":
        return ": the agents folder has no skill that a model may load"
    if tool in ("Write", "Edit", "Bash"):
        return ": set `workspace` and `sandbox`"
    if tool.split("(")[0] in ("Task", "Agent", *SPAWN_TOOLS):
        return ": list agents under `spawnable`"
    return ": name each tool" if "*" in tool.split("(")[0] else ""
