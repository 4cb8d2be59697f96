"""Looks for text wherever a store keeps bytes."""

import re
import subprocess
from pathlib import Path

from tests.stored.samples import dump


def traces(db, *marks, elsewhere=()):
    """The marks that are in a dump, in SQLite's own files or in these bytes, each with a little context."""
    places = [dumped := dump(db).encode(), *elsewhere]
    places += [bytes.fromhex(digits.decode()) for digits in re.findall(rb"(?:X'|\\x)([0-9a-fA-F]+)'", dumped)]
    if db.startswith("sqlite"):
        places.append(files_of(Path(db.removeprefix("sqlite:///"))))
    everything = b"\n".join(places)
    found = {mark: everything.find(mark.encode()) for mark in marks}
    return {mark: everything[max(at - 60, 0) : at + 60] for mark, at in found.items() if at >= 0}


def files_of(path):
    """Another process reads them, since closing one here would drop this process's locks on it."""
    return subprocess.check_output(["cat", *path.parent.glob(f"{path.name}*")])
