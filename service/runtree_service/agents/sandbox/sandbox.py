"""A replica's sandbox: its reading of the original workspace, and a copy for each tree that needs one."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from runtree.errors import SetupError
from runtree_service.agents.sandbox import versions
from runtree_service.agents.sandbox.bubblewrap import SYSTEM, Bubblewrap
from runtree_service.agents.sandbox.folders import Checkout, scratch_folder
from runtree_service.agents.sandbox.isolation import Edits, Isolation, Ran
from runtree_service.agents.sandbox.original import Original
from runtree_service.agents.sandbox.versions import Version
from runtree_service.agents.tools.files import Workspace, open_workspace
from runtree_service.agents.tools.tool import ToolError
from runtree_service.engine.owning.live import Listener, LiveTree
from runtree_service.engine.user_files import UserFiles
from runtree_service.settings import Settings

T = TypeVar("T")

# In place of the server's own.
ETC = {
    "passwd": "agent:x:1000:1000::/tmp:/bin/bash\n",
    "group": "agent:x:1000:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}
# An overlay needs the most of its kernel to make a folder again.
TRIAL, TRIAL_SECONDS = "rmdir folder && mkdir folder", 60
NEEDS = "It needs Linux 6.6 or later with user namespaces, bubblewrap 0.11 or later, and util-linux"


class Thread(ThreadPoolExecutor):
    """Only one, so work that was cancelled is over before the next begins."""

    def __init__(self) -> None:
        super().__init__(1, "sandbox")

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self.submit(work, *args))


class Sandbox(Listener):
    def __init__(self, settings: Settings, workspace: Workspace, isolation: Isolation, scratch: Path) -> None:
        self.settings = settings
        self._isolation, self._scratch, self._numbers = isolation, scratch, itertools.count()
        self._original, self._thread, self._scanning = self._reading(workspace), Thread(), asyncio.Lock()
        self._copies: dict[LiveTree, Copy] = {}
        self._leaving: set[asyncio.Future[None]] = set()
        self._shown = {str(folder.absolute()): folder.resolve() for folder in settings.sandbox_folders}
        for name, text in ETC.items():
            (file := scratch / name).write_text(text)
            file.chmod(0o644)
            self._shown[f"/etc/{name}"] = file

    def share(self, folder: Path, place: str, withheld: Sequence[Path] = ()) -> None:
        """Lets commands read a folder at `place`: as it is now, and less what `Read` would refuse."""
        if os.path.normpath(place) != place:
            raise SetupError(f"sandbox: {folder} cannot be shown to commands as {place!r}")
        original = self._reading(Workspace(folder.resolve(), own=[*self.settings.own_files(), *withheld]))
        checkout = Checkout(self._new_path(), original, self._isolation.owner)
        try:
            checkout.update(original.scan().files)
        except OSError as error:
            raise SetupError(f"sandbox: cannot copy {folder}: {error}") from None
        self._shown[place] = checkout.path

    def copy_of(self, live: LiveTree) -> "Copy":
        """It costs nothing until it is used."""
        if live not in self._copies:
            checkout = Checkout(self._new_path(), self._original, self._isolation.owner)
            self._copies[live] = Copy(self, checkout)
        return self._copies[live]

    def dropped(self, live: LiveTree) -> None:
        if copy := self._copies.pop(live, None):
            self._leaving.add(leaving := copy.close())
            leaving.add_done_callback(self._leaving.discard)

    async def run(self, command: str, seconds: float, files: Path) -> Ran:
        return await self._isolation.run(command, seconds, files, self._shown)

    async def first_version(self, blobs: UserFiles) -> Version:
        """The workspace as it is now. It stores only the packs that the user lacks."""
        async with self._scanning:
            now = await self._thread.run(self._original.scan)
            if not await blobs.hold(now.id):
                for pack, paths in now.packs.items():
                    if not await blobs.hold(pack):
                        await blobs.put(await self._thread.run(self._original.pack, now.files, paths))
                await blobs.put(now.listing)
        return Version(now.id, now.files, {})

    async def read_version(self, blobs: UserFiles, version_id: str) -> Version:
        latest = self._original.latest
        return await versions.read(blobs, version_id, {latest.id: latest.files})

    async def try_out(self) -> None:
        checkout = Checkout(self._new_path(), self._original, self._isolation.owner)
        checkout.update({"folder": versions.A_FOLDER})
        try:
            if (ran := await self.run(TRIAL, TRIAL_SECONDS, checkout.path)).exit_code:
                raise OSError(ran.output.strip())
        except (OSError, ToolError) as error:
            raise SetupError(f"sandbox: cannot isolate commands here ({error}). {NEEDS}") from None
        checkout.remove()

    async def close(self) -> None:
        for live in list(self._copies):
            self.dropped(live)
        await asyncio.gather(self._thread.run(lambda: None), *self._leaving)
        self._thread.shutdown()

    def _reading(self, workspace: Workspace) -> Original:
        (kept := self._new_path()).mkdir()
        return Original(workspace, kept, self._isolation.owner)

    def _new_path(self) -> Path:
        return self._scratch / str(next(self._numbers))


class Copy:
    """One tree's files. It is also the queue in which the tree's calls take turns."""

    def __init__(self, sandbox: Sandbox, checkout: Checkout) -> None:
        self.path, self.thread = checkout.path, Thread()
        self._sandbox, self._checkout, self._turn = sandbox, checkout, asyncio.Lock()
        self._id, self._version = "", Version("", {}, {})

    def take(self, tenant: str) -> AbstractAsyncContextManager[object]:
        return self._turn

    async def open(self, blobs: UserFiles, version_id: str) -> str:
        """Makes the folder that version, or the workspace as it is now if there is none. Returns its id."""
        if not version_id:
            version = await self._sandbox.first_version(blobs)
            self._id, self._version = await blobs.put(version.to_bytes()), version
        elif version_id != self._id:
            self._id, self._version = version_id, await self._sandbox.read_version(blobs, version_id)
        missing = await self.thread.run(lambda: self._checkout.update(self._version.files))
        for pack, files in missing.items():
            await self.thread.run(self._checkout.unpack, files, await blobs.get(pack))
        return self._id

    async def store(self, blobs: UserFiles, edits: Edits) -> tuple[str, list[str]]:
        """The next version's id, and the paths that differ. It counts only once an event names it."""
        if edits == Edits():
            return self._id, []
        limit = self._sandbox.settings.max_sandbox_file_bytes
        version, packs, changed = await self.thread.run(self._version.edited, edits, limit)
        if changed:
            for pack in packs:
                await blobs.put(pack)
            self._id, self._version = await blobs.put(await self.thread.run(version.to_bytes)), version
        return self._id, changed

    def close(self) -> asyncio.Future[None]:
        removed = asyncio.wrap_future(self.thread.submit(self._checkout.remove))
        self.thread.shutdown(wait=False)
        return removed


@asynccontextmanager
async def open_sandbox(settings: Settings) -> AsyncIterator[Sandbox]:
    if not settings.workspace:
        raise SetupError("sandbox: it needs the setting workspace, the folder that each tree gets a copy of")
    workspace = open_workspace(settings.workspace, settings.workspace_allow, settings.own_files())
    if not hasattr(os, "pidfd_open"):
        raise SetupError(f"sandbox: cannot isolate commands here. {NEEDS}")
    with scratch_folder() as scratch:
        _require_unseen([workspace.root, scratch, *settings.own_files()], settings)
        sandbox = Sandbox(settings, workspace, Bubblewrap(settings), scratch)
        try:
            await sandbox.try_out()
            yield sandbox
        finally:
            await sandbox.close()


def _require_unseen(private: list[Path], settings: Settings) -> None:
    for folder in settings.sandbox_folders:
        if not folder.is_dir():
            raise SetupError(f"sandbox_folders: {folder} is not a folder")
    for folder in (*map(Path, SYSTEM), *settings.sandbox_folders):
        for path in private:
            if path.resolve().is_relative_to(folder.resolve()):
                raise SetupError(f"sandbox: commands can read {folder}, so {path} must not be in it")
