"""What an agent's code does to its run, wherever that code runs."""

from runtree.errors import RuntreeError, from_proto, refusal
from runtree.v1.action_pb2 import Action
from runtree.v1.event_pb2 import MessageSent
from runtree_service.domain.budgets import caps, reservations, usage
from runtree_service.domain.calls import calls, memory, retries, state, text
from runtree_service.domain.children import polling
from runtree_service.domain.children.estimates import History
from runtree_service.domain.commands import keeping, metering, rehearsals, spawning
from runtree_service.domain.forks import calls as reuse
from runtree_service.domain.forks import tally
from runtree_service.domain.lifecycle import attempts, continuing, effects, lifecycle, parking, wall
from runtree_service.domain.questions import approvals, questions
from runtree_service.domain.rules import checks
from runtree_service.domain.rules.rules import Rules
from runtree_service.domain.talk import mailbox
from runtree_service.domain.tree import labels
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

# What code may still do once its run is stopping. Its other calls are refused, and its reports dropped.
CLEANUP_ACTIONS = (
    *("step", "retry", "request", "cancel", "cleanup_attempt"),
    *("draw", "usage", "remember", "mismatch"),
)
# After one of these the code is over.
LAST_ACTIONS = ("finish", "continue_as_new")


def act(tree: Tree, run: Run, action: Action, rules: Rules, past: History) -> None:
    """Never refuses. A refused call gets that as its answer; anything else refused fails the run."""
    kind = action.WhichOneof("kind")
    if not run.needs_host or 0 < action.report <= run.reports:
        return
    if run.cleaning and kind in LAST_ACTIONS:
        lifecycle.cleaned_up(tree, run)
    if run.stopping and kind not in CLEANUP_ACTIONS and not action.call:
        return
    try:
        _act(tree, run, action, rules, past)
    except RuntreeError as error:
        lifecycle.fail(tree, run, error.to_proto(), cleans_up=kind not in LAST_ACTIONS)
    if tree.is_full(rules.limits):
        fail_if_unreachable(tree, mailbox.take_listening(tree), rules)


def fail_if_unreachable(tree: Tree, runs: list[Run], rules: Rules) -> None:
    """A full tree takes no message, so a run that waits for one would wait for ever."""
    try:
        tree.require_room(rules.limits)
    except RuntreeError as error:
        for run in runs:
            if run.awaiting_input and mailbox.waits_for_good(run):
                lifecycle.fail(tree, run, error.to_proto())


def _act(tree: Tree, run: Run, action: Action, rules: Rules, past: History) -> None:
    kind = action.WhichOneof("kind")
    if not action.call:
        _raise_refusal(action)
    if action.call and kind in ("step", "retry", "cancel"):
        reservations.end_for_step(tree, run, action.call)
    match kind:
        case "step" if action.call:
            if not calls.is_over(run, action.call):
                calls.settle_step(tree, run, action, rules)
        case "retry" if action.call:
            if not calls.is_over(run, action.call):
                error = lifecycle.agent_error(action.retry.error)
                after = checks.duration(action.retry.after, "after")
                retries.back_off(tree, run, action.call, error, after, rules, **calls.identity(action))
        case "settle":
            metering.settle(tree, run, action.settle, rules)
        case "mismatch" if run.terms.rehearsal:
            effects.diverge(tree, run, lifecycle.agent_error(action.mismatch.error).message)
        case "mismatch":
            parking.park(tree, run, action.mismatch, rules)
        case "matched":
            parking.unpark(tree, run)
        case "held_up":
            wall.hold_up(tree, run, action.held_up)
        case "text":
            text.write(tree, run, action.text, rules, action.report, action.during)
        case "finish":
            lifecycle.finish(tree, run, action.finish, rules)
        case "continue_as_new" if run.terms.rehearsal:  # The record is of the last segment.
            effects.diverge(tree, run, "it would have continued as new")
        case "continue_as_new":
            continuing.ask(tree, run, action.continue_as_new, rules)
        case "usage" if action.report and run.is_forked and reuse.is_old_usage(tree, run, action.usage):
            tally.save(tree, run, action.usage, report=action.report)
        case "usage":
            usage.report(tree, run, action.usage, action.report, action.during, bool(caps.of(run, rules)))
            if not caps.count(tree, run, action.usage, rules):
                lifecycle.exhaust(tree, run, "daily_cap")
            attempts.enforce_limits(tree, run, rules)
        case "state_payload":
            state.replace(tree, run, action.state_payload, rules, action.report)
        case "label":
            labels.label(tree, run, action.label, rules)
        case "keep_back":
            keeping.keep_back(tree, run, action.keep_back, rules)
        case "remember":
            memory.remember(tree, run, action.remember, rules)
        case "attempt":
            attempts.admit(tree, run, rules, action.attempt)
        case "cleanup_attempt":  # The reply says whether the run is still cleaning up.
            effects.permit(tree, run, action.cleanup_attempt)
        case "request":
            _request(tree, run, action, rules)
        case "cancel" if action.call:
            _cancel(tree, run, action, rules)
        case _ if not action.call:
            raise refusal("INVALID_FIELD", f"{kind or 'an empty or unknown action'} needs a number", "call")
        case "draw" if action.call not in run[calls.Calls].numbered:
            calls.draw(tree, run, action, rules)
        case _ if action.call not in run[calls.Calls].numbered:
            _call(tree, run, action, rules, past)


