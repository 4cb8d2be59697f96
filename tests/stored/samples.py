"""Stores that releases wrote, as SQL dumps."""

import re
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import psycopg

from runtree_projections.search import FTS
from tests.support.postgres import binaries
from tests.support.server import sql

HERE = Path(__file__).parent


def dump(url):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            # Python's dump of a virtual table cannot be restored. A server builds the index again.
            return "\n".join(line for line in connection.iterdump() if FTS not in line[:200]) + "\n"
    command = [binaries() / "pg_dump", "--inserts", "--no-owner", "--schema=runtree", url]
    # Without its headings and the commands that only psql knows.
    return re.sub(r"^(--.*|\\.*)?\n", "", subprocess.check_output(command, text=True), flags=re.MULTILINE)


def restored(url, sample):
    """Fills an empty database with the sample in that folder."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            connection.executescript((HERE / sample / "sqlite.sql").read_text(encoding="utf-8"))
    else:
        with psycopg.connect(url) as connection:
            connection.execute((HERE / sample / "postgres.sql").read_text(encoding="utf-8"))
    for leases in ("replicas", "workers"):  # They have run out, whatever this machine's date is.
        sql(url, f"UPDATE {leases} SET expires_at = {time.time() - 1}")
    return url
