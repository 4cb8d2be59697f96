"""RunService's files."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from google.protobuf.message import Message

from runtree.errors import NotFound, refusal
from runtree.runs import tree_of
from runtree.v1 import file_pb2 as pb
from runtree.v1.run_service_pb2 import AnswerQuestionRequest
from runtree.v1.worker_service_pb2 import ActRequest
from runtree.values import file_ids, files
from runtree_service.api.gate import needs
from runtree_service.domain.commands import claims
from runtree_service.domain.commands.access import APPROVE, READ, WORK, WRITE, Caller
from runtree_service.domain.questions import questions
from runtree_service.domain.rules import checks
from runtree_service.engine.reading.reader import Readers
from runtree_service.engine.user_files import UserFiles, may_name_files, named_in
from runtree_service.engine.workers.dispatcher import Dispatcher
from runtree_service.store.blobs import holds
from runtree_service.store.blobs.blobs import not_found
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.store import Store

EMPTY = file_ids.id_of(b"")


class FileService:
    """One handler per RPC."""

    def __init__(self, store: Store, readers: Readers, dispatcher: Dispatcher) -> None:
        self._store = store
        self._readers = readers
        self._dispatcher = dispatcher

    @needs(WRITE, APPROVE, WORK)
    async def upload_file(
        self, requests: AsyncIterator[pb.UploadFileRequest], caller: Caller
    ) -> pb.UploadFileResponse:
        if (first := await anext(requests, None)) is None:
            raise refusal("INVALID_FIELD", "an upload needs at least one message", "data")
        file = pb.File(name=first.name, media_type=files.checked_type(first.name, first.media_type))
        if first.file_id and not file_ids.is_id(first.file_id):
            raise refusal("INVALID_FIELD", 'must be "file_" and a SHA-256 in hex', "file_id")
        if first.worker_id or first.run_id:
            whose, holder = await self._held_by(first, caller), holds.made_in(tree_of(first.run_id))
        else:
            caller.require(WRITE, APPROVE)
            whose, holder = _own(caller), holds.TEMPORARY if first.temporary else holds.UPLOAD
        own, second = UserFiles(self._store, whose, holder), await anext(requests, None)

        async def chunks() -> AsyncIterator[bytes]:
            yield first.data
            if second:
                yield second.data
                async for request in requests:
                    yield request.data

        if first.data or second or first.file_id in ("", EMPTY):
            file.file_id, file.size = await own.write(chunks(), first.file_id)
        elif await own.hold(first.file_id):
            file.file_id, file.size = first.file_id, (await own.find(first.file_id)).size
        else:
            raise not_found(first.file_id)
        return pb.UploadFileResponse(file=file)

    @needs(READ, WORK)
    async def read_file(
        self, request: pb.ReadFileRequest, caller: Caller
    ) -> AsyncIterator[pb.ReadFileResponse]:
        if request.worker_id:
            whose = await self._held_by(request, caller)
        else:
            caller.require(READ)
            whose = await self._shown_to(request, caller) if request.run_id else _own(caller)
        theirs = UserFiles(self._store, whose)
        size = (await theirs.find(request.file_id)).size
        if not 0 <= request.offset <= size:
            raise refusal("INVALID_FIELD", f"must be from 0 to {size}", "offset")
        async with aclosing(theirs.chunks(request.file_id, request.offset)) as chunks:
            async for chunk in chunks:
                yield pb.ReadFileResponse(data=chunk, size=size)

    async def check_named(self, request: Message, caller: Caller) -> None:
        """For every request of a client's: it may name only the caller's own files."""
        if not may_name_files(request):
            return
        await (own := UserFiles(self._store, _own(caller))).check(request)
        if isinstance(request, AnswerQuestionRequest) and APPROVE in caller.scopes:
            with suppress(NotFound):  # The handler says so.
                root = await self._readers.of(questions.run_of(request.question_id) or "?").root()
                if root.tenant == caller.tenant:
                    await self._hand_over(request, own, Whose(root.tenant, root.user))

    async def check_actions(self, request: ActRequest, caller: Caller) -> None:
        """The same for a worker's, as each run's user."""
        for run in request.runs:
            for action in filter(may_name_files, run.actions):
                with suppress(NotFound):  # The worker hears that the run is not its own.
                    if (root := await self._readers.of(run.run_id or "?").root()).tenant == caller.tenant:
                        whose, holder = Whose(root.tenant, root.user), holds.made_in(tree_of(run.run_id))
                        await UserFiles(self._store, whose, holder).check_action(action)

    async def _hand_over(self, answer: AnswerQuestionRequest, own: UserFiles, whose: Whose) -> None:
        """A run reads only its own user's files, so an approver's are copied."""
        theirs = UserFiles(self._store, whose)
        for file_id in {file.file_id for _, file in named_in(answer)}:
            if not await theirs.hold(file_id):
                await theirs.write(own.chunks(file_id), file_id)

    async def _shown_to(self, request: pb.ReadFileRequest, caller: Caller) -> Whose:
        root, store = await self._readers.of(request.run_id).root(), self._store
        caller.require_may_read(root, request.run_id)
        if (whose := Whose(root.tenant, root.user)) != _own(caller):
            blob = await UserFiles(store, whose).find(request.file_id)
            if not await store.call(store.blobs.is_named_in, tree_of(request.run_id), blob):
                raise not_found(request.file_id)
        return whose

    async def _held_by(self, request: pb.ReadFileRequest | pb.UploadFileRequest, caller: Caller) -> Whose:
        """The lease ties the worker to the caller's tenant, and a claim ties the run to the worker."""
        caller.require(WORK)
        checks.name(request.worker_id, "worker_id")
        await self._dispatcher.renew(request.worker_id, caller.tenant)
        reader = self._readers.of(request.run_id)
        with suppress(NotFound):
            root = await reader.root()
            if root.tenant == caller.tenant and await reader.read(
                lambda tree: claims.is_held_by(tree.run(request.run_id), request.worker_id)
            ):
                return Whose(root.tenant, root.user)
        raise refusal("CLAIM_LOST", f"run {request.run_id} is not this worker's", "run_id")


def _own(caller: Caller) -> Whose:
    return Whose(caller.tenant, caller.user)
