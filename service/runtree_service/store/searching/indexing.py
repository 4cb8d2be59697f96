"""Moves the index of words through the log, a batch at a time. It needs only the database."""

from typing import Any

from runtree.errors import NotFound
from runtree.runs import tree_of
from runtree.v1.event_pb2 import RunEvent, StepFinished
from runtree.v1.store_pb2 import SegmentsPruned, TreePruned
from runtree_projections import read_models, search
from runtree_projections.search import Gone, Row, Unread
from runtree_projections.sql import END, MissingTable, Sql
from runtree_service.domain.questions.blanking import blankings_stream
from runtree_service.store import borrowed, segments
from runtree_service.store.log import Log, fitting
from runtree_service.store.searching.texts import KINDS, texts_of, with_words

# SQLite's writers wait while a batch is written.
BATCH_EVENTS, BATCH_BYTES, BATCH_POSITIONS = 2000, 2**20, 20_000
# A run's events share a row up to this size. With one more event it is still below PostgreSQL's 1 MiB.
ROW_CHARS = 16_384
TOPICS = [f"run.{kind}" for kind in KINDS if kind != "step_finished"]
TOOL_TAG = StepFinished(tool="x").SerializeToString()[:2]
BLANKED = blankings_stream("")


def index_batch(log: Log, head: int) -> int:
    """Moves the index one batch towards a position, and returns where it then is."""
    db = log.db
    with db.patience():
        try:
            if (start := search.repair(db)) >= head:
                return start
            return _index(log, start, min(head, start + BATCH_POSITIONS))
        except (MissingTable, NotFound):  # A rebuild or a prune has come in between.
            read_models.repair(db)
            return search.repair(db)


def _index(log: Log, start: int, stop: int) -> int:
    gone, blanked, batch = list[Gone](), set[str](), _Rows(log, start)
    removals = Sql(
        "topic = ANY(?) OR (originator_id > ? AND originator_id < ?)",
        *(["tree.pruned", "segments.pruned"], BLANKED, BLANKED + "~"),
    )
    stored, stop = _read(log, _with_words(log) + " OR " + removals, start, stop)
    for row in stored:
        if (topic := row["topic"]).startswith("run."):
            batch.add(row["at"], RunEvent.FromString(row["state"]))
        elif topic == "tree.pruned":
            gone.append(Gone(TreePruned.FromString(row["state"]).tree_id, END))
        elif topic == "segments.pruned":
            pruned = SegmentsPruned.FromString(row["state"])
            gone.append(Gone(pruned.tree_id, pruned.before_sequence))
        else:
            blanked.add(row["originator_id"].removeprefix(BLANKED))
        if batch.size > BATCH_BYTES:  # Borrowed values are not in their events.
            stop = row["at"]
            break
    gone += [Gone(tree_id, END) for tree_id in blanked]
    if gone:
        batch.forget(dict(sorted(gone)))
    for tree_id in blanked:  # Their events have been rewritten.
        _add_whole_tree(log, batch, tree_id, stop)
    return search.write(log.db, start, stop, gone, batch.rows(), batch.unread)


def _add_whole_tree(log: Log, batch: "_Rows", tree_id: str, until: int) -> None:
    first, after = segments.pruned(log.db, tree_id).before_sequence, 0
    which = (
        Sql("originator_id = ? AND originator_version >= ? AND (", tree_id, first) + _with_words(log) + ")"
    )
    while after < until:
        stored, after = _read(log, which, after, until)
        for row in stored:
            batch.add(row["at"], RunEvent.FromString(row["state"]))


def _with_words(log: Log) -> Sql:
    """The database leaves out nearly all the steps that are no tool calls."""
    steps = f"topic = 'run.step_finished' AND {log.db.state_contains}"
    return Sql(f"topic = ANY(?) OR ({steps})", TOPICS, TOOL_TAG)


def _read(log: Log, wanted: Sql, start: int, stop: int) -> tuple[list[Any], int]:
    """The next events that fit in a batch, and the position that they reach."""
    at = log.db.position
    which = f"{at} > ? AND {at} <= ? AND ({wanted.text})"
    [fit] = log.db.query(fitting(at, which), BATCH_BYTES, start, stop, *wanted.params, BATCH_EVENTS)
    if fit["last"] != fit["last_seen"] or fit["seen"] == BATCH_EVENTS:
        stop = fit["last"]
    sql = f"SELECT {at} AS at, originator_id, topic, state FROM events WHERE {which} ORDER BY {at}"
    return log.db.query(sql, start, stop, *wanted.params), stop


class _Rows:
    """Gathers events' words by run."""

    def __init__(self, log: Log, start: int) -> None:
        self.size = 0
        self.unread: list[Unread] = []
        self._log, self._start = log, start
        self._open: dict[str, Row] = {}
        self._closed: list[Row] = []

    def rows(self) -> list[Row]:
        return [*self._closed, *self._open.values()]

    def forget(self, before: dict[str, int]) -> None:
        """Drops what these trees have from before a sequence."""

        def stays(each: Row | Unread) -> bool:
            return each.sequence >= before.get(tree_of(each.words_of), 0)

        self._closed, self._open = list(filter(stays, self.rows())), {}
        self.unread = list(filter(stays, self.unread))

    def add(self, at: int, event: RunEvent) -> None:
        if event.HasField("borrowed"):
            [event] = borrowed.restore(self._log.db, [event])
        run_id, row = event.run_id, self._open.get(event.run_id)
        if row and (len(row.words) > ROW_CHARS or event.HasField("continued")):  # A prune takes segments.
            self._closed.append(self._open.pop(run_id))
            row = None
        known = earlier = row.words if row else ""
        for value, is_json in texts_of(event):
            if not isinstance(value, str):
                return self._leave_unread(at, event)
            if value:
                self.size += len(value)
                known = with_words(known, value, is_json)
        if known is not earlier:
            self._open[run_id] = Row(at, run_id, event.sequence, known)
        return None

    def _leave_unread(self, at: int, event: RunEvent) -> None:
        for _, _, first in self._log.read(tree_of(event.run_id), limit=1):
            whose = first.spawned.tenant, first.spawned.user
            self.unread.append(Unread(at, event.run_id, event.sequence, *whose, self._start))
