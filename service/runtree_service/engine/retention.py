"""Prunes what is older than its tenant's `retention_days`."""

import logging
from collections.abc import Mapping
from threading import Event

from runtree.days import DAY_MICROS
from runtree.errors import RuntreeError
from runtree_service.domain.rules.rules import Rules
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.store.blobs import holds
from runtree_service.store.prune import Pruner, Tenants
from runtree_service.store.store import Store

log = logging.getLogger("runtree.engine")

EVERY_MICROS = 3600 * 10**6


class Retention:
    """The live replica with the lowest id does it. If two briefly overlap, no harm is done."""

    def __init__(
        self, store: Store, rules: Rules, days: float | None, by_tenant: Mapping[str, float | None]
    ) -> None:
        self._store = store
        self._key_micros = round(rules.limits.idempotency_ttl_seconds * 1e6)
        own = {name: kept for name, kept in by_tenant.items() if kept}
        self._days = {Tenants(tuple(own), all_but=True): days} if days else {}
        for kept in set(own.values()):
            self._days[Tenants(tuple(name for name in own if own[name] == kept), all_but=False)] = kept

    def start(self, tasks: Tasks) -> None:
        if self._days:
            tasks.supervise(self._run)

    async def _run(self) -> None:
        store, clock, bell, stop = self._store, self._store.clock, Bell(), Event()
        while True:
            due = clock.now() + EVERY_MICROS
            try:
                if all(store.lease.id < peer for peer in store.lease.peers):
                    await store.call(self._prune, clock.now(), stop)
                    await store.sweep_blobs()
            except RuntreeError as error:
                log.warning("cannot prune by retention_days, until the next try in an hour: %s", error)
            except BaseException:
                stop.set()  # Or a shutdown would wait for the whole prune.
                raise
            while 0 < due - clock.now() <= EVERY_MICROS:  # The clock may be set back.
                alarm = clock.call_at(due, bell.ring)
                try:
                    await bell.wait()
                finally:
                    alarm.cancel()

    def _prune(self, now: int, stop: Event) -> None:
        db = self._store.db
        for tenants, days in self._days.items():
            pruner, before = (
                Pruner(self._store.log, now, False, tenants, stop),
                now - round(days * DAY_MICROS),
            )
            if count := pruner.trees(before, before):
                log.info("pruned %d trees that ended over %g days ago", count, days)
            pruner.slots(before)
            pruner.segments(min(before, now - self._key_micros))  # They have messages' idempotency keys.
            with db.patience():
                for row in db.query(
                    f"SELECT DISTINCT tenant FROM blobs WHERE {tenants.test()}", list(tenants.names)
                ):
                    holds.release_uploads(db, row["tenant"], before / 1e6)
