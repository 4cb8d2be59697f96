"""Options, exit codes and error reporting that the commands share."""

import asyncio
import functools
import json
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn, ParamSpec

import typer
import uvloop
from google.protobuf.message import Message

from runtree import Client, RuntreeError, Status, Unavailable
from runtree.errors import SetupError
from runtree_service.cli.render import printable
from runtree_service.doors.protojson import to_dict

P = ParamSpec("P")

DEFAULT_SERVER = "127.0.0.1:50051"
REFUSED, UNAVAILABLE = 2, 5
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
EXIT_CODES = {Status.FAILED: 1, Status.CANCELLED: 3, Status.TIMED_OUT: 4}

Server = Annotated[str, typer.Option(envvar="RUNTREE_SERVER", help="HOST:PORT, or several with commas.")]
Token = Annotated[
    str, typer.Option(envvar="RUNTREE_TOKEN", help="A bearer token, or @FILE to keep reading it from a file.")
]
Tls = Annotated[str, typer.Option(envvar="RUNTREE_TLS", help="Use TLS: a CA's PEM file, or `system`.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, one value per line.")]
Config = Annotated[Path | None, typer.Option(help="The settings file.", show_default="runtree.toml")]
Agents = Annotated[Path | None, typer.Option(help="The folder of agents: *.py and *.md.")]
Db = Annotated[
    str | None, typer.Option(help="sqlite:///PATH or postgresql://...", show_default="sqlite:///runtree.db")
]


def command(function: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Runs an async command."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        with reporting():
            uvloop.run(function(*args, **kwargs))

    return run


@contextmanager
def reporting() -> Iterator[None]:
    """Reports what a command's user can fix, without a traceback."""
    try:
        yield
    except Unavailable as error:
        fail(str(error), UNAVAILABLE)
    except RuntreeError as error:
        fail(f"{error} [{error.reason}]")
    except BrokenPipeError:
        raise  # Typer ends quietly, as a pipe into `head` expects.
    except (SetupError, OSError, UnicodeError) as error:
        fail(str(error))


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def fail(message: str, code: int = REFUSED) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    raise typer.Exit(code)


def trust(tls: str) -> bool | bytes:
    return tls == "system" or (bool(tls) and Path(tls).read_bytes())


def bearer(token: str) -> str | Callable[[], str]:
    """No token begins with @, so that names a file, which another program may renew."""
    file = Path(token[1:])
    return (lambda: file.expanduser().read_text(encoding="utf-8-sig").strip()) if token[:1] == "@" else token


async def connect(server: str, token: str, tls: str) -> Client:
    """A client that rides out restarts. A server that is not there to begin with is reported at once."""
    addresses = server.split(",")
    async with Client(addresses, token=bearer(token), tls=trust(tls), retry_seconds=len(addresses)) as probe:
        try:
            async with asyncio.timeout(10 * len(addresses)):
                await probe.list_agents()
        except (Unavailable, TimeoutError) as error:
            fail(
                f"{str(error) or f'no answer from {server}'}\nIs `runtree serve` running there?", UNAVAILABLE
            )
        except RuntreeError:
            pass  # It answered, and the command's own call will say what is wrong.
    return Client(addresses, token=bearer(token), tls=trust(tls))


def print_json(message: Message) -> None:
    print(json.dumps(to_dict(message)), flush=True)


def pairs(options: list[str] | None, flag: str) -> dict[str, str]:
    for option in options or ():
        if "=" not in option:
            fail(f"{flag} takes NAME=VALUE, not {option!r}")
    return dict(option.split("=", 1) for option in options or ())
