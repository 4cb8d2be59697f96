"""Tells a misspelt key of an agent file, which could drop a guard, from a key of another tool."""

import difflib
import re
from collections.abc import Collection, Mapping

from runtree_service.settings.tables import PolicyTable
from runtree_service.spelling import meant, plain

GUARDS = ("approval", "disallowed_tools", "budget", "spawn_policy", "max_iterations", "max_wall_seconds")
# The keys that are ours only inside another.
NESTED = dict.fromkeys(PolicyTable.model_fields, "spawn_policy") | {
    "max_tokens": "budget",
    "max_cost_micros": "budget",
}
# Keys with which Claude Code and its kin restrict an agent, and Runtree does not.
UNENFORCED = {
    *("permissionmode", "permission", "permissions", "hooks", "isolation", "sandbox", "mcpservers"),
    *("allowedtools", "readonly", "disabled", "disablemodelinvocation"),
}
# More of other tools' keys, which only look like ours.
FOREIGN = {*UNENFORCED, "mode", "modes", "skill"}
LOOSE_KEY = re.compile(r"""^([ \t]*)["']?([A-Za-z_-]+)["']?[ \t]*[:=\N{FULLWIDTH COLON}]""", re.MULTILINE)


def intended(key: str, fields: Mapping[str, str], given: Collection[str | None]) -> str | None:
    """What an unknown key stands for. `fields` are ours by their plain names; the file has `given`."""
    word = plain(key)
    if word in FOREIGN or (word == "maxtokens" and "budget" not in given):  # Elsewhere, a cap on one reply.
        return None
    if difflib.get_close_matches(word, ["approval"], cutoff=0.66) or "approval" in word:
        return "approval"
    if word.startswith("disallow"):
        return "disallowed_tools"
    if name := fields.get(meant(word, fields) or ""):
        return None if name == "description" and name in given else name  # Such as description_de.
    return (inner := meant(word, NESTED)) and f"{NESTED[inner]}: {{{inner}: ...}}"


def lost_guard(below: str, fields: Mapping[str, str]) -> str | None:
    """A guard among the lines that an indent, quotes or a slip have made part of another key's text."""
    for indent, key in LOOSE_KEY.findall(below):
        is_prose = indent and key.istitle()  # Such as "Budget: small" in an indented description.
        if not is_prose and intended(key, fields, ()) in GUARDS:
            return str(key)
    return None


def lost_restrictions(below: str) -> list[str]:
    """The same for keys whose loss gives the agent nothing that it would lack."""
    return [key for _, key in LOOSE_KEY.findall(below) if plain(key) in {*UNENFORCED, "tools"}]
