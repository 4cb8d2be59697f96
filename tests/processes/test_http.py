"""The JSON gateway, and who may use it."""

import json
import re
from pathlib import Path
from unittest.mock import MagicMock

import grpc
import httpx2
import pytest

from runtree.v1.run_service_pb2 import GetRunResponse
from runtree_service.doors.http import files, gateway
from runtree_service.doors.protojson import to_dict
from runtree_service.settings import Settings
from tests.support.server import Server, runtree

FRIEND = "https://app.example"


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('http')}/runtree.db"
    server = Server(db, http="127.0.0.1:0", config=f'http_origins = ["{FRIEND}"]')
    with server, httpx2.Client(base_url=server.url, trust_env=False, timeout=30) as client:
        yield client


def events(lines):
    """Server-sent events, as (id, data)."""
    event_id = None
    for line in lines:
        name, _, value = line.partition(": ")
        if name == "id":
            event_id = value
        elif name == "data":
            yield event_id, json.loads(value)


def start(web, key="", **spec):
    return web.post("/v1/runs", json={"spec": spec}, headers={"Idempotency-Key": key}).json()


def test_a_run_is_started_by_key_steered_and_read(web):
    run_id = start(web, "k", agent="external", labels={"a.b": "c d"})["runId"]
    assert start(web, "k", agent="external", labels={"a.b": "c d"}) == {"runId": run_id, "deduplicated": True}
    assert web.post(f"/v1/runs/{run_id}/pause").json()["run"]["status"] == "RUN_STATUS_PAUSED"
    query = {"filter.labels.a.b": "c d", "filter.statuses": ["RUN_STATUS_PAUSED"], "filter.rootsOnly": "true"}
    assert [run["runId"] for run in web.get("/v1/runs", params=query).json()["runs"]] == [run_id]
    assert web.post(f"/v1/runs/{run_id}/resume").json()["run"]["status"] == "RUN_STATUS_RUNNING"
    assert web.post(f"/v1/runs/{run_id}/cancel").json()["result"]["stopReason"] == "cancelled"
    assert web.get(f"/v1/runs/{run_id}?as_of_sequence=3").json()["run"]["status"] == "RUN_STATUS_PAUSED"


def test_runs_are_searched_by_their_words_which_stay_text(web):
    prompts = ["Café order Q-77 & 100%+tax", "order R-77 OR zebra"]
    first, second = (start(web, agent="echo", prompt=prompt)["runId"] for prompt in prompts)
    for text, expected in {
        "CAFE q-77": [first],
        "& 100%+tax": [first],
        "order 77": [second, first],
        'café OR "zebra*': [],
        "'; DROP TABLE events --": [],
    }.items():
        found = web.get("/v1/runs", params={"filter.text": text}).raise_for_status().json()
        assert [run["runId"] for run in found.get("runs", [])] == expected, text
    for text in ("*", "word " * 100):
        refused = web.get("/v1/runs", params={"filter.text": text})
        assert (refused.status_code, refused.json()["error"]["field"]) == (400, "filter.text")


def test_both_watches_resume_from_the_last_event_id(web):
    web.get(f"/v1/runs/{start(web, agent='nest', prompt='0')['runId']}/events")  # It ends before.
    position = web.get("/v1/runs").json()["position"]
    run_id = start(web, agent="nest", prompt="1")["runId"]
    url = f"/v1/runs/{run_id}/events?include_descendants=true"
    whole = list(events(web.get(url).iter_lines()))
    assert [event_id for event_id, _ in whole] == [*map(str, range(1, len(whole))), "end"]
    assert whole[-1][1]["result"]["finalText"] == "bottom"
    assert list(events(web.get(url, headers={"Last-Event-ID": "4"}).iter_lines())) == whole[4:]
    assert web.get(url, headers={"Last-Event-ID": "end"}).status_code == 204
    only_ours = "/v1/runs/events?filter.agent=nest"  # Other tests' runs may still be going.
    with web.stream("GET", only_ours, headers={"Last-Event-ID": position}) as response:
        event_id, change = next(events(response.iter_lines()))
    assert {run["runId"] for run in change["runs"]} == {run_id, f"{run_id}.1"}
    assert event_id == change["position"]


