"""The client's methods for secrets."""

from runtree.client.connection import Connection
from runtree.v1 import secret_pb2 as rpc
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree.values import check_text
from runtree.values.secrets import check_name


class SecretMethods:
    """A part of `Client`. Each is about your own secrets or, with `for_tenant`, about the tenant's."""

    _connection: Connection

    async def put_secret(self, name: str, value: str, *, for_tenant: bool = False) -> rpc.Secret:
        """Stores or replaces a secret. Runs that wait for it go on."""
        request = rpc.PutSecretRequest(
            name=check_name(name), value=check_text(value, "value"), for_tenant=for_tenant
        )
        secret: rpc.Secret = (await self._connection.call(RunServiceStub, "PutSecret", request)).secret
        return secret

    async def list_secrets(self, *, for_tenant: bool = False) -> list[rpc.Secret]:
        """Their names and times. No call gives a value back."""
        request = rpc.ListSecretsRequest(for_tenant=for_tenant)
        return list((await self._connection.call(RunServiceStub, "ListSecrets", request)).secrets)

    async def delete_secret(self, name: str, *, for_tenant: bool = False) -> bool:
        """Whether it was there."""
        request = rpc.DeleteSecretRequest(name=check_name(name), for_tenant=for_tenant)
        return bool((await self._connection.call(RunServiceStub, "DeleteSecret", request)).existed)
