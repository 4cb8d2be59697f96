"""Indexes the events that have a large value. That may be in a bucket, so the rest never waits for these."""

from contextlib import suppress

from runtree.errors import NotFound
from runtree.runs import tree_of
from runtree.v1.payload_pb2 import Blob
from runtree_projections import search, words
from runtree_projections.search import Row, Unread
from runtree_projections.sql import MissingTable
from runtree_service.store.blobs.blobs import Blobs
from runtree_service.store.blobs.holds import Whose
from runtree_service.store.log import Log
from runtree_service.store.searching.texts import texts_of, with_words

BATCH_EVENTS = 8


def index(log: Log, blobs: Blobs, events: list[Unread]) -> None:
    rows = {each: Row(each.at, each.words_of, each.sequence, _words(log, blobs, each)) for each in events}
    with suppress(MissingTable):  # A rebuild will come to them again.
        search.write_unread(log.db, rows)


def _words(log: Log, blobs: Blobs, unread: Unread) -> str:
    known = ""
    with suppress(NotFound):  # It is being deleted.
        for _, _, event in log.read(tree_of(unread.words_of), gt=unread.sequence - 1, lte=unread.sequence):
            for value, is_json in texts_of(event):
                text = value if isinstance(value, str) else _beginning(blobs, unread.tenant, value)
                known = with_words(known, text, is_json)
    return known


def _beginning(blobs: Blobs, tenant: str, blob: Blob) -> str:
    with suppress(NotFound):
        part = blobs.first_part(Whose(tenant, blob.user), blob.file_id)
        return part[: words.VALUE_BYTES].decode(errors="ignore") or blob.beginning
    return blob.beginning
