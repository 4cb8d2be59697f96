"""Posts questions and ended runs, at least once, signed as Standard Webhooks prescribes."""

import asyncio
import hmac
import logging
import os
import random
import time
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import httpx2

from runtree.admission.permits import Permits
from runtree.errors import SetupError
from runtree_projections import questions
from runtree_service.doors.webhook_bodies import body_of, message_id_of
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.tasks import Tasks
from runtree_service.engine.waiting import Bell
from runtree_service.settings import Settings
from runtree_service.settings.tables import TenantWebhookTable, WebhookTable
from runtree_service.store.deliveries import ASKED, ENDED, Deliveries, Delivery, Kind
from runtree_service.store.store import Store

log = logging.getLogger("runtree.webhook")

SECRET_VARIABLE, MIN_KEY_BYTES = "RUNTREE_WEBHOOK_SECRET", 24
ENDED_TRIED_SECONDS = 3 * 86_400


class Receiver(NamedTuple):
    """Where some tenants' events go."""

    url: str
    keys: list[bytes]
    events: Sequence[str]


class Webhook:
    """Works from the log, behind the runs, so that no receiver can delay one."""

    def __init__(self, settings: Settings, store: Store, projector: Projector, tasks: Tasks) -> None:
        self._settings = table = settings.webhook
        self._shared = _receiver(table, SECRET_VARIABLE) if table.url else None
        self._own = {
            tenant: _receiver(own, own.secret_env)
            for tenant, each in settings.tenants.items()
            if (own := each.webhook)
        }
        wanted = {name for each in (self._shared, *self._own.values()) if each for name in each.events}
        self._kinds = [kind for kind in (ASKED, ENDED) if kind.name in wanted]
        self.posts_ends = ENDED in self._kinds
        self._store = store
        self._queue = Deliveries(store.log)
        self._projector = projector
        self._tasks = tasks
        self._requests = Permits(table.max_concurrency, settings.tenant_share())
        self._taken_up: defaultdict[str, set[int]] = defaultdict(set)  # By tenant: being sent, or next.
        self._may_send = Bell()
        limits = httpx2.Limits(max_connections=table.max_concurrency)
        self._http = httpx2.AsyncClient(follow_redirects=False, timeout=None, limits=limits)

    async def start(self) -> None:
        for kind in self._kinds:
            await self._position(kind)  # Before the first caller is served, so that its run counts as new.
        self._tasks.repeat(self._collect, self._projector.moved, every=5)
        self._tasks.repeat(self._dispatch, self._may_send, every=min(self._settings.retry_seconds, 1))

    async def close(self) -> None:
        await self._http.aclose()

    def _receiver_of(self, kind: Kind, tenant: str) -> Receiver | None:
        receiver = self._own.get(tenant, self._shared)
        return receiver if receiver and kind.name in receiver.events else None

    async def _position(self, kind: Kind) -> int:
        """A store's first webhook begins at the oldest question that is still open, and with the next end."""
        store = self._store
        while (position := await store.call(self._queue.position, kind)) is None:
            first = await store.call(store.log.head)
            if kind is ASKED:
                first = await self._projector.read(questions.before_open_ones, first)
            await store.call(self._queue.begin, kind, first)
        return position

    async def _collect(self) -> None:
        store = self._store
        for kind in self._kinds:
            position, head = await self._position(kind), await store.call(store.log.head)
            while position < head:
                wants = partial(self._receiver_of, kind)
                position = await store.call(self._queue.collect, kind, position, head, wants)
                self._may_send.ring()

    async def _dispatch(self) -> None:
        most = self._settings.max_concurrency
        for tenant, position in await self._store.call(self._queue.due, most):
            if position not in self._taken_up[tenant] and len(self._taken_up[tenant]) < most:
                self._taken_up[tenant].add(position)
                self._tasks.start(self._in_turn(tenant, position))

    async def _in_turn(self, tenant: str, position: int) -> None:
        try:
            async with self._requests.take(tenant):
                await self._attempt(position)
        finally:
            self._taken_up[tenant].discard(position)
        self._may_send.ring()

    async def _attempt(self, position: int) -> None:
        store, queue, settings = self._store, self._queue, self._settings
        # If this replica dies, the claim runs out, and any replica tries again.
        if delivery := await store.call(queue.claim, position, 2 * settings.timeout_seconds):
            if await self._is_settled(delivery):
                await store.call(queue.remove, position)
            else:
                wait = settings.retry_seconds * 2 ** min(delivery.attempt - 1, 30)
                wait = min(wait, settings.max_retry_seconds) * random.uniform(0.8, 1)
                await store.call(queue.postpone, position, wait)

    async def _is_settled(self, delivery: Delivery) -> bool:
        """Sends it, unless it is old news. False means that it has to be tried again."""
        event, attempt = delivery.event, delivery.attempt
        if not (receiver := self._receiver_of(delivery.kind, delivery.root.tenant)):
            return True  # The settings have changed.
        question, about = event.question_asked.question_id, {"run_id": event.run_id}
        what = f"question {question}" if question else f"the end of run {event.run_id}"
        age = (self._store.clock.now() - event.time.ToMicroseconds()) / 1e6
        is_stale = question and age > self._settings.stale_seconds
        if is_stale and not await self._projector.read(questions.is_open, question):
            if attempt > 1:
                log.warning("the webhook gives up on %s, which is closed", what, extra=about)
            return True
        if failure := await self._post(receiver, delivery):
            log.warning("the webhook failed for %s (attempt %d): %s", what, attempt, failure, extra=about)
            if not question and age > ENDED_TRIED_SECONDS:
                log.warning("the webhook gives up on %s", what, extra=about)
                return True
        return not failure

    async def _post(self, receiver: Receiver, delivery: Delivery) -> str:
        """Returns what went wrong, without the URL, which may hold a secret too."""
        message_id, body, now = message_id_of(delivery), body_of(delivery), str(int(time.time()))
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": sign(receiver.keys, message_id, now, body),
        }
        try:
            async with (
                asyncio.timeout(self._settings.timeout_seconds),
                self._http.stream("POST", receiver.url, content=body, headers=headers) as response,
            ):
                return "" if response.is_success else f"the receiver answered {response.status_code}"
        except TimeoutError:
            return f"no answer in {self._settings.timeout_seconds:g} s"
        except httpx2.TransportError as error:
            return f"{type(error).__name__}: {error}"


def _receiver(table: WebhookTable | TenantWebhookTable, variable: str) -> Receiver:
    return Receiver(str(table.url), read_keys(os.environ.get(variable, ""), variable), table.events)


def read_keys(secrets: str, variable: str = SECRET_VARIABLE) -> list[bytes]:
    """Several secrets, with spaces between them, let a receiver change over without a gap."""
    with suppress(ValueError):
        keys = [b64decode(secret.removeprefix("whsec_"), validate=True) for secret in secrets.split()]
        if keys and min(map(len, keys)) >= MIN_KEY_BYTES:
            return keys
    raise SetupError(
        f"the webhook needs {variable} to be whsec_ and at least {MIN_KEY_BYTES} bytes in base64: "
        'make one with `echo "whsec_$(openssl rand -base64 32)"`'
    )


def sign(keys: Sequence[bytes], message_id: str, timestamp: str, body: bytes) -> str:
    signed = f"{message_id}.{timestamp}.".encode() + body
    return " ".join(f"v1,{b64encode(hmac.digest(key, signed, 'sha256')).decode()}" for key in keys)
