"""RunService's view of what a tree has changed in its sandbox."""

from collections.abc import AsyncIterator, Callable

from runtree.v1.diff_pb2 import GetDiffRequest, GetDiffResponse
from runtree.values.files import CHUNK_BYTES
from runtree_service.api.gate import needs
from runtree_service.domain.commands.access import READ, Caller
from runtree_service.domain.workspace import version_of
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.user_files import UserFiles
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.store import Store

Patch = Callable[[UserFiles, str], AsyncIterator[bytes]]


class DiffService:
    """It reads only the store, so any replica can answer, with a sandbox or without."""

    def __init__(self, readers: Readers, store: Store, patch: Patch) -> None:
        self._readers, self._store, self._patch = readers, store, patch

    @needs(READ)
    async def get_diff(self, request: GetDiffRequest, caller: Caller) -> AsyncIterator[GetDiffResponse]:
        reader = self._readers.of(request.run_id)
        await reader.check(caller)
        root, sequence = await reader.root(), request.as_of_sequence
        tree = await reader.as_of(caller, sequence) if sequence else None
        if version_id := version_of(tree) if tree else await reader.read_latest(version_of):
            async for piece in self._patch(UserFiles(self._store, Whose(root.tenant, root.user)), version_id):
                for start in range(0, len(piece), CHUNK_BYTES):
                    yield GetDiffResponse(patch=piece[start : start + CHUNK_BYTES])
