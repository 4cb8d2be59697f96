"""Traces, as a collector gets them, and metrics, as Prometheus scrapes them."""

import asyncio
import secrets
import signal

import grpc
import httpx2
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from runtree import Spec
from runtree.v1 import run_service_pb2 as rpc
from runtree.v1.run_service_pb2_grpc import RunServiceStub
from runtree_projections.runs import RUNS
from runtree_service.telemetry.switch import traces_wanted
from tests.support.collector import Collector
from tests.support.metrics import scrape, shows
from tests.support.provider import Provider, Reply
from tests.support.server import Server, sql
from tests.support.waiting import all_events, events_until, eventually, of_kind

SECRET = "for your eyes only"
TOOLS = """
from runtree import tool

@tool
def lookup(text: str) -> str:
    return text
"""


@pytest.fixture
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def shared_collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def traced(shared_collector, tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('traced')}/runtree.db"
    env = shared_collector.env | {"OTEL_SERVICE_NAME": "orders", "OTEL_RESOURCE_ATTRIBUTES": "zone=b"}
    with Server(db, env=env, http="127.0.0.1:0", lease_seconds=None, max_tree_runs=3000) as server:
        yield server


def outline(spans, parent=""):
    """(name, error, children) for each span under a parent, by start."""
    below = sorted((span for span in spans if span.parent == parent), key=lambda s: (s.start, s.name))
    return [(span.name, span.attributes.get("error.type"), outline(spans, span.id)) for span in below]


def nanos(events, kind):
    return [event.time.ToNanoseconds() for event in of_kind(events, kind)]


