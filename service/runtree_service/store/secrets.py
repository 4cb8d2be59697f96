"""Secrets are rows beside the log, and no events, so that they can be replaced and deleted."""

from runtree_service.store.blobs.holds import Whose
from runtree_service.store.database import Transaction


def delete_all_of(tx: Transaction, whose: Whose) -> int:
    """Returns how many there were. With no user, these are the tenant's own."""
    return len(tx.query("DELETE FROM secrets WHERE tenant = ? AND owner = ? RETURNING name", *whose))
