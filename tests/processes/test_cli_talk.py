"""`runtree send`, `questions`, `answer` and `chat`, as a user types them."""

import json
import re
import subprocess
import threading
import uuid
from pathlib import Path

import pytest

from tests.support.mcp_host import host
from tests.support.models import call, in_turn, last_result
from tests.support.provider import Provider, Reply
from tests.support.server import RUNTREE, Server, environment, runtree
from tests.support.terminal import Terminal
from tests.support.waiting import events_until

pytestmark = pytest.mark.slow

AGENTS = Path(__file__).parents[1] / "talk_cli_agents"
PROMPT, APPROVE = r"\n>$", r"approve\? [^\n]*:$"


@pytest.fixture(scope="module")
def provider():
    with Provider() as loopback:
        yield loopback


@pytest.fixture(scope="module")
def desk(provider, tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('desk')}/runtree.db"
    with Server(db, AGENTS, config=provider.config) as server:
        yield server


@pytest.fixture
def cli(desk):
    return lambda *args, **options: runtree(*args, env={"RUNTREE_SERVER": desk.address}, **options)


@pytest.fixture
def terminal(desk):
    return lambda *args: Terminal(*args, env={"RUNTREE_SERVER": desk.address})


@pytest.fixture
async def client(desk):
    async with desk.client() as connected:
        yield connected


async def asked(client, *start, **options):
    run = await client.start(*start, **options)
    return run, (await events_until(run, "question_asked"))[-1].question_asked.question_id


def refused(done):
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    return done.stderr


def cashier(request):
    """Pays when the last line is a number, and otherwise repeats all that it was told."""
    last = request.body["messages"][-1]
    if last["role"] == "tool":
        return f"Result: {last['content']}"
    return (
        call("pay", cents=int(last["content"]))
        if last["content"].isdigit()
        else "+".join(request.said("user"))
    )


async def test_a_message_is_sent_once_and_shows_as_unread_until_it_is_received(cli, client):
    run = await client.start("listener", "news")
    first, again = (cli("send", run.run_id, "stray", "--key", "k", "--json").stdout for _ in range(2))
    assert json.loads(again) == json.loads(first) | {"deduplicated": True}
    assert re.search(r"waiting +awaiting input\nunread +1\n", cli("show", run.run_id).stdout)
    assert "--data: must be JSON" in refused(cli("send", run.run_id, "--data", "{"))
    cli("send", run.run_id, "-", "--topic", "news", "--data", "[1]", "--interrupt", input="hi")
    watched = cli("watch", run.run_id)
    assert "from default on news: hi" in watched.stdout and watched.stdout.endswith("\nhi [1]\n")
    assert "1 unread message" in watched.stderr
    assert "RUN_ENDED" in refused(cli("send", run.run_id, "late"))


async def test_a_question_from_below_is_listed_as_text_and_takes_one_answer(cli, client):
    name = uuid.uuid4().hex
    run_id = cli("run", "above", "\x1b[2J[red]How?", "--conversation", name, "--detach").stdout.strip()
    await events_until(client.handle(run_id), "question_asked")
    question = json.loads(cli("questions", run_id, "--json").stdout)["questionId"]
    for printed in (cli("questions"), cli("show", run_id)):
        assert f"  | \\x1b[2J[red]How?\n  runtree answer {question} VALUE" in printed.stdout
    assert "(awaiting input, 1 open question) asker" in cli("tree", run_id).stdout
    assert "(1 open question)" in cli("list", "--has-questions", "--conversation", name).stdout
    for _ in range(2):
        assert cli("answer", question, "42").stdout == f"{question} answered by default\n"
    assert "ALREADY_ANSWERED" in refused(cli("answer", question, "43"))
    assert (await client.handle(run_id).result()).final_text == "'42'"
    assert cli("list", "--has-questions", "--conversation", name, "--json").stdout == ""
    assert "QUESTION_NOT_FOUND" in refused(cli("answer", "nothing", "42"))