async def test_a_trace_nests_like_its_tree_and_is_whole_across_kill_9(serve, sqlite, tmp_path, collector):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "lead.md").write_text("---\nspawnable: helper\ntools: lookup\n---\nlead")
    (tmp_path / "helper.md").write_text("---\ntools: lookup\n---\nhelper")
    replies = iter(
        [
            Reply(calls=[("spawn_agents", {"agents": [{"agent": "helper", "prompt": SECRET}]})]),
            Reply(calls=[("lookup", {"text": SECRET})]),
            Reply(calls=[("invented", {})]),
            Reply(SECRET, then="hang"),
            Reply(SECRET),
            Reply(SECRET),
        ]
    )
    with Provider(lambda request: next(replies)) as provider:
        server = serve(sqlite, tmp_path, config=provider.config, env=collector.env)
        async with server.client() as client:
            run = await client.start("lead", SECRET)
            await events_until(run, "output_delta")
            await collector.trace(run.run_id, 5)  # All that have ended, while both runs go on.
            await asyncio.to_thread(server.restart)
            events, result = await all_events(run), await run.result()
    assert server.terminate() == 0  # So that no duplicate can still be on its way.

    spans, chat = collector.spans, ("chat fake", None, [])
    helper = [
        *(chat, ("execute_tool lookup", None, [])),
        *(chat, ("execute_tool invented", "TOOL_ERROR", [])),
        *(("chat fake", "INTERRUPTED", []), chat),
    ]
    lead = [chat, ("execute_tool spawn_agents", None, []), ("invoke_agent helper", None, helper), chat]
    assert outline(spans) == [("invoke_agent lead", None, lead)]
    assert len(spans) == len({span.id for span in spans}) == 11
    assert len({span.trace for span in spans}) == 1
    assert [span.failed for span in spans] == ["error.type" in span.attributes for span in spans]

    root = next(span for span in spans if not span.parent)
    chats = sorted((span for span in spans if span.client), key=lambda span: span.start)
    spawning = next(span for span in spans if span.name == "execute_tool spawn_agents")
    assert (root.start, root.end) == (nanos(events, "spawned")[0], nanos(events, "completed")[-1])
    assert spawning.start == nanos(events, "tool_started")[0]
    assert spawning.end == nanos(events, "tool_finished")[-1]
    assert [span.start for span in chats] == nanos(events, "model_requested")
    ends = nanos(events, "model_responded") + nanos(events, "model_failed")
    assert [span.end for span in chats] == sorted(ends)

    first = provider.requests[0]
    assert chats[0].attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "loopback",
        "gen_ai.request.model": "fake",
        "gen_ai.request.max_tokens": first.cap,
        "gen_ai.response.finish_reasons": ["tool_call"],
        "gen_ai.usage.input_tokens": first.input_tokens,
        "gen_ai.usage.output_tokens": first.output_tokens,
        "runtree.run.id": run.run_id,
        "runtree.usage.cost_micros": 2 * first.input_tokens + 10 * first.output_tokens,
        "runtree.usage.plain_cost_micros": 2 * first.input_tokens + 10 * first.output_tokens,
        "runtree.usage.estimated": False,
        "runtree.usage.cost_incomplete": False,
    }
    assert sum(s.attributes["runtree.usage.cost_micros"] for s in chats) == result.total_usage.cost_micros
    assert root.attributes["gen_ai.agent.name"] == "lead"
    assert root.attributes["gen_ai.usage.input_tokens"] == result.usage.input_tokens
    assert root.resource["service.name"] == "runtree"
    names = {name for span in spans for name in span.attributes if name.startswith("gen_ai.")}
    assert names <= {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
    assert SECRET.encode() not in b"".join(collector.bodies)


async def test_failures_are_errors_by_reason_alone_and_a_cancel_is_none(traced, shared_collector):
    async with traced.client() as client:
        run = await client.start("external")
        specs = [Spec("broken", SECRET), Spec("sleeper", max_wall_seconds=0.05)]
        await run.spawn(specs)
        await run.cancel()
    spans = await shared_collector.runs(run.run_id, 3)
    ends = {s.name: (s.attributes["runtree.run.status"], s.attributes.get("error.type")) for s in spans}
    assert ends == {
        "invoke_agent external": ("cancelled", None),
        "invoke_agent broken": ("failed", "AGENT_ERROR"),
        "invoke_agent sleeper": ("timed_out", "WALL_LIMIT"),
    }
    assert (spans[0].resource["service.name"], spans[0].resource["zone"]) == ("orders", "b")
    assert SECRET.encode() not in b"".join(shared_collector.bodies)


async def over_grpc(server, traceparent):
    async with grpc.aio.insecure_channel(server.address) as channel:
        request = rpc.CreateRunRequest(spec=Spec("echo").proto)
        started = await RunServiceStub(channel).CreateRun(request, metadata=[("traceparent", traceparent)])
    return started.run_id


async def over_http(server, traceparent):
    async with httpx2.AsyncClient(base_url=server.url, trust_env=False) as web:
        started = await web.post(
            "/v1/runs", json={"spec": {"agent": "echo"}}, headers={"traceparent": traceparent}
        )
    return started.json()["runId"]


@pytest.mark.parametrize("start", [over_grpc, over_http])
async def test_the_callers_trace_and_its_sampled_flag_are_followed(traced, shared_collector, start):
    trace, parent = secrets.token_hex(16), secrets.token_hex(8)
    unsampled = await start(traced, f"00-{trace}-{parent}-00")
    async with traced.client() as client:
        await client.handle(unsampled).result()
    (span,) = await shared_collector.runs(await start(traced, f"00-{trace}-{parent}-01"))
    assert (span.trace, span.parent) == (trace, parent)
    assert shared_collector.of(unsampled) == []  # Spans go out in the order that they end.

    (span,) = await shared_collector.runs(await start(traced, f"00-{trace}-nonsense-01"))
    assert (span.trace == trace, span.parent) == (False, "")


async def test_the_python_client_continues_the_current_span(traced, shared_collector):
    with TracerProvider().get_tracer("test").start_as_current_span("checkout") as mine:
        async with traced.client() as client:
            result = await client.run("nest", "1")
    spans, context = await shared_collector.runs(result.run_id, 2), mine.get_span_context()
    assert {span.trace for span in spans} == {f"{context.trace_id:032x}"}
    nested = [("invoke_agent nest", None, [("invoke_agent nest", None, [])])]
    assert outline(spans, f"{context.span_id:016x}") == nested


async def test_a_large_tree_loses_no_span(traced, shared_collector):
    async with traced.client() as client:
        run = await client.start("external")
        for _ in range(10):
            await run.spawn([Spec("echo")] * 250, mode="poll", max_concurrency=1)
        await run.cancel()
    spans = await shared_collector.runs(run.run_id, 2501)
    assert len({span.id for span in spans}) == len(spans) == 2501


async def test_a_stalled_collector_holds_up_no_run_and_shutdown_flushes(serve, sqlite, collector):
    server = serve(sqlite, env=collector.env)
    collector.answering.clear()
    async with server.client() as client:
        await collector.trace((await client.run("echo")).run_id)
        last = await client.run("echo")
    server.process.send_signal(signal.SIGTERM)
    await eventually(lambda: not sql(sqlite, "SELECT * FROM replicas"))  # Only the flush is left to do.
    assert collector.of(last.run_id) == []
    collector.answering.set()
    assert server.process.wait(20) == 0
    assert [span.name for span in collector.of(last.run_id)] == ["step echo", "invoke_agent echo"]


ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"OTEL_SERVICE_NAME": "orders", "OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:4318/v1/traces"}, True),
        ({"OTEL_TRACES_EXPORTER": "console, otlp"}, True),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, False),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "zipkin"}, False),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, False),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, False),
    ],
)
def test_the_standard_variables_turn_traces_on_and_off(variables, wanted):
    assert traces_wanted(variables) is wanted


