"""The fold: which concepts apply each kind of event. A new concept is one more line here."""

from collections.abc import Iterable

from runtree.v1.event_pb2 import RunEvent
from runtree_service.domain import jobs, workspace
from runtree_service.domain.budgets import kept, reservations, usage
from runtree_service.domain.calls import batched, calls, memory, requests, retries, state, text, tool_counts
from runtree_service.domain.children import family, limits, polling, turns
from runtree_service.domain.commands import answers, claims
from runtree_service.domain.forks import tally
from runtree_service.domain.lifecycle import continuing, lifecycle, parking, wall
from runtree_service.domain.questions import questions
from runtree_service.domain.talk import mailbox, transcript
from runtree_service.domain.tree import labels
from runtree_service.domain.tree.tree import Tree

CONCEPTS = (
    tally.APPLY,  # Before a result is made of it.
    continuing.APPLY,  # Before the others add to what it has cleared.
    lifecycle.APPLY,
    calls.APPLY,
    retries.APPLY,
    batched.APPLY,
    text.APPLY,
    state.APPLY,
    labels.APPLY,
    memory.APPLY,
    requests.APPLY,
    tool_counts.APPLY,
    usage.APPLY,
    reservations.APPLY,
    kept.APPLY,
    family.APPLY,
    polling.APPLY,
    transcript.APPLY,
    mailbox.APPLY,
    turns.APPLY,
    limits.APPLY,
    questions.APPLY,
    answers.APPLY,
    parking.APPLY,
    claims.APPLY,
    jobs.APPLY,
    workspace.APPLY,
    wall.APPLY,  # Last, since it reads what the others have changed.
)
APPLIERS = {
    kind: [other[kind] for other in CONCEPTS if kind in other] for concept in CONCEPTS for kind in concept
}


def fold(tree_id: str, events: Iterable[RunEvent] = ()) -> Tree:
    return Tree(tree_id, APPLIERS).fold(events)
