"""A team's graph: as data, which each run has in its state, and as Mermaid."""

import re
from typing import Any

from runtree_service.teams.definition import Team, Work


def graph_of(team: Team) -> dict[str, Any]:
    """In lists, since not every client keeps the order of an object's keys."""
    states, edges = [], list[dict[str, Any]]()
    for name, state in team.states.items():
        agents, max_visits = [], None
        if isinstance(state, Work):
            agents, max_visits = [task.agent for task in state.tasks().values()], state.max_visits
            ways = [(edge.to, edge.condition, False) for edge in state.next]
            ways += [(state.on_error, None, True)] if state.on_error is not None else []
            edges += [{"from": name, "to": to, "if": test, "on_error": failed} for to, test, failed in ways]
        states.append({"name": name, "kind": state.kind, "agents": agents, "max_visits": max_visits})
    return {"start": team.start, "states": states, "edges": edges}


def mermaid(team: Team) -> str:
    graph = graph_of(team)
    ids = {name: f"s{number}" for number, name in enumerate(team.states, 1)}  # `end` is one of its keywords.
    lines = ["flowchart TD", f"s0((start)) --> {ids[team.start]}"]
    for state in graph["states"]:
        what = " ".join(filter(None, [state["kind"], ", ".join(state["agents"])]))
        most = f", max_visits {state['max_visits']}" if state["max_visits"] else ""
        label = f'"{_text(state["name"])}<br>{_text(what + most)}"'
        lines.append(ids[state["name"]] + (f"([{label}])" if state["kind"] == "end" else f"[{label}]"))
    for edge in graph["edges"]:
        arrow = f'-- "{_text(edge["if"])}" -->' if edge["if"] else "-->"
        lines.append(f"{ids[edge['from']]} {'-. error .->' if edge['on_error'] else arrow} {ids[edge['to']]}")
    return "\n    ".join(lines)


def _text(text: str) -> str:
    return re.sub(r"[^\w .,'=!()+*/-]", lambda found: f"#{ord(found[0])};", " ".join(text.split()))