async def test_metrics_follow_the_work_and_need_no_opentelemetry(serve, sqlite, effects):
    server = serve(sqlite, http="127.0.0.1:0", max_concurrent_steps=1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    idle = scrape(server)
    assert {name for name, value in idle.items() if value and "created" not in name} == {"store_available"}
    async with server.client() as client:
        sleeper = await client.start("sleeper")
        await events_until(sleeper, "sleeping")
        await sleeper.pause()
        await client.run("broken")
        children = [{"agent": "gated", "params": effects.params}] * 3
        fan = await client.start("fan", params={"children": children, "at_once": 2})
        live = {"runs_awaiting_children": 1, "runs_running": 2, "runs_queued": 1, "runs_paused": 1}
        await shows(server, **live, trees=2, queue_depth=1, runs_spawned_total=6)
        effects.open()
        await sleeper.cancel()
        await fan.result()

    ended = {"completed": 4, "failed": 1, "cancelled": 1, "timed_out": 0}
    wanted = dict.fromkeys([*live, "trees", "queue_depth"], 0)
    wanted |= {f"runs_ended_total_{status}": count for status, count in ended.items()}
    wanted |= {"tokens_total_input": 33, "tokens_total_output": 2, "cost_usd_total": 7e-6}
    wanted["events_total"] = sql(sqlite, "SELECT count(*) FROM events WHERE topic LIKE 'run.%'")[0][0]
    after = scrape(server)
    assert {name: after[name] for name in wanted} == wanted
    assert 0 < after["commit_duration_seconds_count"] < after["events_total"]
    assert after["commit_duration_seconds_sum"] > 0
    assert after.keys() == idle.keys()
    assert "prometheus_client" in server.log
    assert "opentelemetry" not in server.log


async def test_projection_lag_shows_while_the_read_models_are_stuck(traced):
    sql(traced.db, f"ALTER TABLE {RUNS} RENAME COLUMN summary TO away")
    try:
        async with traced.client() as client:
            await client.run("echo")
        await eventually(lambda: scrape(traced)["projection_lag_events"] >= 4)
        assert scrape(traced)["projection_lag_seconds"] > 0
    finally:
        sql(traced.db, f"ALTER TABLE {RUNS} RENAME COLUMN away TO summary")
    await shows(traced, projection_lag_events=0, projection_lag_seconds=0)


async def test_a_thousand_abandoned_streams_leave_no_watcher(traced):
    """Some are cancelled, some lose their channel, and some are HTTP connections that drop."""
    async with traced.client() as client:
        run = await client.start("external")
    host, port = traced.url.removeprefix("http://").split(":")

    async def watch(channel):
        call = RunServiceStub(channel).WatchRun(rpc.WatchRunRequest(run_id=run.run_id))
        await call.read()
        return call

    async def browse():
        reader, writer = await asyncio.open_connection(host, int(port))
        writer.write(f"GET /v1/runs/{run.run_id}/events HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        await reader.readuntil(b"data: ")
        return writer

    async with grpc.aio.insecure_channel(traced.address) as kept:
        async with grpc.aio.insecure_channel(traced.address) as closed:
            calls = await asyncio.gather(*map(watch, [kept] * 450 + [closed] * 450))
            tabs = await asyncio.gather(*(browse() for _ in range(100)))
            await shows(traced, watchers=1000)
        for call in calls[:450]:
            call.cancel()
        for tab in tabs:
            tab.transport.abort()
        await shows(traced, watchers=0)
