"""The @agent and @tool decorators."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, Unpack, overload

from runtree.agents.definitions import Approval, CodeAgent, FunctionTool, In
from runtree.agents.policies import Policy, PolicyOptions
from runtree.agents.results import Out
from runtree.running.context import Context

Function = Callable[[Context, In], Awaitable[Out]]


class _Decorator(Protocol):
    def __call__(self, function: Function[In, Out], /) -> CodeAgent[In, Out]: ...


@overload
def agent(function: Function[In, Out], /) -> CodeAgent[In, Out]: ...
@overload
def agent(
    *,
    name: str = ...,
    input_schema: Mapping[str, Any] | None = ...,
    spawn_policy: Mapping[str, Any] | None = ...,
    limit: str = ...,
) -> _Decorator: ...
def agent(
    function: Function | None = None,
    /,
    *,
    name: str = "",
    input_schema: Mapping[str, Any] | None = None,
    spawn_policy: Mapping[str, Any] | None = None,
    limit: str = "",
) -> CodeAgent | _Decorator:
    """Makes `async def f(ctx, prompt)` an agent, named after it and described by its docstring.

    Text that it returns is the run's `final_text`; other data is its `structured` result.
    A second parameter annotated with a pydantic model, dataclass or TypedDict gets the params instead.
    `limit` names a [limits.NAME] table of the server's settings, which then queues its runs.
    """
    if not isinstance(limit, str):
        raise TypeError("limit must be the name of a [limits.NAME] table")

    def define(function: Function, /) -> CodeAgent:
        try:
            inspect.signature(function).bind("ctx", "prompt")
            fits = inspect.iscoroutinefunction(function)
        except TypeError:
            fits = False
        if not fits:
            raise TypeError(f"@agent needs `async def {function.__name__}(ctx, prompt)`")
        description = inspect.getdoc(function) or ""
        return CodeAgent(function, name or function.__name__, description, input_schema, spawn_policy, limit)

    return define(function) if function else define


@overload
def tool(function: Callable[..., Any], /) -> FunctionTool: ...
@overload
def tool(
    *,
    safe_to_repeat: bool = ...,
    approval: Approval = ...,
    self_approval: bool = ...,
    **options: Unpack[PolicyOptions],
) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    safe_to_repeat: bool = False,
    approval: Approval = False,
    self_approval: bool = True,
    **options: Unpack[PolicyOptions],
) -> FunctionTool | Callable[[Callable[..., Any]], FunctionTool]:
    """Offers a function, sync or async, to model agents, described by its docstring and annotations.

    A call that a crash interrupts runs again only if the tool is `safe_to_repeat` or `read_only`.
    With `approval`, a call waits for a person: always, or if that predicate holds for the dict of its
    arguments. Without `self_approval`, that person must be someone other than the run's user.
    The other options are those of `step`.
    """
    if not (approval or self_approval):
        raise TypeError("self_approval=False needs `approval` too")

    def define(function: Callable[..., Any]) -> FunctionTool:
        policy = Policy(**options)
        return FunctionTool(function, safe_to_repeat or policy.read_only, approval, self_approval, policy)

    return define(function) if function else define