async def test_each_door_says_which_question_a_queued_turn_waits_for(cli, client, terminal, desk, provider):
    provider.script = cashier
    name = uuid.uuid4().hex
    first, question = await asked(client, "above", "\x1b[2JHow?", conversation=name)
    second = await client.start("cashier", "Two", conversation=name)
    reason = f"the earlier turn {first.run_id} needs an answer to question {question}: "
    with terminal("run", "cashier", "Three", "--conversation", name) as third:
        third.shows(re.escape(f"{reason}\\x1b[2JHow?"))
        assert reason in cli("show", second.run_id).stdout
        assert (await anext(client.list_runs(conversation=name))).queue_reason.startswith(reason)
        async with host(desk, "stdio") as mcp:
            assert reason in (await mcp.wait(second.run_id, timeout_seconds=0))["next"]
        await client.answer(question, 42)
        third.shows("Two.Three")
    assert {run.queue_reason async for run in client.list_runs(conversation=name)} == {""}


async def test_a_value_that_fails_its_schema_changes_nothing_and_the_right_one_can_be_repeated(cli, client):
    run, question = await asked(client, "asker", "?", params={"schema": {"type": "integer"}})
    assert "SCHEMA_MISMATCH" in refused(cli("answer", question, "1.5"))
    for _ in range(2):
        assert json.loads(cli("answer", question, "-", "--json", input="7\n").stdout)["value"] == 7
    assert (await run.result()).final_text == "7"


async def test_a_tool_call_is_approved_only_in_so_many_words(cli, client, provider):
    provider.script = in_turn(call("pay", cents=9, note="x" * 400 + "\u202eend"), last_result)
    run, question = await asked(client, "cashier", "pay")
    assert '\\u202eend"}' in cli("questions", run.run_id).stdout
    for unclear in ([], ["no"], ['{"cents": 1}'], ["--approve", "--refuse"], ["--approve", "--data", "null"]):
        refused(cli("answer", question, *unclear))
    assert cli("answer", question, "--approve", '{"cents": 5}', "--comment", "less").returncode == 0
    assert (await run.result()).final_text.endswith("less]\npaid 5")


def test_run_says_how_to_answer_and_on_a_rejoin_only_of_what_is_still_open(cli, desk, terminal):
    command = ["run", "above", "a b", "--key", uuid.uuid4().hex]
    with terminal(*command) as first:
        one, other = first.shows(r"runtree answer (\S+) VALUE.*runtree answer (\S+) VALUE").groups()
    cli("answer", one, "1")
    env = environment(RUNTREE_SERVER=desk.address)
    with subprocess.Popen([RUNTREE, *command], env=env, stderr=subprocess.PIPE, text=True) as second:
        told = next(line for line in second.stderr if "waiting for an answer" in line)
        cli("answer", other, "--refuse")
    assert other in told and second.returncode == 0


def test_a_budget_can_be_told_to_ask(cli, provider):
    provider.script = cashier
    assert "needs --max-tokens" in refused(cli("run", "cashier", "--ask-for-budget"))
    flags = ["--new", "--max-tokens", "5", "--ask-for-budget"]
    done = cli("chat", "cashier", *flags, input='hi\nedit {"max_tokens": 90000}\n')
    assert ("The budget has run out" in done.stderr, done.stdout) == (True, "hi\n")


def test_a_piped_chat_continues_the_latest_conversation_unless_told_otherwise(cli, provider):
    provider.script = cashier
    first = cli("chat", "cashier", "--new", input="\ufeffa\r\n\r\nb")
    assert (first.returncode, first.stdout) == (0, "a\na+b\n")
    assert cli("chat", "cashier", input="c\n").stdout == "a+b+c\n"
    assert cli("chat", "cashier", "--new", input="d\n").stdout == "d\n"
    name = first.stderr.split()[2]
    assert cli("chat", "cashier", "--conversation", name, input="e\n").stdout == "a+b+c+e\n"
    assert "there is no agent" in refused(cli("chat", "nobody", input=""))


def test_a_piped_chat_stops_at_an_unclear_answer_or_a_failed_turn(cli, provider):
    provider.script = cashier
    assert "neither approves nor refuses" in refused(cli("chat", "cashier", "--new", input="5\nyes, 3\ny\n"))
    assert cli("chat", "cashier", input="y\n").stdout == "Result: paid 5\n"
    provider.script = lambda _: Reply(status=400)
    failed = cli("chat", "cashier", input="a\nb\n")
    assert (failed.returncode, failed.stderr.count("failed: ")) == (1, 1)


