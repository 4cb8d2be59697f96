"""What a conversation's earlier turns leave to the next. It is read from their trees, and never copied."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from functools import partial

from pydantic_ai.messages import ModelMessage

from runtree.errors import NotFound
from runtree_service.agents.model import history
from runtree_service.domain.children.turns import Turn
from runtree_service.domain.talk.transcript import Transcript
from runtree_service.domain.tree.run import Run
from runtree_service.domain.tree.tree import Tree

REMEMBERED_CONVERSATIONS = 256

# A turn's messages, and the turn before it.
Said = tuple[list[ModelMessage], str]
# Applies a view to the tree of this run.
Read = Callable[[str, Callable[[Tree], Said]], Awaitable[Said]]


class Memory:
    """Keeps the transcripts of recent conversations, so that a turn reads one tree and not all of them."""

    def __init__(self) -> None:
        self._through: OrderedDict[tuple[str, int], list[ModelMessage]] = OrderedDict()  # By their last turn.

    async def before(self, tree: Tree, run: Run, read: Read, reply_bytes: int) -> list[ModelMessage]:
        last = run_id = history.head(run)[Turn].continues
        turns = []
        while run_id and (run_id, reply_bytes) not in self._through:
            view = partial(_turn, copy_context(), run_id, reply_bytes)
            try:
                messages, run_id = view(tree) if run_id in tree.runs else await read(run_id, view)
            except NotFound:  # It was pruned.
                break
            turns.append(messages)
        earlier = self._through.pop((run_id, reply_bytes), [])
        whole = earlier + [message for turn in reversed(turns) for message in turn]
        if last:
            self._through[last, reply_bytes] = whole
            if len(self._through) > REMEMBERED_CONVERSATIONS:
                self._through.popitem(last=False)
        return whole


def _turn(at_hand: Context, run_id: str, reply_bytes: int, tree: Tree) -> Said:
    """Its messages, and the turn before it unless a summary stands for that."""
    run = tree.run(run_id)
    messages = at_hand.run(history.since_summary, run, reply_bytes)  # Another task may call this.
    return messages, "" if run[Transcript].summary else run[Turn].continues
