"""Summarises the older part of a transcript that outgrows its model's window, or that is refused."""

from collections.abc import Callable, Sequence
from functools import partial

from pydantic_ai import messages as m

from runtree.errors import RuntreeError
from runtree.runs import SUMMARY_HEADING, SUMMARY_INSTRUCTIONS
from runtree.v1.event_pb2 import ModelInput, Summarized, SummaryInput
from runtree_service.agents.model import attachments, history, images
from runtree_service.agents.model.caller import ModelCaller
from runtree_service.agents.model.provider import Request
from runtree_service.agents.model.refusals import Refused, WindowFull
from runtree_service.agents.model.replies import cut
from runtree_service.agents.model.window import Window
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree.run import Run
from runtree_service.settings import Settings

# Shares of the window: recent exchanges that stay as they are, the summary, and one call's input.
KEPT, SUMMARY, READ = 0.15, 0.15, 0.7
MIN_READ_BYTES = 256
MAX_REFUSALS = 64  # In one summary. After that, a refused piece is left out whole.
WITHOUT_FILES = "[The assistant could read those files. They are not in this transcript.]"
ENDING = "\n\n[It ended with]\n…"


class Summariser:
    """For one run."""

    def __init__(
        self, run: Run, caller: ModelCaller, window: Window, reply_bytes: int, settings: Settings
    ) -> None:
        self._run = run
        self._settings = settings
        self._caller = caller
        self._reply_bytes = reply_bytes
        self._window = window

    async def shorten(self, earlier_turns: Sequence[m.ModelMessage], must: bool, origin: ModelInput) -> bool:
        """Records a summary. False means that it would gain little or, if it `must`, nothing at all."""
        run, earlier = self._run, self._run[Transcript].summary
        exchanges = history.unsummarised(run, self._reply_bytes)
        inherited = [] if earlier else history.inherited(run, earlier_turns, self._reply_bytes)
        count = self._older(exchanges)
        if must and not (count or inherited):
            count = len(exchanges)
        older = [message for _, exchange in exchanges[:count] for message in exchange]
        if history.size(inherited + older) <= (0 if must else self._kept_bytes):
            return False
        through = int(exchanges[count - 1][0]) if count else 0
        await self._summarise(source(run, earlier_turns, self._reply_bytes, through), through, origin)
        return True

    async def replace_inherited(self, earlier_turns: Sequence[m.ModelMessage], origin: ModelInput) -> None:
        """Records a summary of all that the run was shown before its prompt."""
        await self._summarise(source(self._run, earlier_turns, self._reply_bytes, 0), 0, origin)

    @property
    def _kept_bytes(self) -> int:
        return int(self._window.tokens * KEPT * history.BYTES_PER_TOKEN)

    def _older(self, exchanges: list[history.Exchange]) -> int:
        """How many to summarise. The last always stays. A tool call and its result are one exchange."""
        room, image_room = self._kept_bytes, KEPT
        for count in range(len(exchanges), 0, -1):
            room -= history.size(exchanges[count - 1][1])
            image_room -= images.load(exchanges[count - 1][1], self._settings)
            if room < 0 or image_room < 0:
                return min(count, len(exchanges) - 1)
        return 0

    async def _summarise(self, text: str, through: int, origin: ModelInput) -> None:
        """Piece by piece if need be, each call reading the summary so far.

        A piece that is refused is halved, down to the line that has to be left out.
        """
        summary, start, whole_from, refusals = "", 0, 0, 0
        ends, left_out = [len(text)], False
        while ends:
            room = int(self._window.tokens * READ * history.BYTES_PER_TOKEN) - len(summary.encode())
            piece = cut(text[start : ends[-1]], max(room, MIN_READ_BYTES))
            end = start + len(piece)
            whole_from = end if left_out else whole_from
            # The new prompt may well refer to the turn just before it.
            recent = "" if through else cut(text[whole_from:][::-1], self._kept_bytes // 2)[::-1]
            to_event = partial(_event, through, recent and ENDING + recent, end < len(text))
            given = SummaryInput(through_sequence=through, start=start, end=end, left_out=left_out)
            origin.summary.CopyFrom(given)
            request = Request(messages(summary, text, given), [], closing=False, origin=origin)
            try:
                summary = await self._ask(request, to_event)
                start, ends, left_out = end, [each for each in ends if each > end], False
            except WindowFull as refusal:
                if not (self._window.learn(refusal) or self._window.guess(request.messages, READ)):
                    raise
            except Refused:
                if left_out:  # So it was not for the piece.
                    raise
                refusals += 1
                half = _first_half(piece) if refusals < MAX_REFUSALS else len(piece)
                ends.append(start + half)
                left_out = half == len(piece)

    async def _ask(self, request: Request, to_event: Callable[[m.ModelResponse], Summarized]) -> str:
        response = await self._caller.aside(request, int(self._window.tokens * SUMMARY), to_event)
        if response.finish_reason == "content_filter":
            raise Refused("MODEL_ERROR", "the provider's content filter stopped a summary of the transcript")
        if not (summary := _text(response)):
            raise RuntreeError("MODEL_ERROR", "the model gave an empty summary of its transcript")
        return summary


def _first_half(piece: str) -> int:
    """The length of the first half of its lines, or of its only one."""
    lines = piece.splitlines(keepends=True)
    return sum(map(len, lines[: max(len(lines) // 2, 1)]))


def source(run: Run, earlier_turns: Sequence[m.ModelMessage], reply_bytes: int, through: int) -> str:
    """All that a summary through this sequence stands for."""
    if earlier := run[Transcript].summary:
        inherited = [history.said(SUMMARY_HEADING + earlier.summarized.text)]
    else:
        inherited = history.inherited(run, earlier_turns, reply_bytes)
    exchanges = history.unsummarised(run, reply_bytes)
    older = [message for at, exchange in exchanges if at <= through for message in exchange]
    return _as_text(inherited + ([history.prompt(run), *older] if through else []))


def messages(summary: str, text: str, given: SummaryInput) -> list[m.ModelMessage]:
    piece = history.WITHHELD if given.left_out else text[given.start : given.end]
    so_far = summary and f"{SUMMARY_HEADING}{summary}\n\n"
    return [m.ModelRequest([m.SystemPromptPart(SUMMARY_INSTRUCTIONS), m.UserPromptPart(so_far + piece)])]


def _event(through: int, ending: str, is_partial: bool, response: m.ModelResponse) -> Summarized:
    if not (text := _text(response)):
        return Summarized(partial=True)
    return Summarized(
        text=text if is_partial else text + ending, through_sequence=through, partial=is_partial
    )


def _text(response: m.ModelResponse) -> str:
    return "" if response.finish_reason == "content_filter" else history.storable(response.text or "").strip()


def _as_text(messages: Sequence[m.ModelMessage]) -> str:
    lines = []
    for part in (part for message in images.without(messages) for part in message.parts):
        match part:
            case m.UserPromptPart():
                lines.append(f"User: {part.content}")
            case m.TextPart():
                lines.append(f"Assistant: {part.content}")
            case m.ToolCallPart():
                lines.append(f"Assistant calls {part.tool_name}: {part.args}")
            case m.ToolReturnPart():
                lines.append(f"{part.tool_name} returns: {part.content}")
    if attachments.of(messages):
        lines.append(WITHOUT_FILES)
    return "\n".join(lines)
