"""The tool with which a model loads a skill, and reads its files."""

from dataclasses import replace
from pathlib import PurePath

from runtree.agents.definitions import ToolContext
from runtree_service.agents.projects.skills import SKILL_TOOL, Skill, Skills
from runtree_service.agents.tools.files import Count, Workspace
from runtree_service.agents.tools.tool import Tool, ToolError, from_function
from runtree_service.settings import Settings

# In characters. The list of skills goes with every request.
MAX_DESCRIPTION, MIN_DESCRIPTION, ALL_DESCRIPTIONS = 1536, 100, 24_000
PURPOSE = """\
Loads a skill: instructions for one kind of task. If one fits your task, load it first, and follow it. \
`args` is what it should work on. To read one of its files instead, give the path as `file`, from line \
`offset`. The skills are:
"""


def skill_tool(skills: Skills, settings: Settings) -> Tool:
    def load(skill: str, context: ToolContext, args: str = "", file: str = "", offset: Count = 1) -> str:
        try:
            found = skills.find(skill)
        except LookupError as error:
            raise ToolError(str(error)) from None
        return _read(found, file, offset, settings) if file else found.text(args, context.run_id)

    offered = skills.offered()
    room = max(min(ALL_DESCRIPTIONS // len(offered), MAX_DESCRIPTION), MIN_DESCRIPTION)
    listing = "\n".join(f"- {skill.name}: {skill.description[:room]}" for skill in offered)
    return replace(from_function(load, True, SKILL_TOOL), description=PURPOSE + listing)


def _read(skill: Skill, file: str, offset: int, settings: Settings) -> str:
    """By the rules of `Read`, within the skill's folder. A plugin's own files go by their full paths."""
    folder, path, home = skill.folder, PurePath(file), skill.home
    if folder and path.is_relative_to(skill.place):
        path = path.relative_to(skill.place)
    elif home and home.plugin and path.is_relative_to(home.place):
        folder, path = home.root.resolve(), path.relative_to(home.place)
    if folder is None:
        raise ToolError(f"the skill {skill.name} has no files")
    withheld = [*settings.own_files(), folder / ".mcp.json"]
    try:
        return Workspace(folder, settings.workspace_allow, withheld).read(str(path), offset)
    except ToolError as error:
        raise ToolError(str(error).replace("outside the workspace", "outside the skill's folder")) from None
