"""Runs the named workloads, or all, and prints a Markdown table. A missed target makes it exit with 1."""

import argparse
import asyncio
import contextlib
import os
import sys

# gRPC would log a line each time that a workload starts a process.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

from benchmarks.batches import batches
from benchmarks.burst import burst
from benchmarks.caches import caches
from benchmarks.closing import closing
from benchmarks.dashboard import dashboard
from benchmarks.database import database
from benchmarks.doors import doors
from benchmarks.durable import durable
from benchmarks.fanout import fanout
from benchmarks.files import files
from benchmarks.floods import floods
from benchmarks.growth import growth
from benchmarks.listener import listener
from benchmarks.memory import steady, waiting
from benchmarks.queues import queues
from benchmarks.reads import reads
from benchmarks.repair import repair
from benchmarks.replicas import replicas
from benchmarks.report import chart, misses, table
from benchmarks.retries import retries
from benchmarks.sandbox import sandbox
from benchmarks.searching import bulk, bulk_all, indexing, search
from benchmarks.simulation import simulation
from benchmarks.sizes import shapes, stored
from benchmarks.streaming import streaming
from benchmarks.talk import talk
from benchmarks.teams import teams
from benchmarks.usage import usage
from benchmarks.values import values
from benchmarks.watchers import watchers
from tests.support.postgres import Postgres

WORKLOADS = {
    w.__name__: w
    for w in (
        fanout,
        durable,
        repair,
        queues,
        caches,
        batches,
        retries,
        bulk,
        bulk_all,
        search,
        indexing,
        replicas,
        database,
        streaming,
        talk,
        listener,
        doors,
        simulation,
        teams,
        dashboard,
        watchers,
        stored,
        usage,
        shapes,
        growth,
        reads,
        values,
        files,
        sandbox,
        closing,
        burst,
        floods,
        waiting,
        steady,
    )
}


async def measure(names):
    rows = []
    for name in names:
        print(f"\n{name}", file=sys.stderr)
        with Postgres() as postgres:  # A new one, so that nothing tidies up after the last workload.
            found = [row async for row in WORKLOADS[name](postgres)]
        print(table(found), file=sys.stderr)  # In case a later workload fails.
        rows += found
    return rows


parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
parser.add_argument("--chart", metavar="FILE", help="also draw fanout's results, as .svg or .png")
arguments = parser.parse_args()
if unknown := set(arguments.workloads) - WORKLOADS.keys():
    parser.error(f"there is no workload {min(unknown)!r}: use {', '.join(WORKLOADS)}")
if arguments.chart and "fanout" not in (arguments.workloads or WORKLOADS):
    parser.error("--chart needs the workload fanout")
with contextlib.redirect_stdout(sys.stderr):  # Servers' logs.
    rows = asyncio.run(measure(arguments.workloads or WORKLOADS))
print(table(rows))
if arguments.chart:
    chart(rows, arguments.chart)
sys.exit("\n".join(misses(rows)) or 0)
