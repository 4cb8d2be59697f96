"""Brings the original's messages into a fork.

Code gets those from outside the tree again, in their order. Runs that talked to each other do so anew,
since they may now have something else to say. A model gets all that it had, with its reused turns.
"""

from runtree.runs import tree_of
from runtree.v1.event_pb2 import RUNNER_MODEL, MessageArrived, RunEvent
from runtree_service.domain.forks import originals
from runtree_service.domain.forks.originals import PastRun
from runtree_service.domain.talk.mailbox import Mailbox
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree


def copy(tree: Tree, run: Run, past: PastRun, sequence: int) -> int:
    """Returns the sequence that the message has here."""
    arrived = MessageArrived()
    arrived.message.CopyFrom(past.at(sequence).message_arrived.message)
    arrived.message.sender = originals.counterpart(run, arrived.message.sender)
    tree.record(run, reused=True, message_arrived=arrived)
    return tree.version


def copy_all(tree: Tree, run: Run) -> None:
    """For code, before it starts."""
    for past in originals.of(tree, run.terms)[:1]:
        for event in past.arrivals:
            if not is_from_a_run(event):
                copy(tree, run, past, event.sequence)


def copy_the_rest(tree: Tree, run: Run) -> None:
    """For a model, which reads messages in order, once it has left the original's turns."""
    for past in originals.of(tree, run.terms)[:1]:
        for event in past.arrivals[len(run[Mailbox].reused) :]:
            copy(tree, run, past, event.sequence)


def is_from_a_run(arrived: RunEvent) -> bool:
    """And so is to be sent anew. One that was carried over from an earlier segment is not."""
    return tree_of(arrived.message_arrived.message.sender) == tree_of(arrived.run_id) and not arrived.reused


def needs_no_resend(tree: Tree, run_id: str) -> bool:
    """For a message that the original sent: whether the run has its copy, or has come to its end without."""
    run = tree.runs.get(run_id)
    has_copy = run and run.terms.runner == RUNNER_MODEL and not run.terms.rehearsal
    return bool(run and run.is_forked and (has_copy or run.done))
