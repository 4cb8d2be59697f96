"""Refusals that name their cause, and odd data that never wedges a run."""

import grpc
import pytest
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo
from grpc_status import rpc_status

from runtree import InvalidRequest, LimitExceeded, NotFound, Spec, Status
from runtree.v1 import run_service_pb2 as rpc
from tests.support.waiting import all_events, events_until, kind

pytestmark = pytest.mark.slow

INVALID, NOT_FOUND = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


async def refusal(call):
    with pytest.raises(grpc.aio.AioRpcError) as refused:
        await call
    info, bad = ErrorInfo(), BadRequest()
    for detail in rpc_status.from_call(refused.value).details:
        assert detail.Unpack(info) or detail.Unpack(bad)
    return refused.value.code(), info.reason, "".join(violation.field for violation in bad.field_violations)


async def test_a_bad_spec_gets_a_code_a_reason_and_the_field_at_fault(stub):
    for fields, *expected in [
        ({"agent": ""}, INVALID, "INVALID_FIELD", "spec.agent"),
        ({"agent": "é" * 100_000}, NOT_FOUND, "UNKNOWN_AGENT", "spec.agent"),
        ({"prompt": "x" * (2**26 + 1)}, INVALID, "TOO_LARGE", "spec.prompt"),
        ({"output_schema": {"title": "x" * 300_000}}, INVALID, "TOO_LARGE", "spec.output_schema"),
        ({"params": nested(26)}, INVALID, "TOO_LARGE", "spec.params" + ".a" * 24),
        ({"params": {"id": [2.0**53]}}, INVALID, "INVALID_FIELD", "spec.params.id[0]"),
        ({"params": {"n": float("inf")}}, INVALID, "INVALID_FIELD", "spec.params.n"),
        ({"max_wall_seconds": 0}, INVALID, "INVALID_FIELD", "spec.max_wall_seconds"),
        ({"max_wall_seconds": float("nan")}, INVALID, "INVALID_FIELD", "spec.max_wall_seconds"),
        ({"max_wall_seconds": 90 * 86_400 + 1}, INVALID, "INVALID_FIELD", "spec.max_wall_seconds"),
        ({"budget": {"max_tokens": -1}}, INVALID, "INVALID_FIELD", "spec.budget.max_tokens"),
        ({"labels": {"a": "\0"}}, INVALID, "INVALID_FIELD", "spec.labels"),
        ({"labels": {str(n): "x" * 99 for n in range(20)}}, INVALID, "TOO_LARGE", "spec.labels"),
        ({"output_schema": {"type": "nonsense"}}, INVALID, "INVALID_FIELD", "spec.output_schema"),
        ({"tools": ["Bash"]}, INVALID, "UNKNOWN_TOOL", "spec.tools"),
        ({"model": "gpt"}, INVALID, "UNKNOWN_MODEL", "spec.model"),
        ({"agent": "general"}, grpc.StatusCode.FAILED_PRECONDITION, "NO_MODEL", "spec.model"),
    ]:
        request = rpc.CreateRunRequest(spec={"agent": "echo"} | fields, idempotency_key="never used")
        assert list(await refusal(stub.CreateRun(request))) == expected


async def test_a_bad_request_gets_a_code_a_reason_and_the_field_at_fault(client, stub):
    run, echo = (await client.start("external")).run_id, {"spec": {"agent": "echo"}}
    for method, fields, *expected in [
        ("CreateRun", echo | {"idempotency_key": "k" * 300}, INVALID, "TOO_LARGE", "idempotency_key"),
        (
            "CreateRun",
            echo | {"idempotency_ttl": {"seconds": -1}},
            INVALID,
            "INVALID_FIELD",
            "idempotency_ttl",
        ),
        ("GetRun", {}, INVALID, "INVALID_FIELD", "run_id"),
        ("GetRun", {"run_id": "\0'"}, NOT_FOUND, "RUN_NOT_FOUND", "run_id"),
        ("GetRun", {"run_id": f"{run}.1"}, NOT_FOUND, "RUN_NOT_FOUND", "run_id"),
        ("GetRun", {"run_id": run, "as_of_sequence": 99}, INVALID, "INVALID_FIELD", "as_of_sequence"),
        ("CancelRun", {"run_id": "0" * 24}, NOT_FOUND, "RUN_NOT_FOUND", "run_id"),
        ("ListRuns", {"page_token": "x"}, INVALID, "INVALID_FIELD", "page_token"),
        ("ListRuns", {"filter": {"agent": "\0"}}, INVALID, "INVALID_FIELD", "filter.agent"),
        ("SpawnChildren", {"run_id": run}, INVALID, "INVALID_FIELD", "children"),
        ("SpawnChildren", {"run_id": run, "children": [echo] * 1001}, INVALID, "TOO_LARGE", "children"),
        ("SpawnChildren", {"run_id": run, "children": [echo], "mode": 9}, INVALID, "INVALID_FIELD", "mode"),
        ("PollChildren", {"run_id": run, "timeout": {"seconds": -1}}, INVALID, "INVALID_FIELD", "timeout"),
        ("FinishRun", {"run_id": run, "final_text": "x" * (2**26 + 1)}, INVALID, "TOO_LARGE", "final_text"),
    ]:
        request = getattr(rpc, f"{method}Request")(**fields)
        assert list(await refusal(getattr(stub, method)(request))) == expected
    assert (await client.handle(run).get()).sequence == 2


