"""`runtree diff`."""

import sys
from typing import Annotated

import typer

from runtree_service.cli.common import DEFAULT_SERVER, Server, Tls, Token, command, connect
from runtree_service.cli.render import printable
from runtree_service.cli.runs import RunId

app = typer.Typer()


@app.command()
@command
async def diff(
    run_id: RunId,
    at: Annotated[int, typer.Option(min=0, help="As of this event.", show_default="the latest")] = 0,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Print what a tree has changed in its sandbox, as a patch for `git apply`."""
    async with await connect(server, token, tls) as client:
        patch = await client.handle(run_id).diff(as_of_sequence=at)
    if sys.stdout.isatty():  # Its bytes could drive the terminal.
        print(printable(patch.decode(errors="replace")), end="")
    else:
        sys.stdout.buffer.write(patch)
