"""A root that continues as new. It keeps its id and its stream, and its tree forgets all that came before.

The events from one `continued` to the next are a segment. A fold needs only the last one, after the root's
`spawned` and the arrivals of the messages that were still unread.
"""

from copy import copy

from runtree.errors import refusal
from runtree.runs import NOT_A_ROOT
from runtree.v1 import event_pb2 as ev
from runtree.v1.run_pb2 import RunSpec
from runtree_service.domain import views, workspace
from runtree_service.domain.budgets import reservations
from runtree_service.domain.budgets.caps import Spare
from runtree_service.domain.budgets.usage import Spent
from runtree_service.domain.calls import memory, text
from runtree_service.domain.calls.state import State
from runtree_service.domain.children import terms
from runtree_service.domain.children.turns import Turn
from runtree_service.domain.forks.tally import Tally
from runtree_service.domain.lifecycle import lifecycle, parking
from runtree_service.domain.questions import questions
from runtree_service.domain.questions.questions import Questions
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.talk import mailbox
from runtree_service.domain.talk.mailbox import Mailbox
from runtree_service.domain.tree import labels, large
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Apply, Tree, micros


def ask(tree: Tree, run: Run, given: ev.NewInput, rules: Rules) -> None:
    """The run's code is over. A full tree allows this too, since it is what makes room."""
    if run.parent:
        raise refusal("NOT_A_ROOT", NOT_A_ROOT)
    terms.check_input(with_input(run.terms.spec, given), run.terms.tenant, rules)
    parking.unpark(tree, run)
    reservations.abandon(tree, run, lifecycle.ABORTED)
    questions.withdraw_those_of_code(tree, run)
    tree.record(run, continuing=given)


def is_due(tree: Tree, durable: int) -> bool:
    """Descendants are forgotten only once their ends are committed, so that every listener has heard."""
    root = tree.root
    if root.continuing is None or root.result is not None or tree.live > 1:
        return False
    return views.last_below(root) <= durable


def begin_anew(tree: Tree, attempt: int) -> None:
    """`attempt` is that of the run's last claim by a worker."""
    run = tree.root
    assert run.continuing and run.clock_started_at is not None and run.started_at is not None
    questions.withdraw(tree, run, questions.open_ones(run))
    if run[text.Text].pieces:
        text.take_back(tree, run)
    spec = with_input(run.terms.spec, run.continuing)
    params = spec.params_payload if spec.HasField("params_payload") else None
    continued = ev.Continued(
        count=run.segment + 1,
        input=ev.NewInput(params_payload=params),
        state_payload=run[State].value,
        unread_sequences=mailbox.unread(run),
        usage=run[Spent].own,
        total_usage=run[Spent].total,
        budget=run[Spent].budget,
        reused=run[Tally].total if Tally in run.slices else None,
        children=run.earlier_children + len(run.children),
        questions=questions.count(run),
        attempt=attempt,
        paused=run.paused,
        labels=labels.of(run),
        continues_run_id=run[Turn].continues,
        memory=memory.of(run),
        workspace_id=workspace.version_of(tree),
    )
    large.copy_text(spec, continued.input, "prompt")
    continued.clock_time.FromMicroseconds(run.clock_started_at)
    continued.start_time.FromMicroseconds(run.started_at)
    keys = mailbox.keys_to_keep(run, tree.version + 1)
    tree.record(run, continued=continued)
    if keys:
        tree.beside[tree.version] = keys


def with_input(spec: RunSpec, given: ev.NewInput) -> RunSpec:
    changed = copy(spec)
    if given.HasField("prompt") or given.HasField("prompt_blob"):
        large.copy_text(given, changed, "prompt")
    if given.HasField("params_payload"):
        changed.params_payload.CopyFrom(given.params_payload)
    return changed


def terms_after(first: ev.Spawned, event: ev.RunEvent) -> ev.Spawned:
    """A new segment reuses nothing, and its steps have keys of their own."""
    after = copy(first)
    after.spec.CopyFrom(with_input(first.spec, event.continued.input))
    after.key_prefix = f"{event.run_id}-c{event.continued.count}"
    after.spec.labels.update(event.continued.labels)
    after.ClearField("original_run_ids")
    return after


def as_own_tree(events: list[ev.RunEvent]) -> list[ev.RunEvent]:
    """For a fork: a segment's events, as those of a turn that began with its state and unread messages."""
    at = next(n for n, event in enumerate(events) if event.HasField("continued"))
    first, *arrivals = map(copy, events[:at])
    carried = events[at].continued
    first.spawned.CopyFrom(terms_after(first.spawned, events[at]))
    first.spawned.held = True
    if carried.HasField("budget"):
        first.spawned.spec.budget.CopyFrom(carried.budget)
    for arrival in arrivals:
        arrival.reused = True
    if first.spawned.fork.workspace_id:
        first.spawned.fork.workspace_id = carried.workspace_id
    admitted = ev.Admitted(
        continues_run_id=carried.continues_run_id, memory=carried.memory, workspace_id=carried.workspace_id
    )
    if carried.HasField("state_payload"):
        admitted.state_payload.CopyFrom(carried.state_payload)
    began = ev.RunEvent(run_id=first.run_id, sequence=events[at].sequence, admitted=admitted)
    return [first, *arrivals, began, *events[at + 1 :]]


def _continuing(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    run.continuing = event.continuing


def _continued(tree: Tree, run: Run, event: ev.RunEvent) -> None:
    """It sets all that a segment can change, so it does not matter how much of the last one was folded."""
    carried = copy(event.continued)
    kept: dict[type, object] = {kind: run[kind] for kind in (Mailbox, Spare)}
    tree.forget_before(event.sequence)
    run.restart(terms_after(run.terms, event), event.sequence)
    run.slices.update(kept)
    run.segment, run.earlier_children, run.continued_at = carried.count, carried.children, tree.now
    run.clock_started_at, run.started_at = micros(carried.clock_time), micros(carried.start_time)
    run.paused = carried.paused
    run.slices[Spent] = Spent(carried.usage, carried.total_usage)
    run[Questions].earlier, run[Turn].continues = carried.questions, carried.continues_run_id
    if carried.HasField("budget"):
        run[Spent].budget = carried.budget
    if carried.HasField("reused"):
        run[Tally].total = carried.reused
    if carried.HasField("state_payload"):
        run[Turn].state = run[State].value = carried.state_payload


APPLY: dict[str, Apply] = {"continuing": _continuing, "continued": _continued}
