"""Puts the commands together."""

import io
import os
import sys

# Set before gRPC loads: its C core would otherwise print its own notes beside our errors.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import typer

from runtree_service import files
from runtree_service.cli import (
    deleting,
    demo,
    diff,
    forks,
    mcp,
    operate,
    runs,
    schedules,
    secrets,
    talk,
    teams,
    transcript,
    usage,
)
from runtree_service.cli import files as file_commands
from runtree_service.cli.calibrate import command as calibrate
from runtree_service.cli.chat import command as chat
from runtree_service.cli.evals import command as evals

app = typer.Typer(
    help="Runs trees of AI agents durably.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (runs.app, chat.app, talk.app, forks.app, transcript.app, usage.app, operate.app, demo.app):
    app.add_typer(commands)
app.add_typer(calibrate.app)
app.add_typer(deleting.app)
app.add_typer(diff.app)
app.add_typer(evals.app)
app.add_typer(mcp.app)
app.add_typer(teams.app)
app.add_typer(file_commands.app, name="file")
app.add_typer(schedules.app, name="schedule")
app.add_typer(secrets.app, name="secret")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    files.raise_limit()
    app(prog_name="runtree")
