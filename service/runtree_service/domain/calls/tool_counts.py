"""Which tools a run has called, and how often: its model's calls, or those of a framework in its code."""

from collections import Counter

from runtree.v1.event_pb2 import RunEvent
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree

# A model can make names up, and a result has to stay small.
MAX_NAMES, MAX_NAME_CHARS = 100, 64


class ToolCounts(Counter[str]):
    """By name."""


def _count(run: Run, name: str) -> None:
    counts, name = run[ToolCounts], name[:MAX_NAME_CHARS]
    if name in counts or len(counts) < MAX_NAMES:
        counts[name] += 1


def _model_responded(tree: Tree, run: Run, event: RunEvent) -> None:
    for call in event.model_responded.tool_calls:
        _count(run, call.name)


def _step_finished(tree: Tree, run: Run, event: RunEvent) -> None:
    if name := event.step_finished.tool:
        _count(run, name)


APPLY: dict[str, Apply] = {"model_responded": _model_responded, "step_finished": _step_finished}
