"""The room that trees hold under their tenants' daily caps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from runtree_service.store.database import Database


@dataclass(eq=False)
class Hold:
    """One tree's, in micros."""

    tree_id: str
    tenant: str
    reserved: int  # By its calls in flight.
    wanted: Sequence[int]  # One for each call that asks.
    added: list[tuple[int, int]] = field(default_factory=list)  # Each with all that the tenant then held.

    @property
    def cost(self) -> int:
        return self.reserved + sum(cost for cost, _ in self.added)


def write(db: Database, replica: str, holds: Sequence[Hold], left: Mapping[str, int]) -> dict[str, int]:
    """Replaces these trees' holds, adding what is wanted as far as it fits. Returns each tenant's sum."""
    with db.transaction("caps") as tx:
        # Under the lock, so that a tree's former owner cannot write after its present one.
        sql = "SELECT id FROM trees WHERE id = ANY(?) AND owner = ?"
        owned = {row["id"] for row in tx.query(sql, [hold.tree_id for hold in holds], replica)}
        holds = [hold for hold in holds if hold.tree_id in owned]
        # A tree at rest has no calls in flight, but for those in a provider's batch.
        is_at_work = "wakes_at = 0 OR EXISTS (SELECT 1 FROM batch_calls WHERE batch_calls.tree_id = trees.id)"
        ended = f"NOT EXISTS (SELECT 1 FROM trees WHERE id = tree_id AND ({is_at_work}))"
        tx.query(f"DELETE FROM cap_holds WHERE tree_id = ANY(?) OR {ended}", list(owned))
        held = dict.fromkeys(left, 0)
        sql = "SELECT tenant, sum(cost) AS cost FROM cap_holds WHERE tenant = ANY(?) GROUP BY tenant"
        held |= {row["tenant"]: int(row["cost"]) for row in tx.query(sql, list(left))}
        for hold in holds:
            held[hold.tenant] += hold.reserved
        for hold in holds:
            for cost in hold.wanted:
                if held[hold.tenant] + cost <= left[hold.tenant]:
                    held[hold.tenant] += cost
                    hold.added.append((cost, held[hold.tenant]))
        rows = [(hold.tree_id, hold.tenant, hold.cost) for hold in holds if hold.cost]
        tx.insert("cap_holds", "tree_id, tenant, cost", rows)
    return held
