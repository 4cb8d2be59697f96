"""`runtree secret`."""

import getpass
import sys
from typing import Annotated

import typer

from runtree_service.cli.common import (
    DEFAULT_SERVER,
    Config,
    Db,
    Json,
    Server,
    Tls,
    Token,
    command,
    connect,
    print_json,
    reporting,
)

app = typer.Typer(help="Keep credentials for runs.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The secret's name.")]
ForTenant = Annotated[bool, typer.Option("--for-tenant", help="The tenant's, not your own. Needs `admin`.")]


@app.command()
def put(
    name: Name,
    for_tenant: ForTenant = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Store or replace a secret. Its value is asked for, or read from standard input."""

    @command
    async def store() -> None:
        async with await connect(server, token, tls) as client:
            await client.put_secret(name, value, for_tenant=for_tenant)
        print(f"stored {name}")

    with reporting():  # Before the event loop starts, which would hold back Ctrl-C.
        value = getpass.getpass("Value: ") if sys.stdin.isatty() else _piped()
    store()


def _piped() -> str:
    """Without what an editor or `echo` adds."""
    return sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")


@app.command("list")
@command
async def list_secrets(
    for_tenant: ForTenant = False,
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """List secrets, without their values."""
    async with await connect(server, token, tls) as client:
        for secret in await client.list_secrets(for_tenant=for_tenant):
            line = f"{secret.name}  put at {secret.update_time.ToDatetime():%Y-%m-%d %H:%M} UTC"
            print_json(secret) if as_json else print(line)


@app.command()
@command
async def delete(
    name: Name,
    for_tenant: ForTenant = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Delete a secret."""
    async with await connect(server, token, tls) as client:
        existed = await client.delete_secret(name, for_tenant=for_tenant)
    print(f"deleted {name}" if existed else f"there was no secret {name}")


@app.command()
def key() -> None:
    """Make a key for RUNTREE_SECRETS_KEY."""
    from cryptography.fernet import Fernet

    print(Fernet.generate_key().decode())


@app.command()
@command
async def rotate(
    drop_unreadable: Annotated[
        bool, typer.Option("--drop-unreadable", help="First delete, for good, those that no key opens.")
    ] = False,
    db: Db = None,
    config: Config = None,
) -> None:
    """Encrypt all secrets under the first key of RUNTREE_SECRETS_KEY. Servers may keep running."""
    from runtree_service.settings import load_settings
    from runtree_service.store.maintenance import open_log
    from runtree_service.store.secrets import Keys, Secrets

    settings = load_settings(config, db=db)
    with open_log(settings.db) as event_log:
        secrets = Secrets(event_log.db, Keys(settings.secrets_key.get_secret_value()))
        if drop_unreadable:
            print(f"deleted {secrets.drop_unreadable()} unreadable secrets")
        print(f"encrypted {secrets.rotate()} secrets again: all are now under the first key")
