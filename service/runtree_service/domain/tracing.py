"""The keys that spans' ids come from. Hosts and the exporter agree on them without asking each other."""

from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run


def steps_key(run_id: str, segment: int) -> str:
    """A step's span has this key's id plus the step's number."""
    return f"{run_id}/steps/{segment}"


def tool_key(run_id: str, call_id: str) -> str:
    return f"{run_id}/tool/{call_id}"


def of_steps(run: Run, rules: Rules) -> str:
    """A traceparent, or "" while traces are off."""
    return _traceparent(run, steps_key(run.id, run.segment), rules)


def of_tool(run: Run, call_id: str, rules: Rules) -> str:
    return _traceparent(run, tool_key(run.id, call_id), rules)


def _traceparent(run: Run, key: str, rules: Rules) -> str:
    if rules.tracing is None:
        return ""
    *_, root = run.lineage()
    return rules.tracing.traceparent(root.terms.traceparent, root.id, key)