def test_a_chat_streams_and_takes_back_what_was_withdrawn(terminal, provider):
    seen = threading.Event()
    provider.script = in_turn(
        Reply("A false start.\nOf two lines.", then="cut"),
        lambda _: seen.wait(30) and "[bold]\x1b[2JRight.",
    )
    with terminal("chat", "cashier", "--new") as chat:
        chat.shows(PROMPT)
        chat.type("hello\n")
        chat.shows("A false start.\nOf two lines.")
        seen.set()
        chat.shows("Right." + PROMPT)
        assert chat.screen.endswith("\n> hello\n[bold]\\x1b[2JRight.\n>")
        chat.type("\x04")
        assert chat.exit_code() == 0


def test_a_chat_asks_in_place_and_takes_nothing_typed_ahead_for_an_answer(terminal, provider):
    typed = threading.Event()
    provider.script = lambda request: typed.wait(30) and cashier(request)
    with terminal("chat", "cashier", "--new") as chat:
        chat.shows(PROMPT)
        chat.type("5\ny\n")
        chat.shows("running")
        typed.set()
        for keys, then in [
            ("", APPROVE),
            ("sure\n", "neither approves nor refuses.*" + APPROVE),
            ('edit {"cents": "x"}\n', "integer.*" + APPROVE),
            ("no, too much\n", "default refused: too much" + PROMPT),
            ("6\n", APPROVE),
            ('edit {"cents": 2}\n', "paid 2" + PROMPT),
        ]:
            chat.type(keys)
            chat.shows(then)
    assert "paid 5" not in chat.screen


async def test_a_question_that_is_answered_elsewhere_leaves_the_chat(terminal, client):
    with terminal("chat", "above", "--new") as chat:
        chat.shows(PROMPT)
        chat.type("a b\n")
        first = chat.shows(r"question (\S+), .*answer \[[^\n]*:$")[1]
        chat.type("half")
        chat.shows("half$")
        await client.answer(first, "same")
        chat.shows(r"answered by default\n.*answer \[[^\n]*:$")
        chat.type("same\n")
        chat.shows("\n'same' 'same'" + PROMPT)


def test_a_chat_is_picked_up_after_ctrl_c_and_rides_out_a_restart(terminal, desk, provider):
    provider.script = cashier
    with terminal("chat", "cashier", "--new") as chat:
        chat.shows(PROMPT)
        chat.type("7\n")
        chat.shows(APPROVE)
        chat.type("\x03")
        assert (chat.exit_code(), "Traceback" in chat.screen) == (130, False)
        assert "the turn goes on" in chat.screen
    with terminal("chat", "cashier") as chat:
        chat.shows('rejoined .*\n> 7\n.*{"cents": 7, "note": ""}.*' + APPROVE)
        desk.restart()
        chat.type("y\n")
        chat.shows("Result: paid 7" + PROMPT)
    with terminal("chat", "cashier") as chat:
        chat.shows("> 7\nResult: paid 7" + PROMPT)
        chat.type("more\n")
        chat.shows(r"7\+more" + PROMPT)


def test_lines_go_to_code_that_waits_for_a_message(cli, terminal):
    assert cli("chat", "parrot", "--new", input="a\nb\nbye\nc\nbye\n").stdout == "A\nB\ngone\nC\ngone\n"
    with terminal("chat", "parrot", "--new") as chat:
        for keys, then in [("", ""), ("a\n", "\nA"), ("b\n", "\nB"), ("bye\n", "gone")]:
            chat.type(keys)
            chat.shows(then + PROMPT)
        assert chat.screen.endswith("\n> a\nA\n> b\nB\n> bye\ngone\n>")


async def test_run_and_chat_say_how_to_reach_code_that_waits_on_a_topic(terminal, client):
    for command in (["run", "listener", "the news"], ["chat", "listener", "--new"]):
        with terminal(*command) as shown:
            shown.type("the news\n")
            run_id = shown.shows(r"runtree send (\S+) TEXT --topic 'the news'")[1]
            await client.handle(run_id).send("heard", topic="the news")
            shown.shows("heard None")
