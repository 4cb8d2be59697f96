"""After a restore, a bucket or folder can have blobs that are newer than the database."""

import re
from itertools import islice

from runtree_service.store.blobs import places
from runtree_service.store.database import Database

PART = re.compile(r"([0-9a-f]{32})\.[0-9]+")
NAMES_PER_LOOK = 500


def remove(db: Database, setting: str, dry_run: bool) -> int:
    """Returns how many parts. A blob has its row before its first part, so servers may run meanwhile."""
    if (place := places.outside(setting, db.timeout)) is None:
        return 0
    count, parts = 0, filter(None, map(PART.fullmatch, place.names()))
    while keys := {part[0]: part[1] for part in islice(parts, NAMES_PER_LOOK)}:
        known = {
            row["key"] for row in db.query("SELECT key FROM blobs WHERE key = ANY(?)", list(keys.values()))
        }
        strays = [name for name, key in keys.items() if key not in known]
        if strays and not dry_run:
            place.delete(strays)
        count += len(strays)
    return count
