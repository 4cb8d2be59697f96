"""Times and random values outside steps.

Each is known by its branch and that branch's last call. So neither the order of branches nor what a retry
does elsewhere moves a value to another place. In a passage, whose branches a framework begins, they are
known by their order.
"""

import hashlib
import secrets
from datetime import datetime

from runtree.replay.calls import Call
from runtree.replay.journal import Journal
from runtree.replay.open_passages import Passage, innermost
from runtree.runs import call_key
from runtree.tasks.branches import current_branch
from runtree.tasks.places import Place
from runtree.values import check_text
from runtree.values.secrets import refuse_secrets

NOW, RANDOM = "ctx.now()", "ctx.uuid() or ctx.random()"


def now(journal: Journal) -> datetime:
    if passage := innermost():
        time = _draw_in(journal, passage, NOW, passage.count(NOW), journal.now().isoformat())
        return datetime.fromisoformat(time)
    place = _here()
    # With no record amid recorded calls, a deploy has added it. The present would be the wrong time there.
    fresh = (journal.history.unmatched and place.time) or journal.now().isoformat()
    place.time = _draw(journal, place, NOW, fresh)
    return datetime.fromisoformat(place.time)


def random_bytes(journal: Journal) -> bytes:
    """Only a seed is recorded, for all the values between two calls."""
    if passage := innermost():
        return expand(_draw_in(journal, passage, RANDOM, 1, secrets.token_hex(16)), passage.count(RANDOM))
    place = _here()
    if not place.seed:
        place.seed, place.drawn = (
            _draw(journal, place, RANDOM, secrets.token_hex(16)),
            0,
        )
    place.drawn += 1
    return expand(place.seed, place.drawn)


def pin(journal: Journal, name: str, text: str) -> str:
    label = "the pin " + repr(check_text(name, "name")[:100])
    refuse_secrets(journal.secrets, (label + check_text(text, "text")).encode(), "a pin")
    return journal.draw(Call(label), text, inherits=False)


def expand(seed: str, count: int) -> bytes:
    return hashlib.sha256(f"{seed}/{count}".encode()).digest()[:16]


def _here() -> Place:
    branch = current_branch.get()
    assert branch
    return branch.place


def _draw_in(journal: Journal, passage: Passage, label: str, number: int, fresh: str) -> str:
    if (key := call_key(passage.key, label, b"", number)) not in passage.results:
        passage.results[key] = journal.draw(Call(label, key=key), fresh)
    return str(passage.results[key])


def _draw(journal: Journal, place: Place, label: str, fresh: str) -> str:
    key, former_key = place.keys_of_draw(label, journal.digester.of_branch)
    return journal.draw(Call(label, key=key, former_key=former_key), fresh)