async def test_the_client_raises_typed_errors_that_say_what_to_do(client):
    with pytest.raises(NotFound, match=r"spec.agent: there is no agent 'ehco': use .*echo"):
        await client.run("ehco")
    with pytest.raises(InvalidRequest, match=r"params.id: a set cannot be stored"):
        await client.run("echo", params={"id": {1}})


async def test_whole_numbers_reach_python_as_int(client):
    params = {"count": 3, "large": 2**53 - 1, "ratio": 0.5, "mole": 6.02e23, "on": True, "none": None}
    result = await client.run("mirror", params=params)
    assert result.structured["params"] == params
    assert [result.structured["types"][name] for name in params] == [
        "int",
        "int",
        "float",
        "float",
        "bool",
        "NoneType",
    ]


async def test_odd_answers_survive_whole_or_fail_their_run_clearly(client):
    assert (await client.run("odd", "dataclass")).structured == {"x": 1, "y": [2, 3]}
    assert (await client.run("odd", "nul")).final_text == "a\0b"
    assert (await client.run("odd", "decoded")).final_text == repr([2**70, {"k": [1.0]}])
    for prompt, words in {
        "surrogate": "final_text: is not valid Unicode",
        "nan": "structured.n: nan is not a JSON number",
        "huge": "structured.n: a whole number may have at most 4,300 digits",
        "step's surrogate": "value[0]: is not valid Unicode",
        "step's nan": "value[0]: nan is not a JSON number",
        "int key": "the key 1 is not a string",
        "object": "cannot be stored as JSON",
        "exit": "SystemExit: 3",
        "cancelled": "CancelledError",
        "nested call": "a step cannot spawn",
        "odd error": "ValueError: \\ud800",
    }.items():
        result = await client.run("odd", prompt)
        assert result.status == Status.FAILED
        assert words in str(result.error)


async def test_an_answer_or_step_value_past_the_limit_fails_its_run(client):
    for params in ({"bytes": 2**26 + 1}, {"answer_bytes": 2**26 + 1}):
        assert "over the limit of 67,108,864" in str((await client.run("stepper", "1", params=params)).error)


async def test_an_answer_must_match_the_output_schema(client):
    schema = {"type": "object", "required": ["total"]}
    assert (await client.run("mirror", output_schema=schema)).error.reason == "SCHEMA_MISMATCH"
    run = await client.start("external", output_schema=schema)
    with pytest.raises(InvalidRequest, match="'total' is a required property"):
        await run.finish(structured={})
    assert (await run.finish(structured={"total": 1})).status == Status.COMPLETED


async def test_many_large_results_fit_a_default_client_and_ours_fetches_the_rest(client, stub):
    run = await client.start("external")
    batch = await run.spawn([Spec("stepper", "0", params={"answer_bytes": 10**6})] * 6)
    run_ids = [child.child_run_id for child in batch.children]
    for whole in ([child.result for child in batch.children], await run.poll(run_ids)):
        assert [(len(result.final_text), result.truncated) for result in whole] == [(10**6, False)] * 6
    results = (
        await stub.PollChildren(rpc.PollChildrenRequest(run_id=run.run_id, child_run_ids=run_ids))
    ).results
    assert sorted(len(result.final_text) for result in results) == [0, 0, *[10**6] * 4]
    for result in results:
        assert result.truncated == (not result.final_text)
        assert len((await client.handle(result.run_id).result()).final_text) == 10**6


async def test_at_the_event_cap_work_is_refused_but_text_goes_on_and_runs_still_end(serve, sqlite):
    async with serve(sqlite, max_tree_events=30, deltas_per_second=1000).client() as client:
        assert (await client.run("stepper", "100")).error.reason == "EVENT_LIMIT"
        run = await client.start("external")
        await run.spawn([Spec("sleeper")], mode="poll")
        await run.spawn([Spec("talker", "10000", params={"pause": 0.005})], mode="poll")
        await events_until(run, "output_delta", 40)
        with pytest.raises(LimitExceeded, match="max_tree_events"):
            for _ in range(30):
                await run.poll(timeout=0)
        await run.cancel()
        events = await all_events(run)
    assert [kind(event) for event in events[-3:]] == ["cancelled", "child_finished", "cancelled"]


