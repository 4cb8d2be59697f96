"""Claude Code projects and plugins, in the shapes that public ones have."""

import json
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from runtree_service.bootstrap import open_catalog
from runtree_service.settings import Settings

NEVER_IMPORTED = "raise SystemExit('imported')"
NOTES = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}
PROJECT = {
    "README.md": "# Shop",
    "CLAUDE.md": "Prices are in cents. See @docs/style.md",
    "docs/style.md": "---\ntitle: Style\n---\nWrite briefly. @../CLAUDE.md",
    "setup.py": NEVER_IMPORTED,
    "shop/jobs.py": f"import runtree\n{NEVER_IMPORTED}",
    "node_modules/left/SKILL.md": "---\nname: left",
    ".claude/hooks/guard.py": NEVER_IMPORTED,
    ".claude/agents/README.md": "The agents.",
    ".claude/agents/clerk.md": "---\nname: clerk\ndescription: Helps: with orders\n---\nHelp.",
    ".claude/agents/team/auditor.md": "---\ntools: ask_user\nskills:\n  - refunds\n---\nAudit.",
    ".claude/agents/mute.md": "---\ntools: ask_user\n---\n",
    ".claude/commands/git/tag.md": "# Tags a release\n\nTag $ARGUMENTS.",
    ".claude/skills/refunds/SKILL.md": (
        "---\nname: Refund Rules\ndescription: Refunds orders. Use for: returns, #complaints\n"
        "argument-hint: [order] [reason]\nversion: 1.0\nmetadata:\n  tags: [a, b]\n---\n"
        "Refund at most $50. See [limits](references/limits.md)."
    ),
    ".claude/skills/refunds/references/limits.md": "---\nname: limits\ntools: Read\n---\nThirty days.",
    ".claude/skills/refunds/helper.py": f"import runtree\n{NEVER_IMPORTED}",
}


def write(root, files):
    """A dict is written as JSON, and a path as a link to it."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
    return root


async def catalog(folder, **settings):
    async with AsyncExitStack() as stack:
        return await open_catalog(Settings(agents=folder, model="openai:default", **settings), stack)