def test_a_value_is_exact_in_plain_json_both_ways(web):
    params = {"zoe": 2.0, "adam": [2**63 + 1]}
    run_id = start(web, "exact", agent="mirror", params=params, outputSchema={"type": "object"})["runId"]
    *_, (_, last) = events(web.get(f"/v1/runs/{run_id}/events").text.splitlines())
    assert repr(last["result"]["structured"]["params"]) == repr(params)
    spec = web.get(f"/v1/runs/{run_id}").json()["spec"]
    assert (repr(spec["params"]), "paramsPayload" in spec) == (repr(params), False)
    reordered = {"json": json.dumps(params, sort_keys=True)}
    again = start(web, "exact", agent="mirror", params_payload=reordered, output_schema={"type": "object"})
    assert again == {"runId": run_id, "deduplicated": True}


def test_errors_have_a_status_a_reason_and_a_field(web):
    for response, status, reason in [
        (web.post("/v1/runs", json={"spec": {"agent": "nobody"}}), 404, "UNKNOWN_AGENT"),
        (web.post("/v1/runs", content=b"{\xff"), 400, "INVALID_FIELD"),
        (web.post("/v1/runs", json=[1]), 400, "INVALID_FIELD"),
        (
            web.post("/v1/runs", content='{"spec": {"agent": "echo", "params": {"n": 1e999}}}'),
            400,
            "INVALID_FIELD",
        ),
        (web.post("/v1/runs", content=b" " * 72_000_000), 400, "TOO_LARGE"),
        (web.get("/v1/runs?colour=red"), 400, "INVALID_FIELD"),
        (web.get("/v1/runs?filter=x&filter.agent=y"), 400, "INVALID_FIELD"),
        (web.get("/v1/runs?page_size=many"), 400, "INVALID_FIELD"),
        (web.get("/v1/runs/nothing/events"), 404, "RUN_NOT_FOUND"),
    ]:
        assert (response.status_code, response.json()["error"]["reason"]) == (status, reason)


def test_another_sites_page_cannot_drive_a_server_on_localhost(web):
    body = {"spec": {"agent": "echo"}}
    for headers in ({"Origin": "https://other.example"}, {"Origin": "null"}, {"Host": "other.example"}):
        assert web.post("/v1/runs", json=body, headers=headers).status_code == 403
    assert web.post("/v1/runs", json=body, headers={"Origin": str(web.base_url)}).status_code == 200
    preflight = {"Origin": FRIEND, "Access-Control-Request-Method": "POST"}
    assert web.options("/v1/runs", headers=preflight).headers["Access-Control-Allow-Origin"] == FRIEND
    assert "default-src 'none'" in web.get("/").headers["Content-Security-Policy"]


def test_the_gateway_has_the_same_tokens_and_tenants_and_lets_the_server_stop(serve, sqlite):
    made = [
        runtree("token", *flags) for flags in (["--tenant", "a"], ["--tenant", "b"], ["--scope", "metrics"])
    ]
    mine, theirs, scraper = ({"Authorization": f"Bearer {token.stderr.split()[-1]}"} for token in made)
    server = serve(sqlite, http="127.0.0.1:0", config="".join(token.stdout for token in made))
    with httpx2.Client(base_url=server.url, trust_env=False) as web:
        run = (
            "/v1/runs/"
            + web.post("/v1/runs", json={"spec": {"agent": "external"}}, headers=mine).json()["runId"]
        )
        assert [web.get(run, headers=who).status_code for who in (mine, theirs, {})] == [200, 404, 401]
        assert [web.get("/metrics", headers=who).status_code for who in (scraper, mine, {})] == [
            200,
            403,
            401,
        ]
        # Neither door looks at a stranger's body.
        assert [web.post("/v1/runs", content="{", headers=who).status_code for who in (mine, {})] == [
            400,
            401,
        ]
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as refused:
            channel.unary_unary("/runtree.v1.RunService/CreateRun")(b"\xff")
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
        with web.stream("GET", f"{run}/events", headers=mine):
            assert server.terminate() == 0


def test_the_manual_lists_every_route():
    manual = (Path(__file__).parents[2] / "docs/reference/http.md").read_text()
    listed = re.findall(r"^\| `(GET|POST) (\S+)` \| `(\w+)`", manual, re.MULTILINE)
    served = [*gateway.routes(gate := MagicMock(), Settings()), *files.routes(gate)]
    assert {(verb, path) for verb, path, _ in listed} == {(max(r.methods - {"HEAD"}), r.path) for r in served}
    assert [row for row in listed if "/files" not in row[1]] == gateway.ROUTES


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


