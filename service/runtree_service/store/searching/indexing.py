"""Moves the index of words through the log, a batch at a time. It is synchronous, and reads blobs."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runtree.errors import NotFound
from runtree.runs import tree_of
from runtree.v1.event_pb2 import RunEvent, StepFinished
from runtree.v1.payload_pb2 import Blob
from runtree.v1.store_pb2 import SegmentsPruned, TreePruned
from runtree_projections import read_models, search, words
from runtree_projections.search import Gone, Row
from runtree_projections.sql import END, MissingTable, Sql
from runtree_service.domain.questions.blanking import blankings_stream
from runtree_service.store import borrowed, segments
from runtree_service.store.blobs.blobs import Blobs
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.log import Log, fitting
from runtree_service.store.searching.texts import KINDS, texts_of

# SQLite's writers wait while a batch is written.
BATCH_EVENTS, BATCH_BYTES, BATCH_POSITIONS = 2000, 2**20, 20_000
# A run's events share a row up to this size. With one more event it is still below PostgreSQL's 1 MiB.
ROW_CHARS, VALUE_WORD_BYTES = 16_384, 2 * words.VALUE_BYTES
TOPICS = [f"run.{kind}" for kind in KINDS if kind != "step_finished"]
TOOL_TAG = StepFinished(tool="x").SerializeToString()[:2]
BLANKED = blankings_stream("")


def index_batch(log: Log, blobs: Blobs, head: int) -> int:
    """Moves the index one batch towards a position, and returns where it then is."""
    db = log.db
    with db.patience():
        try:
            if (start := search.repair(db)) >= head:
                return start
            return _index(log, blobs, start, min(head, start + BATCH_POSITIONS))
        except (MissingTable, NotFound):  # A rebuild or a prune has come in between.
            read_models.repair(db)
            return search.repair(db)


def _index(log: Log, blobs: Blobs, start: int, stop: int) -> int:
    gone, blanked, batch = list[Gone](), set[str](), _Rows(log, blobs)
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
        if batch.size > BATCH_BYTES:  # Large and borrowed values are not in their events.
            stop = row["at"]
            break
    gone += [Gone(tree_id, END) for tree_id in blanked]
    rows, before = batch.rows(), dict(sorted(gone))
    if gone:
        rows = [row for row in rows if row.sequence >= before.get(tree_of(row.words_of), 0)]
    for tree_id in blanked:  # Their events have been rewritten.
        rows += _whole_tree(log, blobs, tree_id, stop)
    return search.write(log.db, start, stop, gone, rows)


def _whole_tree(log: Log, blobs: Blobs, tree_id: str, until: int) -> list[Row]:
    first, batch, after = segments.pruned(log.db, tree_id).before_sequence, _Rows(log, blobs), 0
    which = (
        Sql("originator_id = ? AND originator_version >= ? AND (", tree_id, first) + _with_words(log) + ")"
    )
    while after < until:
        stored, after = _read(log, which, after, until)
        for row in stored:
            batch.add(row["at"], RunEvent.FromString(row["state"]))
    return batch.rows()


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

    def __init__(self, log: Log, blobs: Blobs) -> None:
        self.size = 0
        self._log, self._blobs = log, blobs
        self._open: dict[str, Row] = {}
        self._closed: list[Row] = []

    def rows(self) -> list[Row]:
        return [*self._closed, *self._open.values()]

    def add(self, at: int, event: RunEvent) -> None:
        if event.HasField("borrowed"):
            [event] = borrowed.restore(self._log.db, [event])
        run_id, row = event.run_id, self._open.get(event.run_id)
        if row and (len(row.words) > ROW_CHARS or event.HasField("continued")):  # A prune takes segments.
            self._closed.append(self._open.pop(run_id))
            row = None
        known = row.words if row else ""
        for found in self._words_of(event):
            if (padded := f" {found} ") not in known:
                known += "|" + padded  # No phrase goes on from one value to the next.
                self._open[run_id] = Row(at, run_id, event.sequence, known)

    def _words_of(self, event: RunEvent) -> Iterator[str]:
        for value, is_json in texts_of(event):
            if not value:
                continue
            text = _cut(value if isinstance(value, str) else self._beginning(event, value), words.VALUE_BYTES)
            self.size += len(text)
            if found := words.of(words.unescaped(text) if is_json else text):
                yield _cut(found, VALUE_WORD_BYTES).rstrip()

    def _beginning(self, event: RunEvent, blob: Blob) -> str:
        for _, _, root in self._log.read(tree_of(event.run_id), limit=1):
            with suppress(NotFound):  # It is being deleted.
                part = self._blobs.first_part(Whose(root.spawned.tenant, blob.user), blob.file_id)
                return part[: words.VALUE_BYTES].decode(errors="ignore") or blob.beginning
        return blob.beginning


def _cut(text: str, size: int) -> str:
    return text if 4 * len(text) <= size else text[:size].encode()[:size].decode(errors="ignore")
