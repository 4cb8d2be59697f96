"""What callers outside the tree ask of a run."""

from runtree.errors import refusal
from runtree.v1.event_pb2 import RUNNER_EXTERNAL, RunEnd
from runtree.v1.run_pb2 import RUN_STATUS_COMPLETED, RUN_STATUS_FAILED
from runtree.v1.run_service_pb2 import FinishRunRequest
from runtree.v1.store_pb2 import Command, CommandReply
from runtree_service.domain.calls import calls
from runtree_service.domain.children import polling
from runtree_service.domain.children.estimates import History
from runtree_service.domain.children.family import Family
from runtree_service.domain.commands import actions, answers, claims, spawning
from runtree_service.domain.commands.access import Caller
from runtree_service.domain.forks.calls import original_calls
from runtree_service.domain.lifecycle import attempts, effects, lifecycle
from runtree_service.domain.questions import questions, secrets
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.talk import mailbox
from runtree_service.domain.tree import large
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree


def handle(tree: Tree, command: Command, rules: Rules, past: History) -> CommandReply:
    """On a tree that has ended it records nothing, so such a tree needs no owner."""
    run = tree.run(command.run_id)
    match command.WhichOneof("kind"):
        case "spawn":
            require_external(run)
            if run.paused and run.result is None and command.spawn.request_id not in run[Family].requests:
                raise refusal("RUN_PAUSED", f"run {run.id} is paused: resume it first")
            return CommandReply(
                call=spawning.spawn(tree, run, command.spawn, rules, past, calls.next_identity(run))
            )
        case "poll":
            require_external(run)
            if run.result is None:
                return CommandReply(
                    call=polling.poll(tree, run, command.poll, rules, calls.next_identity(run))
                )
        case "finish":
            require_external(run)
            if not _finished_alike(run, command.finish, rules):
                lifecycle.finish(tree, run, command.finish, rules)
        case "cancel":
            lifecycle.cancel(tree, run, command.cancel.include_detached)
        case "claim":
            attempt = claims.claim(tree, run, command.worker_id)
            return CommandReply(attempt=attempt, originals=original_calls(tree, run))
        case "act":
            grants = claims.act(tree, run, command, rules, past)
            cleans_up = all(not action.HasField("attempt") for action in command.act.actions)
            return CommandReply(grants=grants, halted=attempts.is_halted(run, cleans_up))
        case "pause":
            lifecycle.pause(tree, run)
        case "resume":
            answers.resume(tree, run, command.user, command.resume.unless_held)
        case "send":
            try:
                earlier = command.earlier if command.HasField("earlier") else None
                return CommandReply(sent=mailbox.send(tree, run, command.send, command.user, rules, earlier))
            finally:
                actions.fail_if_unreachable(tree, [run], rules)
        case "answer":
            caller = Caller(
                run.terms.tenant, command.user, frozenset(command.scopes), "", command.authenticated
            )
            question = questions.find(run, command.answer.question_id).question
            caller.require_may_answer(run, question, answers.approves(command.answer))
            return CommandReply(answer=answers.answer(tree, run, command.answer, command.user, rules))
        case "secret" if command.worker_id:
            claims.require_held(run, command.worker_id, command.secret.attempt)
            return CommandReply(asked=effects.need_secret(tree, run, command.secret, rules))
        case "secret":
            secrets.provide(tree, run, command.secret.name)
        case "reload":
            pass  # It is for the engine, and for a live tree.
        case _:
            raise refusal("INVALID_FIELD", "the replica that owns the run does not know this command")
    return CommandReply()


def require_external(run: Run) -> None:
    if run.terms.runner != RUNNER_EXTERNAL:
        message = f"only a run of the agent 'external' is driven from outside, not {run.terms.spec.agent!r}"
        raise refusal("NOT_EXTERNAL", message, "run_id")


def _finished_alike(run: Run, request: FinishRunRequest, rules: Rules) -> bool:
    first = run.receipt or run.result
    if first is None:
        return False
    if request.HasField("error"):
        return first.status == RUN_STATUS_FAILED and first.error == lifecycle.agent_error(request.error)
    answered = run.receipt is not None or first.status == RUN_STATUS_COMPLETED
    if not answered or large.identity(first, "final_text") != large.identity(
        RunEnd(final_text=request.final_text), "final_text"
    ):
        return False
    checks.data(request.structured_payload, rules.limits.max_result_bytes, "structured")
    return large.identity(first.structured_payload) == large.identity(request.structured_payload)
