"""How a run in this process gets a secret."""

from functools import partial

from runtree.admission.permits import Permit
from runtree.errors.secrets import known_secrets
from runtree.replay.calls import Wait
from runtree.v1.store_pb2 import SecretNews
from runtree.values.secrets import check_name
from runtree_service.domain.lifecycle import effects
from runtree_service.domain.questions import secrets
from runtree_service.engine.running.execution import Execution
from runtree_service.engine.values import through_outages
from runtree_service.store.blobs.holds import Whose


async def find(execution: Execution, name: str, during: int = 0) -> str | Wait:
    """The value, or what to wait for before looking again."""
    run, news = execution.run, SecretNews(name=name, during=during)

    async def tell_run() -> bool:
        asked = execution.decide(effects.need_secret, news, execution.rules)
        if asked:
            await execution.cleared(even_if_done=True)
        return asked

    value = await through_outages(partial(execution.secrets.find, _whose(execution), news, tell_run))
    # A run that is stopping asks nobody, so it waits until it is stopped.
    return value or partial(execution.until, lambda: not (run.done or secrets.awaited(run, name)))


async def get(execution: Execution, name: str, permit: Permit | None = None) -> str:
    """For a model agent. From now on the value is masked in all that the run records."""
    while not isinstance(found := await find(execution, check_name(name)), str):
        await (permit.step_aside(found) if permit else found())
    known_secrets.get().add(name, found)
    return found


async def is_there(execution: Execution, name: str) -> bool:
    return await through_outages(partial(execution.secrets.look, _whose(execution), name)) is not None


def _whose(execution: Execution) -> Whose:
    return Whose(execution.run.terms.tenant, execution.run.terms.user)
