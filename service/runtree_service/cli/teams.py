"""`runtree graph` and `runtree team-schema`."""

import json
from typing import Annotated

import typer

from runtree_service.cli.common import Agents, Config, command, fail

app = typer.Typer()


@app.command()
@command
async def graph(
    name: Annotated[str, typer.Argument(help="The team.")], agents: Agents = None, config: Config = None
) -> None:
    """Print a team's graph as Mermaid."""
    from runtree import SetupError
    from runtree_service.agents.projects.layout import Layout, team_name
    from runtree_service.agents.team_files import TeamFile
    from runtree_service.settings import load_settings
    from runtree_service.teams.checks import unknown
    from runtree_service.teams.graph import mermaid

    if (root := load_settings(config, agents=agents).agents) is None or not root.is_dir():
        fail("give --agents, with the folder that has the team's file")
    paths = {team_name(entry.path): entry.path for entry in Layout(root).entries if entry.kind == "team"}
    if name not in paths:
        fail(unknown("team", name, paths))
    if mistakes := (file := TeamFile(paths[name])).mistakes():
        raise SetupError("\n".join(mistakes))
    print(mermaid(file.team))


@app.command()
def team_schema() -> None:
    """Print the JSON Schema of a team's file, for editors."""
    from runtree_service.teams import definition

    print(json.dumps(definition.team_schema(), indent=2))
