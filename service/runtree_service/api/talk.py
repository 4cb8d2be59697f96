"""RunService's messages and questions."""

from contextlib import suppress

from runtree.errors import NotFound, refusal
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.store_pb2 import Command
from runtree.v1.talk_pb2 import Answer
from runtree_projections.questions import Which, page
from runtree_service.api.gate import needs
from runtree_service.api.runs import page_bounds
from runtree_service.domain.commands.access import ADMIN, APPROVE, READ, READ_TENANT, WRITE, Caller
from runtree_service.domain.questions import questions
from runtree_service.domain.tree.tree import Tree
from runtree_service.engine.commands import Commands
from runtree_service.engine.reading.projector import Projector
from runtree_service.engine.reading.reader import Readers

MAX_QUESTION_IDS = 100


class TalkService:
    """One handler per RPC."""

    def __init__(self, commands: Commands, readers: Readers, projector: Projector) -> None:
        self._commands = commands
        self._readers = readers
        self._projector = projector

    @needs(WRITE)
    async def send_message(self, request: rpc.SendMessageRequest, caller: Caller) -> rpc.SendMessageResponse:
        await self._readers.of(request.run_id).require_own(caller)
        return (
            await self._commands.send(Command(run_id=request.run_id, send=request, user=caller.user))
        ).sent

    @needs(READ, APPROVE, ADMIN)
    async def list_questions(
        self, request: rpc.ListQuestionsRequest, caller: Caller
    ) -> rpc.ListQuestionsResponse:
        if len(request.question_ids) > MAX_QUESTION_IDS:
            raise refusal("TOO_LARGE", f"may have up to {MAX_QUESTION_IDS}", "question_ids")
        if request.question_ids:
            found = [await self._verdict(each, caller) for each in request.question_ids]
            return rpc.ListQuestionsResponse(answers=filter(None, found))
        size, after = page_bounds(request.page_size, request.page_token, first=0)
        which = Which(caller.tenant, below=request.run_id, mismatches=ADMIN in caller.scopes)
        if which.below:
            await self._readers.of(which.below).check(caller.of_questions)
            if APPROVE not in caller.scopes and READ_TENANT not in caller.scopes:
                which = which._replace(of_user=caller.user, others=READ in caller.scopes)
        elif caller.scopes.isdisjoint({WRITE, APPROVE}):
            which = which._replace(others=False)
        elif caller.authenticated:
            which = which._replace(
                of_user="" if APPROVE in caller.scopes else caller.user, approvable_by=caller.user
            )
        return await self._projector.read(page, which, size, after)

    @needs(WRITE, APPROVE, ADMIN)
    async def answer_question(
        self, request: rpc.AnswerQuestionRequest, caller: Caller
    ) -> rpc.AnswerQuestionResponse:
        if not request.question_id:
            raise refusal("INVALID_FIELD", "is required", "question_id")
        run_id = questions.run_of(request.question_id)
        command = Command(run_id=run_id, answer=request, user=caller.user)
        command.scopes[:], command.authenticated = caller.scopes, caller.authenticated
        try:
            caller.of_questions.require_may_read(await self._readers.of(run_id or "?").root(), run_id)
            reply = await self._commands.send(command)
        except NotFound:
            raise questions.unknown(request.question_id) from None
        return rpc.AnswerQuestionResponse(answer=reply.answer)

    async def _verdict(self, question_id: str, caller: Caller) -> Answer | None:
        run_id = questions.run_of(question_id)

        def view(tree: Tree) -> Answer | None:
            run = tree.run(run_id)
            asked = questions.find(run, question_id)
            if not caller.sees_question(run, asked.question):
                return None
            given = asked.answer or Answer()
            return Answer(
                question_id=question_id, verdict=given.verdict, user=given.user, request_id=given.request_id
            )

        with suppress(NotFound):
            reader = self._readers.of(run_id or "?")
            caller.of_questions.require_may_read(await reader.root(), run_id)
            with suppress(NotFound):
                return await reader.read_latest(view)
            if earlier := await reader.earlier(questions.number_of(question_id)):
                return view(earlier)
        return None
