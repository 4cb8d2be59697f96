"""Conditions and templates. Only the file's own text is ever compiled: values stay values."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, cast

from jinja2 import TemplateSyntaxError, meta, nodes
from jinja2.visitor import NodeTransformer

from runtree_service.teams.sandbox import Sandbox, as_text, steps_taken

SANDBOX = Sandbox()
ALLOWED = (
    *(nodes.Template, nodes.Output, nodes.If, nodes.For, nodes.Literal, nodes.Name, nodes.Helper),
    *(nodes.Getattr, nodes.Getitem, nodes.Slice, nodes.Filter, nodes.Test),
    *(nodes.BinExpr, nodes.UnaryExpr, nodes.Compare, nodes.CondExpr, nodes.Concat),
)

# For those who come from another language.
HABITS = {
    r"&&|\|\||![\w(]": "write `and`, `or` and `not`",
    r"\{\{-?\s*[.$]": "begin with the name, as in {{ input }}",
}


class BadExpression(Exception):
    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message)
        self.line = line


class Lookup(NamedTuple):
    """As in `sort.topic == 'bug'`."""

    name: str
    key: str
    line: int
    compared_with: list[Any]


class Compiled(NamedTuple):
    evaluate: Callable[[Mapping[str, Any]], Any]
    names: Mapping[str, int]  # Those that it reads, each with its line.
    lookups: list[Lookup]


def braced(given: Any) -> Any:
    """An expression may be written with its braces or without. Anything but text is data."""
    if not isinstance(given, str):
        return given
    return given.strip() if given.lstrip().startswith("{{") else "{{ " + given.strip() + " }}"


@lru_cache(maxsize=4096)
def compiled(source: str, is_condition: bool = False) -> Compiled:
    """A template that is one `{{ }}` and nothing else gives that value as it is, and any other gives text."""
    try:
        tree = SANDBOX.parse(source)
        lookups, is_value = [*_lookups(tree)], False
        match tree.body:
            case [nodes.Output(nodes=[only])]:
                value, is_value = _Counting().visit(_strict(only) if is_condition else only), True
                tree.body = [nodes.Assign(nodes.Name("value", "store"), value)]
            case _ if is_condition:
                raise BadExpression("a condition is one expression, as in `a == 1 and b == 2`")
            case _:
                tree = _Counting().visit(tree)
        tree.set_lineno(1).set_environment(SANDBOX)
        template, read = SANDBOX.from_string(tree), meta.find_undeclared_variables(tree)
    except TemplateSyntaxError as error:
        hints = [hint for habit, hint in HABITS.items() if re.search(habit, source)]
        raise BadExpression(": ".join([str(error.message), *hints]), error.lineno) from None
    except (RecursionError, SyntaxError, MemoryError, ValueError):
        raise BadExpression("is too long, or nested too deeply") from None
    names = {node.name: node.lineno for node in tree.find_all(nodes.Name) if node.name in read}
    if is_value:
        return Compiled(
            lambda variables: vars(template.make_module(dict(variables)))["value"], names, lookups
        )
    return Compiled(template.render, names, lookups)


def _lookups(tree: nodes.Template) -> Iterator[Lookup]:
    for node in tree.find_all((nodes.Getattr, nodes.Compare)):
        others: list[nodes.Expr] = []
        match node:
            case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne", expr=other)]):
                node, others = node.expr, [other]
            case nodes.Compare(ops=[nodes.Operand(op="in" | "notin", expr=nodes.List() as listed)]):
                node, others = node.expr, listed.items
        if isinstance(node, nodes.Getattr) and isinstance(node.node, nodes.Name):
            values = [each.value for each in others if isinstance(each, nodes.Const)]
            yield Lookup(node.node.name, node.attr, node.lineno, values)


def _strict(condition: Any) -> nodes.Filter:
    """Each part of it must be true or false too."""
    if isinstance(condition, nodes.Not):
        condition.node = _strict(condition.node)
    elif isinstance(condition, nodes.And | nodes.Or):
        condition.left, condition.right = _strict(condition.left), _strict(condition.right)
    return _through("_truth", condition)


class _Counting(NodeTransformer):
    """Refuses what the sandbox cannot count, and has each value weighed before it is used."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        _refuse_if_unknown(node)
        match node:
            case nodes.CondExpr(expr2=None):
                node.expr2 = nodes.Const("")
            case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne" | "in" | "notin" as test, expr=other)]):
                node = nodes.Test(node.expr, test, [other], [], None, None, lineno=node.lineno)
        super().generic_visit(node)
        if isinstance(node, nodes.Getattr | nodes.Getitem | nodes.Filter | nodes.Test):
            # What it is applied to may be large or undefined, so that is left to it. But a slice is a copy.
            operand: Any = cast(nodes.Filter, node.node).node
            if not isinstance(getattr(operand, "arg", None), nodes.Slice):
                node.node = operand
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("string", part) for part in node.nodes]
        elif isinstance(node, nodes.For):
            node.iter = _through("list", node.iter)
        is_read = isinstance(node, nodes.Expr) and getattr(node, "ctx", "load") == "load"
        return _through("_weigh", node) if is_read and not isinstance(node, nodes.Slice) else node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _refuse_if_unknown(node: nodes.Node) -> None:
    if isinstance(node, nodes.Call):
        raise BadExpression("nothing can be called: use a filter, as in `text | length`", node.lineno)
    spreads = getattr(node, "dyn_args", None) or getattr(node, "dyn_kwargs", None)
    if not isinstance(node, ALLOWED) or isinstance(node, nodes.Pow) or spreads:
        raise BadExpression("the only tags are `if` and `for`, and there is no `**`", node.lineno)
    if isinstance(node, nodes.Filter | nodes.Test):
        kind, known = ("test", SANDBOX.tests) if isinstance(node, nodes.Test) else ("filter", SANDBOX.filters)
        if node.name not in known:
            names = ", ".join(sorted(name for name in known if name.isalpha()))
            raise BadExpression(f"there is no {kind} {node.name!r}: use {names}", node.lineno)


class Evaluator:
    """For one visit to a state, whose expressions share one allowance of steps."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables
        steps_taken.set(0)

    def value(self, given: Any, **more: Any) -> Any:
        """Fills in each text of the file's data."""
        if isinstance(given, dict):
            return {key: self.value(each, **more) for key, each in given.items()}
        if isinstance(given, list):
            return [self.value(each, **more) for each in given]
        return self._evaluate(given, False, more) if isinstance(given, str) else given

    def text(self, template: str, **more: Any) -> str:
        return as_text(self.value(template, **more))

    def items(self, given: str | list[Any], **more: Any) -> list[Any]:
        if not isinstance(found := self.value(braced(given), **more), list):
            raise BadExpression(f"{given!r:.100} must give a list, not {found!r:.40}")
        return found

    def holds(self, condition: str) -> bool:
        return bool(self._evaluate(braced(condition), True, {}))

    def _evaluate(self, source: str, is_condition: bool, more: Mapping[str, Any]) -> Any:
        try:
            return compiled(source, is_condition).evaluate({**self._variables, **more})
        except Exception as error:  # A filter raises whatever comes.
            raise BadExpression(f"{source!r:.100}: {error}") from None