def test_whatever_is_malformed_gets_400(web):
    specs = [{"params": nested(depth)} for depth in (25, 31, 32, 33, 34, 40, 60, 400)]
    specs += [{"output_schema": s} for s in ({"pattern": "a{99999999999}"}, {"$schema": "x://["}, nested(33))]
    specs += [{"prompt": "\ud800"}, {"labels": {"\ud800": ""}}, {"params": {"\ud800": 1}}, {"\ud800": 1}]
    specs += [{"params": {"n": n}} for n in (float("nan"), float("inf"))] + [{"params": 5}, {"tools": [None]}]
    bodies = [json.dumps({"spec": {"agent": "echo"} | spec}) for spec in specs]
    bodies += ["null", "5", '""', "[]", '{"spec": 5}', '{"a":' * 50_000, '{"idempotency_ttl": "1e999s"}']
    queries = [
        "idempotency_ttl=1s&idempotency_ttl.seconds=2",
        "idempotency_ttl.seconds=2&idempotency_ttl=1s",
        "idempotency_ttl.seconds=2",
        "spec.params=x&spec.params.fields.a=1",
        "spec.labels=x",
        "spec.budget.max_tokens=1e999",
        "spec.max_wall_seconds=x",
        "%00=1",
        "%ff.%ff",
    ]
    responses = [web.post("/v1/runs", content=body) for body in bodies]
    responses += [web.post(f"/v1/runs?{query}", json={"spec": {"agent": "echo"}}) for query in queries]
    responses += [web.get(f"/v1/runs?{query}") for query in ("filter.statuses=1e99", "page_token=%00")]
    responses += [
        web.get("/v1/runs/events", headers={"Last-Event-ID": last}) for last in ("x", "-1", "9" * 30, b"\xff")
    ]
    assert [(r.request.url, r.request.content[:80], r.text) for r in responses if r.status_code != 400] == []


def test_odd_paths_and_headers_are_never_the_servers_fault(web):
    paths = [
        "/%00",
        "/" + "x" * 5000,
        "/%ff",
        "/v1/runs/%00",
        "/v1/schedules/%00/slots",
        "/v1/runs/",
        "/api.js/x",
    ]
    responses = [web.get(path) for path in paths]
    for name in ("Range", "If-Modified-Since", "If-None-Match", "traceparent", "Authorization", "Origin"):
        for value in (b"\xff[", "bytes=9-1,x", "bytes=" + "9" * 5000 + "-", "Mon, 99 Jan 99999 99:99:99"):
            responses += [web.get(path, headers={name: value}) for path in ("/api.js", "/v1/agents")]
    responses += [
        web.get("/v1/runs/", headers={"Host": host}) for host in ("localhost:x", "localhost:[", "[")
    ]
    assert [(r.request.url, r.request.headers) for r in responses if r.status_code >= 500] == []


def test_a_body_of_too_many_values_is_refused_unparsed_but_the_largest_honest_one_is_taken(web):
    for item in ("0", "[]", '""'):
        zeros = '{"spec": {"params": {"a": [' + ",".join([item] * 1_300_000) + "]}}}"
        assert "140,000 JSON values" in web.post("/v1/runs", content=zeros).json()["error"]["message"]
    assert "runId" in start(web, agent="echo", prompt='\\",[{' * 100_000, params={"a": [0] * 130_000})


def test_values_that_json_lacks_are_still_answered():
    message = GetRunResponse(
        spec={"params": {"a": [float("nan"), {"b": -float("inf")}, 1]}, "labels": {"a": "b"}}
    )
    message.run.spawn_time.seconds, message.run.end_time.seconds = 2**60, 0
    assert to_dict(message) == {
        "run": {"endTime": "1970-01-01T00:00:00Z"},
        "spec": {"params": {"a": ["NaN", {"b": "-Infinity"}, 1]}, "labels": {"a": "b"}},
    }


async def test_an_http_server_that_dies_is_logged_and_starts_again(serve, sqlite, tmp_path):
    (tmp_path / "vandal.py").write_text(
        "import asyncio, runtree\n"
        "@runtree.agent\n"
        "async def vandal(ctx, prompt):\n"
        "    return sum(t.cancel() for t in asyncio.all_tasks() if 'HttpServer' in repr(t.get_coro()))\n"
    )
    server = serve(sqlite, tmp_path, http="127.0.0.1:0")
    async with server.client() as client:
        for deaths in (1, 2):
            assert (await client.run("vandal")).structured == 1
            assert httpx2.get(f"{server.url}/v1/agents", trust_env=False).status_code == 200
            assert server.log.count("the HTTP server died") == deaths
    assert server.terminate() == 0
