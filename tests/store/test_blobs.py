"""The store of files and large values, in each place where it can keep their bytes."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from runtree.errors import NotFound, SetupError, Unavailable, WrongState
from runtree_service.store.blobs import holds
from runtree_service.store.blobs.blobs import PART_BYTES, Blobs, Upload
from runtree_service.store.blobs.holds import TEMPORARY, UPLOAD, Holder, Whose
from runtree_service.store.migrations import open_database

ANN, BOB = Whose("t", "ann"), Whose("t", "bob")
DATA = os.urandom(2 * PART_BYTES + 5)


@pytest.fixture
def db(new_db):
    with closing(open_database(new_db())) as opened:
        yield opened


@pytest.fixture
def in_bucket(db, bucket, monkeypatch):
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    return Blobs(db, bucket.url)


@pytest.fixture(params=["database", "folder", pytest.param("bucket", marks=pytest.mark.slow)])
def place(request, db, tmp_path):
    """Blobs, and a count of the parts that are stored."""
    if request.param == "bucket":
        return request.getfixturevalue("in_bucket"), lambda: len(request.getfixturevalue("bucket").objects())
    if request.param == "folder":
        return Blobs(db, str(tmp_path / "blobs")), lambda: len(os.listdir(tmp_path / "blobs"))
    return Blobs(db), lambda: len(db.query("SELECT name FROM blob_parts"))


def release(db, *streams):
    with db.transaction("log") as tx:
        holds.release(tx, streams)


def a_day_passes(db):
    db.query("UPDATE blob_holds SET since = since - 86401")
    db.query("UPDATE blobs SET written_at = written_at - 86401 WHERE written_at > 0")


def test_a_blob_is_stored_once_for_its_user_and_goes_with_its_last_holder(db, place):
    blobs, parts = place
    with ThreadPoolExecutor(3) as racing:
        [blob_id] = set(racing.map(lambda tree: blobs.put(ANN, Holder(tree, 2), DATA), "abc"))
    assert (blobs.read(ANN, blob_id), parts()) == (DATA, 3)
    with pytest.raises(NotFound):
        blobs.read(BOB, blob_id)
    assert blobs.hold(BOB, Holder("d", 1), [blob_id]) == {blob_id}
    release(db, "a", "b")
    assert (blobs.sweep(), parts()) == (0, 3)
    release(db, "c")
    assert (blobs.sweep(), parts()) == (1, 0)


def test_an_empty_blob_can_be_read(place):
    blobs, _ = place
    assert blobs.read(ANN, blobs.put(ANN, UPLOAD, b"")) == b""


def test_a_sweep_takes_what_no_event_came_to_name_and_what_a_crash_left(db, place):
    blobs, parts = place
    db.query(
        "INSERT INTO events (originator_id, originator_version, topic, state) VALUES ('a', 1, '', ?)", b""
    )
    named, kept = blobs.put(ANN, Holder("a", 1), b"named"), blobs.put(ANN, UPLOAD, b"kept")
    blobs.put(ANN, Holder("a", 2), b"never named")
    blobs.put(ANN, TEMPORARY, b"never used")
    Upload(blobs, ANN).write(DATA)
    assert blobs.sweep() == 0
    a_day_passes(db)
    assert (blobs.sweep(), parts()) == (3, 2)
    assert (blobs.read(ANN, named), blobs.read(ANN, kept)) == (b"named", b"kept")


def test_a_large_value_holds_the_files_that_it_names(db):
    blobs = Blobs(db)
    file_id = blobs.put(ANN, TEMPORARY, b"a file")
    value_id = blobs.put(ANN, Holder("a", 1), f'["{file_id}"]'.encode())
    blobs.hold(ANN, Holder("b", 1), [value_id])
    release(db, "a")
    assert blobs.sweep() == 0
    assert [blobs.is_named_in(tree, blobs.find(ANN, file_id)) for tree in "ab"] == [False, True]
    release(db, "b")
    assert blobs.sweep() == 2


def test_an_upload_that_its_users_deletion_overtakes_leaves_nothing(place):
    blobs, parts = place
    bobs, upload = blobs.put(BOB, UPLOAD, b"bob's"), Upload(blobs, ANN)
    blobs.put(ANN, UPLOAD, b"ann's")
    upload.write(DATA)
    blobs.doom_all_of(ANN)
    blobs.sweep()
    with pytest.raises(NotFound, match="deleted"), closing(upload):
        upload.finish(UPLOAD)
    assert (parts(), blobs.read(BOB, bobs)) == (1, b"bob's")


@pytest.mark.parametrize("damage", [lambda part: part.unlink(), lambda part: part.write_bytes(b"other")])
def test_a_damaged_blob_is_never_given_whole(db, tmp_path, damage):
    blobs = Blobs(db, str(tmp_path / "blobs"))
    blob_id = blobs.put(ANN, UPLOAD, DATA)
    damage(min((tmp_path / "blobs").iterdir()))
    with pytest.raises(WrongState, match="missing or changed"):
        blobs.read(ANN, blob_id)


def test_blobs_stay_where_they_were_written_when_the_setting_changes(db, tmp_path):
    inside, outside = Blobs(db), Blobs(db, str(tmp_path / "blobs"))
    early, late = inside.put(ANN, UPLOAD, b"early"), outside.put(ANN, UPLOAD, b"late")
    assert outside.read(ANN, early) == b"early"
    with pytest.raises(Unavailable, match="the setting blobs names none"):
        inside.read(ANN, late)
    with pytest.raises(SetupError, match="s3://"):
        Blobs(db, "gs://bucket")


def test_a_bucket_that_is_away_says_so_and_loses_nothing(in_bucket, bucket):
    blob_id = in_bucket.put(ANN, UPLOAD, b"before")
    with bucket.away():
        for call in (lambda: in_bucket.read(ANN, blob_id), lambda: in_bucket.put(ANN, UPLOAD, b"during")):
            with pytest.raises(Unavailable, match=r"the bucket .* is not answering"):
                call()
    in_bucket.sweep()
    assert list(bucket.objects().values()) == [in_bucket.read(ANN, blob_id)] == [b"before"]


def test_writing_the_same_bytes_again_heals_a_damaged_blob_for_all_that_hold_it(db, place):
    blobs, parts = place
    named = blobs.put(ANN, Holder("a", 1), b"a file")
    blob_id = blobs.put(ANN, Holder("a", 2), data := DATA + named.encode())
    for each in (named, blob_id):
        stored = blobs.find(ANN, each)
        blobs.place(stored.is_outside).delete([f"{stored.key}.0"])
    blobs.put(ANN, Holder("b", 1), b"a file")
    with ThreadPoolExecutor(3) as racing:
        list(racing.map(lambda tree: blobs.put(ANN, Holder(tree, 2), data), "bcd"))
    release(db, "b", "c", "d")
    assert (blobs.sweep(), parts()) == (2, 4)
    assert (blobs.read(ANN, blob_id), blobs.read(ANN, named)) == (data, b"a file")
    assert blobs.is_named_in("a", blobs.find(ANN, named))
    release(db, "a")
    assert (blobs.sweep(), parts()) == (2, 0)
