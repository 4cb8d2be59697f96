"""Many watchers of one tree, beside as many streams from a grpc.aio server that does nothing else."""

import asyncio
import time

import grpc

from benchmarks.harness import Row, alternate, expect, peer, server
from runtree import Spec
from runtree.v1.run_service_pb2 import WatchRunRequest, WatchRunResponse
from runtree.v1.run_service_pb2_grpc import RunServiceStub

WATCHERS, CHILDREN = 1000, 20
BARE_MESSAGES = 100
# More than a connection that never grows its window can take, so the server cannot write to it.
STALLED = [("grpc.http2.bdp_probe", 0)]
BACKLOG = [Spec("child", "x" * 60_000)] * 32


async def watch(address, request, work):
    """Messages per second, from when all are watching and `work` begins."""

    async def count(call):
        return len([None async for _ in call])

    async with grpc.aio.insecure_channel(address) as channel:
        calls = [RunServiceStub(channel).WatchRun(request) for _ in range(WATCHERS)]
        await asyncio.gather(*(call.initial_metadata() for call in calls))
        began = time.perf_counter()
        _, *counts = await asyncio.gather(work(), *map(count, calls))
        expect(len(set(counts)), 1)
        return {"per_s": sum(counts) / (time.perf_counter() - began)}


async def on_runtree(db, stalled):
    with server(db) as running:
        async with running.client() as client, grpc.aio.insecure_channel(running.address, STALLED) as stuck:
            root = await client.start("external")
            request = WatchRunRequest(run_id=root.run_id, include_descendants=True)
            never_read = RunServiceStub(stuck).WatchRun(request) if stalled else None
            await root.spawn(BACKLOG)
            request.after_sequence = (await root.get()).sequence

            async def work():
                await root.spawn([Spec("child", "x")] * CHILDREN, max_concurrency=2)
                await root.finish()

            figures = await watch(running.address, request, work)
            expect(bool(never_read and not never_read.done()), stalled)
            return figures


async def on_bare():
    with peer("benchmarks.watchers") as serving:
        return await watch(serving.address, WatchRunRequest(), lambda: asyncio.sleep(0))


async def bare_server():
    event = {"run_id": "0" * 26, "parent_run_id": "0" * 24, "sequence": 1, "completed": {"final_text": "x"}}
    message, everyone = WatchRunResponse(event=event), asyncio.Barrier(WATCHERS)

    async def watch_run(request, context):
        await everyone.wait()
        await context.send_initial_metadata([])
        for _ in range(BARE_MESSAGES):
            await context.write(message)

    handler = grpc.unary_stream_rpc_method_handler(watch_run, None, WatchRunResponse.SerializeToString)
    handlers = [grpc.method_handlers_generic_handler("runtree.v1.RunService", {"WatchRun": handler})]
    bare = grpc.aio.server(handlers=handlers, options=[("grpc.server.max_pending_requests", 2 * WATCHERS)])
    port = bare.add_insecure_port("127.0.0.1:0")
    await bare.start()
    print(f"serving 127.0.0.1:{port}", flush=True)
    await bare.wait_for_termination()


async def watchers(postgres):
    found = await alternate(
        bare=on_bare,
        ours=lambda: on_runtree(postgres.new_database(), stalled=False),
        stalled=lambda: on_runtree(postgres.new_database(), stalled=True),
    )
    bare, ours, stalled = (figures["per_s"] for figures in found.values())
    yield Row(f"{WATCHERS:,} watchers of one tree", "messages/s", ours, bare, "grpc.aio", at_least=0.5)
    yield Row("The same, and a stalled watcher", "messages/s", stalled, ours, "without it", at_least=0.9)


if __name__ == "__main__":
    import uvloop  # As the server does.

    uvloop.run(bare_server())
