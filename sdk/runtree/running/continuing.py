"""How `ctx.continue_as_new` ends an agent's function, and what the run then starts again with."""

from collections.abc import Mapping

from runtree.agents.definitions import CodeAgent
from runtree.agents.specs import Spec
from runtree.errors import refusal
from runtree.runs import NOT_A_ROOT
from runtree.tasks.scope import current_step
from runtree.v1.event_pb2 import NewInput
from runtree.values import check_text, object_payload

CAUGHT = "the agent returned after ctx.continue_as_new: do not catch what that raises, and await its task"


class ContinueAsNew(BaseException):
    """No `Exception`, so that it passes `except Exception` and runs every `finally` block."""

    def __init__(self, given: object) -> None:
        super().__init__("let this pass: it ends the agent's function, so that the run can continue as new")
        self.given = given


def require_may_continue(run_id: str) -> None:
    if current_step.get():
        raise RuntimeError("a step cannot continue as new: return from it, and do so in the agent")
    if "." in run_id:
        raise refusal("NOT_A_ROOT", NOT_A_ROOT)


def asked_in(raised: BaseException) -> ContinueAsNew | None:
    """A task group wraps it. If another of its tasks has failed, that counts instead."""
    if isinstance(raised, BaseExceptionGroup):
        found = [asked_in(each) for each in raised.exceptions]
        return found[0] if all(found) else None
    return raised if isinstance(raised, ContinueAsNew) else None


def new_input(agent: CodeAgent, given: object) -> NewInput:
    if given is None:
        return NewInput()
    if agent.takes:
        (spec := Spec(agent, given)).pass_on_files()
        return NewInput(params_payload=spec.proto.params_payload)
    if isinstance(given, Mapping):
        return NewInput(params_payload=object_payload(given, "params"))
    if isinstance(given, str):
        return NewInput(prompt=check_text(given, "prompt"))
    raise TypeError(f"{agent.name} continues with a prompt or a dict of params, not {type(given).__name__}")
