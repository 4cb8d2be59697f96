"""RunService's secrets, and the one call that gives a value: to a worker, for a run that it holds."""

from contextlib import suppress

from runtree.errors import NotFound, refusal
from runtree.v1 import secret_pb2 as rpc
from runtree.v1.store_pb2 import Command, SecretNews
from runtree.values.secrets import check_name
from runtree_service.api.gate import needs
from runtree_service.domain.commands.access import ADMIN, READ, WORK, WRITE, Caller
from runtree_service.domain.rules import checks
from runtree_service.engine.commands import Commands
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.secret_questions import SecretQuestions
from runtree_service.engine.secrets import SecretFinder
from runtree_service.engine.workers.dispatcher import Dispatcher
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.secrets import Secrets
from runtree_service.store.store import Store

MIN_VALUE_CHARS, MAX_VALUE_BYTES = 8, 16 * 1024


class SecretService:
    """One handler per RPC."""

    def __init__(self, store: Store, secrets: Secrets, questions: SecretQuestions) -> None:
        self._store = store
        self._secrets = secrets
        self._questions = questions

    @needs(WRITE, ADMIN)
    async def put_secret(self, request: rpc.PutSecretRequest, caller: Caller) -> rpc.PutSecretResponse:
        whose, name = _whose(caller, request.for_tenant, WRITE), check_name(request.name)
        checks.size(len(request.value.encode()), MAX_VALUE_BYTES, "value")
        if len(request.value.strip()) < MIN_VALUE_CHARS:
            why = f"needs {MIN_VALUE_CHARS} characters or more, or masking it would garble ordinary words"
            raise refusal("INVALID_FIELD", why, "value")
        time = await self._store.call(self._secrets.put, whose, name, request.value)
        await self._questions.close(whose)
        return rpc.PutSecretResponse(secret=_secret(name, time))

    @needs(READ, WRITE, ADMIN)
    async def list_secrets(self, request: rpc.ListSecretsRequest, caller: Caller) -> rpc.ListSecretsResponse:
        times = await self._store.call(self._secrets.times, _whose(caller, request.for_tenant, READ, WRITE))
        return rpc.ListSecretsResponse(secrets=[_secret(*each) for each in times.items()])

    @needs(WRITE, ADMIN)
    async def delete_secret(
        self, request: rpc.DeleteSecretRequest, caller: Caller
    ) -> rpc.DeleteSecretResponse:
        whose, name = _whose(caller, request.for_tenant, WRITE), check_name(request.name)
        return rpc.DeleteSecretResponse(existed=await self._store.call(self._secrets.delete, whose, name))


class WorkerSecretService:
    """A part of WorkerService."""

    def __init__(
        self, finder: SecretFinder, dispatcher: Dispatcher, commands: Commands, readers: Readers
    ) -> None:
        self._finder = finder
        self._dispatcher = dispatcher
        self._commands = commands
        self._readers = readers

    @needs(WORK)
    async def get_secret(self, request: rpc.GetSecretRequest, caller: Caller) -> rpc.GetSecretResponse:
        news = SecretNews(name=check_name(request.name), attempt=request.attempt, during=request.during)

        async def tell_run() -> bool:
            """The tree's owner refuses this unless the worker holds the run."""
            command = Command(run_id=request.run_id, worker_id=request.worker_id, secret=news)
            return (await self._commands.send(command)).asked

        checks.name(request.worker_id, "worker_id")
        await self._dispatcher.renew(request.worker_id, caller.tenant)
        with suppress(NotFound):
            root = await self._readers.of(request.run_id).root()
            if root.tenant == caller.tenant:
                whose = Whose(root.tenant, root.user)
                return rpc.GetSecretResponse(value=await self._finder.find(whose, news, tell_run))
        raise refusal("CLAIM_LOST", "this worker holds no such run", "run_id")


def _whose(caller: Caller, for_tenant: bool, *own_scopes: str) -> Whose:
    caller.require(*(ADMIN,) if for_tenant else own_scopes)
    return Whose(caller.tenant, "" if for_tenant else caller.user)


def _secret(name: str, time: float) -> rpc.Secret:
    secret = rpc.Secret(name=name)
    secret.update_time.FromMicroseconds(round(time * 1e6))
    return secret