async def test_a_reused_key_and_a_cap_have_their_own_codes(client, stub):
    key = (await client.start("external")).run_id
    await client.start("echo", idempotency_key=key)
    reused = rpc.CreateRunRequest(spec={"agent": "broken"}, idempotency_key=key)
    assert (await refusal(stub.CreateRun(reused)))[:2] == (grpc.StatusCode.ALREADY_EXISTS, "KEY_REUSED")
    crowd = rpc.SpawnChildrenRequest(
        run_id=key, children=[{"spec": {"agent": "echo"}}] * 40, max_concurrency=33
    )
    assert (await refusal(stub.SpawnChildren(crowd)))[:2] == (
        grpc.StatusCode.RESOURCE_EXHAUSTED,
        "CHILD_LIMIT",
    )


async def test_a_code_agent_can_demand_params_and_return_a_pydantic_model(client):
    with pytest.raises(InvalidRequest, match="'notes' is a required property"):
        await client.start("judge")
    result = await client.run("judge", params={"notes": ["fine"]})
    assert result.structured == {"passed": True, "notes": ["fine"]}


async def test_megabytes_of_text_in_one_piece_still_fit_a_default_client(client):
    run = await client.start("talker", "1", params={"repeat": 3 * 10**6, "then_sleep": 3600})
    await events_until(run, "sleeping")
    result = await run.cancel()
    assert result.truncated and result.final_text.startswith("0 0 ")
    streamed = "".join(event.output_delta.text for event in await all_events(run))
    assert len(streamed) == 6 * 10**6


async def test_a_full_batch_of_long_refusals_still_fits_a_default_client(client):
    run = await client.start("external")
    children = (await run.spawn([Spec("x" * 4000)] * 1000)).children
    assert [child.error.reason for child in children] == ["UNKNOWN_AGENT"] * 1000
    await run.finish()
    assert kind((await all_events(run))[-1]) == "completed"


async def test_the_largest_tree_can_be_read_and_listed_by_a_default_client(serve, sqlite):
    labels = {str(n): "x" * 90 for n in range(10)}
    async with serve(sqlite).client() as client:
        run = await client.start("external", "x" * 2**19, params={"a": "x" * 260_000}, labels=labels)
        await run.spawn([Spec("external", "\N{GRINNING FACE}" * 200)] * 999, mode="detach", max_concurrency=1)
        await run.finish("x" * 10**6)
        assert len((await run.get(include_descendants=True)).descendants) == 999
        assert len([listed async for listed in client.list_runs()]) == 1000


async def test_the_limits_are_settings(serve, sqlite):
    sizes = dict.fromkeys(["max_prompt_bytes", "max_params_bytes", "max_result_bytes"], 50)
    server = serve(sqlite, **sizes, max_batch=2, max_depth=0, default_wall_seconds=70, max_wall_seconds=80)
    async with server.client() as client:
        run, long = await client.start("external"), "x" * 51
        assert (await run.get()).spec.max_wall_seconds == 70
        for field, attempt in {
            "spec.prompt": client.start("echo", long),
            "spec.params": client.start("echo", params={"a": long}),
            "spec.max_wall_seconds": client.start("echo", max_wall_seconds=81),
            "final_text": run.finish(long),
            "children": run.spawn([Spec("echo")] * 3),
        }.items():
            with pytest.raises(InvalidRequest) as refused:
                await attempt
            assert refused.value.field == field
        [child] = (await run.spawn([Spec("echo")])).children
        assert "max_depth" in child.error.message


async def test_a_run_gets_an_hour_unless_it_asks_for_up_to_a_day(client):
    runs = [await client.start("echo"), await client.start("echo", max_wall_seconds=90 * 86_400)]
    assert [(await run.get()).spec.max_wall_seconds for run in runs] == [3600, 90 * 86_400]


async def test_a_schema_that_would_take_ages_fails_only_its_own_runs(serve, sqlite):
    def schema(pattern):
        return {"properties": {"params": {"properties": {"text": {"pattern": pattern}}}}}

    params = {"text": "a" * 40 + "!"}
    async with serve(sqlite).client() as client:
        with pytest.raises(InvalidRequest, match=r"spec.output_schema: .*does not resolve"):
            await client.start("mirror", output_schema={"required": ["a"], "$ref": "#/required/a"})
        run = await client.start("external")
        specs = [Spec("mirror", params=params, output_schema=schema("^(a|a)+$"))] * 500
        batch = await run.spawn(specs, mode="poll", max_concurrency=32)
        plain = await client.run("mirror", params=params, output_schema=schema("^a+!$"))
        results = await run.poll([child.child_run_id for child in batch.children])
    assert plain.status == Status.COMPLETED
    assert ["takes too long" in str(result.error) for result in results] == [True] * 500
