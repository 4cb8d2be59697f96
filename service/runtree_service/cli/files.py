"""`runtree file`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from runtree import File
from runtree_service.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    Tls,
    Token,
    command,
    connect,
    fail,
    print_json,
)

app = typer.Typer(help="Upload and read files.", no_args_is_help=True)


@app.command()
@command
async def upload(
    path: Annotated[Path, typer.Argument(help="A file of up to 1 GiB.")],
    name: Annotated[str, typer.Option(help="What to call it.", show_default="the path's name")] = "",
    media_type: Annotated[str, typer.Option(help="Such as image/png.", show_default="by its name")] = "",
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Store a file, and print its id."""
    async with await connect(server, token, tls) as client:
        file = await client.upload_file(File(path, name, media_type))
    print_json(file.to_proto()) if as_json else print(file.file_id)


@app.command()
@command
async def read(
    file_id: Annotated[str, typer.Argument(help="The file's id.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to save it.", show_default="standard output")
    ] = None,
    run: Annotated[str, typer.Option(help="A run that names it, if the file is another user's.")] = "",
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Write out a file's bytes."""
    if output is None and sys.stdout.isatty():  # Its bytes could drive the terminal.
        fail("give --output, or redirect standard output")
    if output and output.exists() and not output.is_file():
        fail(f"--output: {output} is not a regular file")
    async with await connect(server, token, tls) as client:
        chunks = client.read_file(file_id, run_id=run)
        if output is None:
            async for chunk in chunks:
                sys.stdout.buffer.write(chunk)
            return
        output = output.resolve()
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:  # Only the whole gets the name.
            with (part := Path(scratch, output.name)).open("wb") as opened:
                async for chunk in chunks:
                    opened.write(chunk)
            part.replace(output)