def _raise_refusal(action: Action) -> None:
    if action.HasField("refusal"):
        raise from_proto(action.refusal)


def _request(tree: Tree, run: Run, action: Action, rules: Rules) -> None:
    steps = calls.request_steps(tree, run, action.request, rules)
    if run.terms.rehearsal:
        rehearsals.requested(tree, run, steps)
    elif run.is_forked:
        reuse.requested(tree, run, steps)


def _cancel(tree: Tree, run: Run, action: Action, rules: Rules) -> None:
    calls.cancel(tree, run, action, rules)
    questions.withdraw(tree, run, questions.open_for_call(run, action.call))
    mailbox.serve_receivers(tree, run)  # It may have given a message back.


def _call(tree: Tree, run: Run, action: Action, rules: Rules, past: History) -> None:
    # Outside the `try`: in a full tree, code that caught a recorded refusal could go on recording more.
    tree.require_room(rules.limits)
    call = calls.identity(action)
    try:
        run.require_live()
        if run.terms.rehearsal and rehearsals.answer(tree, run, action, call):
            return
        if run.is_forked and reuse.answer(tree, run, action, call):
            return
        _raise_refusal(action)
        match action.WhichOneof("kind"):
            case "spawn":
                spawning.spawn(tree, run, action.spawn, rules, past, call, whole=True)
            case "poll":
                polling.poll(tree, run, action.poll, rules, call)
            case "cancel_children":
                # From the last, so that none is let in only to be cancelled.
                for run_id in reversed(polling.polled_ids(tree, run, action.cancel_children, rules)):
                    lifecycle.cancel(tree, tree.runs[run_id])
                polling.poll(tree, run, action.cancel_children, rules, call)
            case "sleep":
                calls.sleep(tree, run, action.sleep, rules, call)
            case "send":
                mailbox.send(tree, tree.run(action.send.run_id), action.send, run.id, rules)
                tree.record(run, **call, message_sent=MessageSent())
            case "receive":
                mailbox.receive(tree, run, action.receive, call)
            case "ask" if action.ask.tool:
                approvals.ask(tree, run, action.ask, rules, **call)
            case "ask":
                questions.ask(tree, run, action.ask, rules, **call)
            case _:
                raise refusal(
                    "INVALID_FIELD", "is empty, or of a kind that this server does not know", "call"
                )
    except RuntreeError as error:
        if not effects.heed(tree, run, error.to_proto()):
            tree.record(run, **call, refused=error.to_proto())
