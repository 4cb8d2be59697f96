"""Agents and tools that are written as functions."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from runtree.agents.policies import Policy
from runtree.agents.results import Out
from runtree.errors import refusal
from runtree.values.files import File
from runtree.values.secrets import hidden
from runtree.values.shapes import RETURN, Shape

if TYPE_CHECKING:
    from pydantic import SecretStr

In = TypeVar("In", contravariant=True, default=Any)
GetSecret = Callable[[str], Awaitable[str]]


@dataclass(frozen=True)
class CodeAgent(Generic[In, Out]):
    """What @agent makes. It is typed if it `takes` its params in place of a prompt."""

    function: Callable[[Any, In], Awaitable[Out]]
    name: str
    description: str
    given_schema: Mapping[str, Any] | None
    spawn_policy: Mapping[str, Any] | None
    limit: str = ""
    deps: Any = field(default=None, compare=False, repr=False)  # Its host sets this, on a copy.

    @cached_property
    def takes(self) -> Shape | None:
        for name in list(inspect.signature(self.function).parameters)[1:2]:
            (shape := Shape(self.function, name)).require_input()
            if shape.is_record:
                return shape
        return None

    @cached_property
    def gives(self) -> Shape:
        return Shape(self.function, RETURN)

    def check(self) -> None:
        """Raises TypeError for an annotation that cannot be held to."""
        if self.takes:
            self.takes.check()
            self.gives.check()

    def _as_argument(self) -> object:
        """What a step that is given it is known by."""
        return self.name

    @property
    def input_schema(self) -> Mapping[str, Any] | None:
        return self.takes.schema() if self.takes and self.given_schema is None else self.given_schema


@dataclass(frozen=True, init=False)
class ToolContext:
    """Given to a tool's parameter of this type, which the model neither sees nor can set.

    `key` stays the same whenever the call runs again, so it can deduplicate the call's effects.
    """

    run_id: str
    tenant: str
    user: str
    labels: Mapping[str, str]
    key: str
    # These are no fields, so that a tool which returns or logs its context shows nothing of them.
    __slots__ = ("__dict__", "deps", "files", "get_secret")
    if TYPE_CHECKING:
        deps: Any = None
        get_secret: GetSecret | None = None
        files: Sequence[File] = ()

    def __init__(
        self,
        run_id: str,
        tenant: str,
        user: str,
        labels: Mapping[str, str],
        key: str,
        deps: Any = None,
        get_secret: GetSecret | None = None,
        files: Sequence[File] = (),
    ) -> None:
        vars(self).update(run_id=run_id, tenant=tenant, user=user, labels=labels, key=key)
        object.__setattr__(self, "deps", deps)
        object.__setattr__(self, "files", files)
        object.__setattr__(self, "get_secret", get_secret)

    async def secret(self, name: str) -> "SecretStr":
        """The user's secret, or else the tenant's. If there is none it asks, and waits until one is put."""
        if self.get_secret is None:
            raise refusal("NO_SECRETS_KEY", "this ToolContext was made without `get_secret`")
        return hidden(await self.get_secret(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return ToolContext, (*vars(self).values(), self.deps)


Approval = bool | Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class FunctionTool:
    """What @tool makes. It can still be called as the function."""

    function: Callable[..., Any]
    safe_to_repeat: bool
    approval: Approval
    self_approval: bool
    policy: Policy
    deps: Any = field(default=None, compare=False, repr=False)  # Its host sets this, on a copy.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
