"""The tools that a result lists."""

from runtree.v1 import event_pb2 as ev
from runtree_service.domain import views
from runtree_service.domain.fold import fold


def tools_after(*events):
    tree = fold("root")
    run = tree.record_spawned(None, ev.Spawned())
    for event in events:
        tree.record(run, **event)
    return dict(views.result(run, tree.now).tools_called)


def test_a_frameworks_tool_calls_count_and_other_steps_do_not():
    tools = enumerate(["search", "", "search"], 1)
    steps = [{"call": n, "step_finished": ev.StepFinished(name="step", tool=tool)} for n, tool in tools]
    assert tools_after(*steps) == {"search": 2}


def test_names_that_a_model_makes_up_cannot_make_a_result_large():
    calls = [ev.ToolCall(id=str(n), name=f"{n:03}" + "x" * 1000) for n in range(300)]
    counts = tools_after({"model_responded": ev.ModelResponded(tool_calls=calls)})
    assert len(counts) == 100 and {*map(len, counts)} == {64}
