"""What a model can call, and how a Python function becomes that."""

import inspect
import logging
import re
from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, get_args, get_type_hints

import pydantic

from runtree.agents.definitions import Approval, ToolContext
from runtree.agents.policies import Policy
from runtree.errors import RuntreeError
from runtree.tasks.scope import contain
from runtree_service import schemas
from runtree_service.agents.tools import defaults
from runtree_service.agents.tools.output import Output, from_value
from runtree_service.engine.running.execution import Execution, Queue

log = logging.getLogger("runtree.agent")

# Providers take such names, and no others.
TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
ListTools = Callable[[ToolContext], Awaitable[list["Tool"]]]


class ToolError(Exception):
    """Its message is told to the model as it stands."""


class OutcomeUnknown(ToolError):
    """The call may have taken effect."""


@dataclass(frozen=True)
class Tool:
    """Its `call` takes the arguments and their context, and gives what the model is shown."""

    name: str
    description: str
    schema: dict[str, Any]
    call: Callable[[dict[str, Any], ToolContext], Awaitable[Output]]
    safe_to_repeat: bool = False
    approval: Approval = False
    self_approval: bool = True
    policy: Policy = field(default_factory=Policy)
    listed_as: str | None = None  # An MCP server's own name for it.
    bind: defaults.Bind | None = None  # Only a function has one.
    secrets: tuple[str, ...] = ()  # Those that every call needs.
    list_tools: ListTools | None = None  # It only stands for these, which differ from user to user.
    for_run: Callable[[Execution], "Tool"] | None = None  # It only stands for this, which has a tree's files.
    queue: Queue | None = None  # In which its calls take turns.
    read_only: bool = False  # A rehearsal may call it.

    @property
    def flaw(self) -> str:
        """Why no model can be given it, or ""."""
        if not (self.list_tools or TOOL_NAME.fullmatch(self.name)):
            return "providers take names of up to 64 ASCII letters, digits, _ and -"
        try:
            schemas.check(self.schema, "its schema")
        except RuntreeError as error:
            return str(error)
        return ""

    async def with_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Arguments that the function refuses stay as they are, for the call to say why."""
        if (bind := self.bind) is None:
            return defaults.by_schema(self.schema, arguments)
        filled, _ = await contain(lambda: defaults.by_function(bind, self.schema, arguments), is_async=False)
        return filled or arguments

    async def needs_approval(self, arguments: dict[str, Any]) -> bool:
        """A predicate that raises says yes."""
        if isinstance(predicate := self.approval, bool):
            return predicate
        given = defaults.stated(self.schema) | arguments
        verdict, raised = await contain(
            lambda: predicate(deepcopy(given)), inspect.iscoroutinefunction(predicate)
        )
        if raised is not None:
            log.warning("the approval predicate of %s raised, so it asks", self.name, exc_info=raised)
        return raised is not None or bool(verdict)


def from_function(
    function: Callable[..., Any], safe_to_repeat: bool, name: str = "", deps: Any = None
) -> Tool:
    validated = pydantic.validate_call(function)
    hints = get_type_hints(function)
    hidden = [
        name
        for name in inspect.signature(function).parameters
        if ToolContext in (hints.get(name), *get_args(hints.get(name)))
    ]

    async def call(arguments: dict[str, Any], context: ToolContext) -> Output:
        with_deps = replace(context, deps=deps, get_secret=context.get_secret, files=context.files)
        arguments = arguments | dict.fromkeys(hidden, with_deps)
        value, raised = await contain(lambda: validated(**arguments), inspect.iscoroutinefunction(function))
        if raised is not None:
            raise raised
        return from_value(value)

    schema = pydantic.TypeAdapter(function).json_schema()  # type: ignore[arg-type]
    if schema.get("type") != "object":
        raise TypeError("a tool's parameters must all have names")
    if hidden:
        _hide(hidden, schema)
    description, bind = inspect.getdoc(function) or "", defaults.binder(function, hidden)
    return Tool(name or function.__name__, description, schema, call, safe_to_repeat, bind=bind)


def _hide(names: list[str], schema: dict[str, Any]) -> None:
    schema["properties"] = {name: each for name, each in schema["properties"].items() if name not in names}
    schema["required"] = [name for name in schema.get("required", ()) if name not in names]
    schema["$defs"].pop(ToolContext.__name__, None)
    for key in ("required", "$defs"):
        if not schema[key]:
            del schema[key]
