"""A batch that policy holds: its parent pauses, and a question asks whether it may start."""

from itertools import islice

from runtree.v1 import event_pb2 as ev
from runtree.v1 import talk_pb2 as pb
from runtree.v1.run_pb2 import Estimate, RunSpec
from runtree.values import to_payload
from runtree_service.domain.children.family import Batch, Family
from runtree_service.domain.questions import questions
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

SHOWN_TASKS, SHOWN_CHARS = 20, 200


def is_above_policy(run: Run, expected: Estimate) -> bool:
    policy = run.terms.spawn_policy
    if 0 < policy.hold_above_children < expected.children:
        return True
    limit = policy.hold_above_cost_micros
    return limit > 0 and (expected.cost_incomplete or expected.cost_micros > limit)


def ask_about_held(tree: Tree, run: Run, rules: Rules) -> None:
    """Also at adoption, since a batch that was held in format 1 has no question yet."""
    if run.paused and not (run.ended or run.terms.rehearsal):
        asked = {each.call for each in questions.open_ones(run, pb.QUESTION_KIND_FAN_OUT)}
        for batch in run[Family].backlog:
            if (
                batch.needs_approval
                and batch.call not in asked
                and is_above_policy(run, batch.announced.estimate)
            ):
                questions.raise_question(tree, run, _question(batch), rules, call=batch.call)


def resume_if_decided(tree: Tree, run: Run) -> None:
    """A run that was paused only for its batches goes on when each has its answer."""
    if (
        run.paused
        and run[Family].paused_for_approval
        and not questions.open_ones(run, pb.QUESTION_KIND_FAN_OUT)
    ):
        tree.record(run, resumed=ev.Resumed())


def _question(batch: Batch) -> pb.Question:
    expected = batch.announced.estimate
    agents = ", ".join(dict.fromkeys(child.agent for child in batch.announced.children if child.child_run_id))
    bound = "at least" if expected.cost_incomplete else "at most" if expected.upper_bound else "about"
    cost = f"{bound} ${expected.cost_micros / 1e6:,.2f}" if expected.cost_micros else ""
    return pb.Question(
        kind=pb.QUESTION_KIND_FAN_OUT,
        text=f"Start {expected.children} children ({agents[:200]}){cost and f', for {cost}'}?",
        arguments_payload=to_payload({"children": expected.children}, "arguments"),
        tasks=[_task(child.terms.spec) for child in islice(batch.queue or (), SHOWN_TASKS)],
    )


def _task(spec: RunSpec) -> str:
    params = spec.params_payload
    given = spec.prompt or spec.prompt_blob.beginning, params.json or params.blob.beginning
    shown = (f"{text[:SHOWN_CHARS]}{'…' * (len(text) > SHOWN_CHARS)}" for text in given if text)
    return " ".join([f"{spec.agent}:", *shown])
