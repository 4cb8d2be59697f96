"""The eval's own engine, on a store of its own that is given copies of the recorded trees."""

import fcntl
import hashlib
import shutil
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO

from cryptography.fernet import Fernet
from pydantic import SecretStr

from runtree import Client, NotFound
from runtree.errors import SetupError, refusal
from runtree.runs import tree_of
from runtree.v1.event_pb2 import RunEvent
from runtree.values import file_ids
from runtree_service import bootstrap
from runtree_service.cli.trees import events_so_far
from runtree_service.domain.fold import fold
from runtree_service.domain.tree import large
from runtree_service.doors.local import LocalDoor
from runtree_service.embedding import LocalClient, aborting_with_the_loop
from runtree_service.engine.user_files import UserFiles
from runtree_service.settings import Settings
from runtree_service.settings.tables import TenantTable, WebhookTable
from runtree_service.store.blobs import holds
from runtree_service.store.mapper import Entry

HOME = Path(".runtree-eval")
ID_BYTES = len(file_ids.id_of(b""))


class Stage(bootstrap.Insider):
    """A copy has no owner and is on no list of live trees, so nothing of it ever runs."""

    client: LocalClient

    def __init__(self, server: Client) -> None:
        self._server = server

    def enter(self, insides: bootstrap.Insides) -> None:
        self._store = insides.store

    async def copy(self, tree_id: str) -> None:
        """With the earlier turns that it reads, and the files that they name."""
        wanted, seen, trees = [tree_id], {tree_id}, []
        while wanted:
            each = wanted.pop()
            if (await self._store.call(self._store.log.heads, [each]))[each]:
                continue
            try:
                events = await events_so_far(self._server, each)
            except NotFound:
                if each == tree_id:
                    raise
                continue  # A pruned turn is forgotten, here as there.
            if each == tree_id and await self._store.call(_is_live, events):
                raise refusal("TREE_LIVE", "a detached child has not ended")
            await self._copy_files(events)
            trees.append(events)
            wanted += (earlier := set(_earlier_trees(events)) - seen)
            seen |= earlier
        await self._store.call(self._insert, [event for events in reversed(trees) for event in events])

    async def _copy_files(self, events: list[RunEvent]) -> None:
        root, tree_id = events[0].spawned, events[0].run_id
        files = UserFiles(self._store, holds.Whose(root.tenant, root.user), holds.UPLOAD)
        wanted = {found for event in events for found in file_ids.named_in(event.SerializeToString())}
        seen = set[str]()

        async def chunks(file_id: str) -> AsyncIterator[bytes]:
            tail = b""
            async for chunk in self._server.read_file(file_id, run_id=tree_id):
                wanted.update(file_ids.named_in(tail + chunk))
                tail = chunk[-ID_BYTES:]
                yield chunk

        while left := wanted - seen:
            seen |= left
            for file_id in left:
                with suppress(NotFound):  # Text may mention an id that is no file of the tree's.
                    await files.write(chunks(file_id), file_id)

    def _insert(self, events: list[RunEvent]) -> None:
        """All or nothing, so a tree that is there has its earlier turns."""
        rows = []
        for event in events:
            for slot in large.left_out(event):
                slot.message.ClearField(slot.name)  # The API has put a note there.
            stored = self._store.log.mapper.to_stored_event(
                Entry(tree_of(event.run_id), event.sequence, event)
            )
            rows.append((stored.originator_id, stored.originator_version, stored.topic, stored.state))
        with self._store.db.transaction("copies") as tx:
            tx.insert(
                "events", "originator_id, originator_version, topic, state", rows, "ON CONFLICT DO NOTHING"
            )


def database_in(folder: Path) -> str:
    return f"sqlite:///{folder.resolve()}/eval.db"


@asynccontextmanager
async def open_stage(settings: Settings, folder: Path, server: Client) -> AsyncIterator[Stage]:
    """Of the settings, nothing is kept that leads to the real store, or that tells anyone anything."""
    tenants = {name: TenantTable(agents=t.agents, tools=t.tools) for name, t in settings.tenants.items()}
    own: dict[str, object] = {
        "db": database_in(folder),
        "blobs": "",
        "retention_days": None,
        "tenants": tenants,
        # So that a run which needs a secret finds none, whether or not the command has a key.
        "secrets_key": SecretStr(Fernet.generate_key().decode()),
    }
    own |= {"webhook": WebhookTable(), "tokens": [], "jwt_keys_url": None, "jwt_keys_file": None}
    settings, stage = settings.model_copy(update=own), Stage(server)
    settings.allow_any_tenant()
    async with bootstrap.open_engine(settings, insider=stage) as engine:
        stage.client = LocalClient(door := LocalDoor(engine.gate))
        with aborting_with_the_loop(engine.abort, door.close):
            yield stage


@contextmanager
def private_folder(settings: Settings, options: object) -> Iterator[Path]:
    """The same for the same agents, settings and options, so that an eval resumes. Any other's is removed."""
    digest = hashlib.sha256(repr((options, settings.model_dump(exclude={"secrets_key", "tokens"}))).encode())
    for file in sorted(_sources(settings.agents)):
        digest.update(hashlib.sha256(str(file).encode() + file.read_bytes()).digest())
    HOME.mkdir(mode=0o700, exist_ok=True)
    (HOME / ".gitignore").write_text("*\n")
    folder = HOME / digest.hexdigest()[:16]
    folder.mkdir(mode=0o700, exist_ok=True)
    with (folder / "lock").open("w") as own:
        if not _locks(own):
            raise SetupError("the same eval is already running in this folder")
        for other in HOME.glob("*/lock"):
            with suppress(FileNotFoundError), other.open() as lock:
                if _locks(lock):
                    shutil.rmtree(other.parent)
        yield folder


def _locks(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _sources(agents: Path | None) -> Iterator[Path]:
    for pattern in ("*.py", "*.md") if agents else ():
        assert agents
        yield from (
            file for file in agents.rglob(pattern) if file.is_file() and "site-packages" not in file.parts
        )


def _is_live(events: list[RunEvent]) -> bool:
    return fold(events[0].run_id, events).live > 0


def _earlier_trees(events: Iterable[RunEvent]) -> Iterator[str]:
    for event in events:
        admitted = event.admitted
        named = [event.spawned.previous_run_id, admitted.continues_run_id, event.continued.continues_run_id]
        yield from map(tree_of, filter(None, [*named, *admitted.named_children.values()]))
