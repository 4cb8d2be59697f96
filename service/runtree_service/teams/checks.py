"""Finds the mistakes in a team without running it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from runtree_service.spelling import meant
from runtree_service.teams.definition import Decide, Each, End, Parallel, Team, Work, team_schema
from runtree_service.teams.expressions import BadExpression, Compiled, braced, compiled
from runtree_service.teams.graph import graph_of
from runtree_service.teams.yaml_lines import Place

Mistakes = Iterator[tuple[Place, str]]
# For the names whose keys the file settles: each key, with its possible values if it settles those too.
Keys = dict[str, dict[str, list[Any] | None]]

GIVEN = ("input", "params", "files")
KEPT = ("visits", "decisions", "error")
RESERVED = {*GIVEN, *KEPT, "item", "loop", "self", "true", "false", "none", "True", "False", "None"}
RESERVED |= {"and", "or", "not", "in", "is", "if", "else"}
NONE = ("null", "nil")
HINTS = {
    "else": "leave it out: an entry with only `to` is taken if none before it is",
    "then": "write `to`",
}


def in_shape(error: ValidationError) -> Mistakes:
    schema = team_schema()
    keys = {key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())}
    for each in error.errors():
        place = tuple(part for part in each["loc"] if not re.fullmatch(r"<\w+>", str(part)))
        if each["type"] == "extra_forbidden":
            key, above = str(place[-1]), "".join(map(str, each["loc"][-2:-1]))
            stray = "does not belong here" + f", in a state with `{above[1:-1]}`" * above.startswith("<")
            yield place, HINTS.get(key) or (stray if key in keys else unknown("key", key, keys, lists=False))
        elif each["type"] in ("model_type", "dict_type"):
            yield place, "must have keys and values"
        elif place[2:3] == ("wait",):
            yield place[:3], "must be all, any or a number from 1"
        else:
            yield place, "is required" if each["type"] == "missing" else each["msg"]


def unknown(kind: str, name: str, known: Collection[str], lists: bool = True) -> str:
    if intended := meant(name, known):
        return f"there is no {kind} {name!r}: did you mean `{intended}`?"
    return f"there is no {kind} {name!r}" + f": use {', '.join(sorted(known)) or 'none':.400}" * lists


def in_team(team: Team) -> Mistakes:
    ways: dict[str, list[str]] = {name: [] for name in team.states}
    for edge in graph_of(team)["edges"]:
        ways[edge["from"]].append(edge["to"])
    strays = [(place, unknown("state", to, ways)) for place, to in _targets(team) if to not in ways]
    after = {name: _reached(ways, ways[name]) for name in ways}
    live, keys = _reached(ways, [team.start]), _known_keys(team)
    yield from strays or _in_graph(team, ways, after)
    for name, own in team.agents.items():
        yield from _Scope([*GIVEN], (), {}).check(("agents", name, "instructions"), own.instructions)
    for name, state in team.states.items():
        if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII) or name in RESERVED:
            why = "has a meaning in expressions" if name in RESERVED else "must be letters, digits and _"
            yield ("states", name), f"its name {why}"
        # A graph that is broken says nothing of what comes before what.
        earlier = [other for other in ways if strays or name in after[other] or name not in live]
        for place, message in _in_state(name, state, _Scope([*GIVEN, *KEPT, *earlier], ways, keys)):
            yield ("states", name, *place), message


def _targets(team: Team) -> Iterator[tuple[Place, str]]:
    yield ("start",), team.start
    for name, state in team.states.items():
        if isinstance(state, Work):
            yield from ((("states", name, "next", n, "to"), edge.to) for n, edge in enumerate(state.next))
            if state.on_error is not None:
                yield ("states", name, "on_error"), state.on_error


def _reached(ways: Mapping[str, list[str]], starts: Iterable[str]) -> set[str]:
    found, left = set[str](), list(starts)
    while left:
        if (name := left.pop()) in ways and name not in found:
            found.add(name)
            left += ways[name]
    return found


def _in_graph(team: Team, ways: Mapping[str, list[str]], after: Mapping[str, set[str]]) -> Mistakes:
    ends = {name for name, state in team.states.items() if isinstance(state, End)}
    unbounded = {
        name: ways[name] for name, state in team.states.items() if not getattr(state, "max_visits", 0)
    }
    around = {name: _reached(unbounded, nexts) for name, nexts in unbounded.items()}
    for name in ways:
        cycle = [other for other in around if other in around.get(name, ()) and name in around[other]]
        if name != team.start and name not in after[team.start]:
            yield ("states", name), "nothing leads here from the start"
        elif name not in ends and not after[name] & ends:
            yield ("states", name), "no way leads from here to an end"
        if cycle[:1] == [name]:
            yield ("states", name), f"the cycle through {', '.join(cycle)} is endless: give it max_visits"


def _in_state(name: str, state: Work | End, scope: "_Scope") -> Mistakes:
    for key in {"end", "ask", "decide"} & state.model_fields_set:
        yield from scope.check((key,), getattr(state, key))
    if isinstance(state, End):
        return
    if isinstance(state, Decide):
        for key in (key for key, asked in state.questions.items() if re.search(r"\{[{%]", str(asked))):
            yield ("questions", key), "a question is no template: put what varies under `decide`"
    if isinstance(state, Each):
        yield from scope.check(("each",), braced(state.each))
    if isinstance(state, Parallel) and isinstance(state.wait, int) and state.wait > len(state.parallel):
        yield ("wait",), f"there are only {len(state.parallel)} tasks to wait for"
    for place, task in state.tasks().items():
        if not task.model_fields_set & {"prompt", "params", "files"}:
            yield place, "needs a prompt, params or files"
        given = {"prompt": task.prompt, "params": task.params, "files": braced(task.files)}
        yield from (scope.plus("item") if isinstance(state, Each) else scope).check(place, given)
    for n, edge in enumerate(state.next):
        yield from scope.plus(name).check(("next", n, "if"), braced(edge.condition), is_condition=True)
        if edge.condition is None and n + 1 < len(state.next):
            yield ("next", n + 1), "is never taken, since the one before it has no `if`"


def _known_keys(team: Team) -> Keys:
    keys: Keys = {
        "visits": dict.fromkeys(team.states),
        "error": dict.fromkeys(("state", "reason", "message")),
    }
    keys["error"]["state"], keys["decisions"] = [*team.states], {}
    for name, state in team.states.items():
        if isinstance(state, Parallel):
            keys[name] = dict.fromkeys(state.parallel)
        elif isinstance(state, Decide):
            keys[name] = {key: _answers(asked) for key, asked in state.questions.items()}
            keys["decisions"][name] = None
    return keys


def _answers(asked: Any) -> list[Any] | None:
    match asked:
        case {"choices": list() | dict() as choices}:
            return [*choices]
        case {"scale": list()}:
            return None
    return [True, False]


class _Scope(NamedTuple):
    """What the expressions at one place can read."""

    names: list[str]
    states: Collection[str]
    keys: Keys

    def plus(self, name: str) -> "_Scope":
        return self._replace(names=[*self.names, name])

    def check(self, place: Place, given: Any, is_condition: bool = False) -> Mistakes:
        if isinstance(given, dict | list):
            for key, each in given.items() if isinstance(given, dict) else enumerate(given):
                yield from self.check((*place, key), each)
        elif isinstance(given, str):
            try:
                yield from (((*place, n), why) for n, why in self._slips(compiled(given, is_condition)))
            except BadExpression as error:
                yield (*place, error.line), str(error)

    def _slips(self, template: Compiled) -> Iterator[tuple[int, str]]:
        for name, line in template.names.items():
            if name in self.names:
                continue
            if name in self.states:
                yield line, f"the state {name!r} never comes before this"
            else:
                yield line, f"write `none` for {name}" if name in NONE else unknown("name", name, self.names)
        for name, key, line, compared_with in template.lookups:
            if name not in template.names or (keys := self.keys.get(name)) is None:
                continue
            if key not in keys:
                yield line, f"in {name}, {unknown('key', key, keys)}"
            elif possible := keys[key]:
                for value in (value for value in compared_with if value not in possible):
                    yield line, f"{name}.{key} is never {value!r}: it is one of {json.dumps(possible):.400}"
