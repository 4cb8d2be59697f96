"""A host that knows nothing of rehearsals is still let run no step."""

import pytest

from runtree.v1.action_pb2 import Action
from runtree_service.domain.commands import actions
from runtree_service.domain.lifecycle import attempts, lifecycle
from tests.support.domain import World


@pytest.mark.parametrize("cleans_up", [False, True])
@pytest.mark.parametrize("rehearsal", [False, True])
def test_a_step_that_was_never_requested_is_not_admitted(rehearsal, cleans_up):
    world = World("code")
    tree, run = world.tree, world.root
    run.terms.rehearsal = rehearsal
    assert attempts.would_admit(tree, run, world.rules) != rehearsal
    if cleans_up:
        lifecycle.cancel(tree, run)
    actions.act(tree, run, Action(cleanup_attempt=1) if cleans_up else Action(attempt=1), world.rules, {})
    assert attempts.is_halted(run, cleans_up) == run.ended == rehearsal
