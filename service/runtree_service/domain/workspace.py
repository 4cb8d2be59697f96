"""Which version of its files a tree has in the sandbox. A version is a blob, which the domain never reads."""

from collections.abc import Iterable
from dataclasses import dataclass

from runtree.v1.event_pb2 import RunEvent
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree


@dataclass(slots=True)
class Workspace:
    """A slice of the root."""

    version_id: str = ""


def version_of(tree: Tree) -> str:
    """Empty until a tool has used the files."""
    return left_by(tree.root)


def left_by(run: Run) -> str:
    return run[Workspace].version_id if Workspace in run.slices else ""


def after(events: Iterable[RunEvent]) -> str:
    """The same, for a tree that is not folded."""
    version_id = ""
    for event in events:
        version_id = _set_by(event, version_id)
    return version_id


def _set_by(event: RunEvent, version_id: str) -> str:
    """A fork begins with all its original's edits, so what it reuses changes nothing."""
    made = "" if event.reused else event.tool_finished.workspace_id
    inherited = "" if event.parent_run_id else event.spawned.fork.workspace_id or event.admitted.workspace_id
    return made or event.continued.workspace_id or version_id or inherited


def _apply(tree: Tree, run: Run, event: RunEvent) -> None:
    finished = event.tool_finished
    if run.terms.rehearsal and finished.workspace_id:
        # It began before the original's edits. They wait for no reader, so one must not take them back.
        if finished.changed_paths or not (event.reused or version_of(tree)):
            tree.root[Workspace].version_id = finished.workspace_id
    elif version_id := _set_by(event, version_of(tree)):
        tree.root[Workspace].version_id = version_id


def _spawned(tree: Tree, run: Run, event: RunEvent) -> None:
    if run.is_forked:
        _apply(tree, run, event)


APPLY: dict[str, Apply] = {
    "spawned": _spawned,
    **dict.fromkeys(("admitted", "continued", "tool_finished"), _apply),
}
