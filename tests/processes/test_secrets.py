"""Secrets in an agent's code, on each host; and the commands."""

import pytest
from cryptography.fernet import Fernet

from runtree import Status
from tests.processes.test_docs import blocks
from tests.support import mcp_host
from tests.support.hosts import HOST_AGENTS
from tests.support.in_process import question_of
from tests.support.server import runtree, sql
from tests.support.typescript import call
from tests.support.waiting import all_events, events_until, eventually, of_kind

pytest_plugins = ["tests.support.typescript"]
pytestmark = pytest.mark.slow

SPILT = 'tök/"quoted\\+9f8e7d6c5b4a'
TELLING = "9f8e7d6c5b4a"


@pytest.fixture(scope="module")
def host(new_host):
    with new_host(secrets_key=Fernet.generate_key().decode(), config="limits.one.concurrency = 1") as running:
        yield running


@pytest.fixture
async def client(host):
    async with host.client() as connected:
        yield connected


def is_anywhere(host, text):
    stored = b"".join(row[0] for row in sql(host.server.db, "SELECT state FROM events"))
    return text.encode() in stored or text in host.runner.log + host.server.log


async def test_a_step_that_lacks_a_secret_waits_and_does_not_begin_again(client, effects):
    run = await client.start("key_in_step", "inner", params=effects.params)
    assert (await question_of(client, run)).secret == "inner"
    await client.put_secret("inner", "inner-value")
    assert (await run.result()).status == Status.COMPLETED
    assert effects.seen() == ["began", "inner-value"]


async def test_a_step_that_waits_for_a_secret_gives_its_limit_back_and_takes_it_again(client, effects):
    await client.put_secret("has", "has-a-value")
    lacking = await client.start("key_under_limit", "lacks", params=effects.params)
    await question_of(client, lacking)
    having = await client.start("key_under_limit", "has", params=effects.params)
    await eventually(effects.seen)
    await client.put_secret("lacks", "lacks-no-more")
    await events_until(lacking, "question_closed")
    await client.run("echo")  # Time enough to go on, if it did so without the limit.
    effects.open()
    assert [(await run.result()).status for run in (having, lacking)] == [Status.COMPLETED] * 2
    steps = [line for line in effects.seen() if line.endswith(("began", "ended"))]
    assert steps == ["has began", "has ended", "lacks began", "lacks ended"]


@pytest.mark.parametrize("how", ["return", "step", "state", "spawn", "send", "ask", "continue"])
async def test_code_that_would_record_a_secret_fails_and_says_why(host, client, how):
    await client.put_secret("spilt", SPILT)
    result = await client.run("key_spiller", how)
    assert result.status == Status.FAILED
    assert "holds the secret 'spilt'" in result.error.message
    assert not is_anywhere(host, TELLING)


async def test_errors_have_it_masked_even_where_escaped_or_cut(host, client):
    await client.put_secret("spilt", SPILT)
    assert (await client.run("key_spiller", "raise")).error.message.endswith("xxx***")
    assert 'refused *** and "***"' in (await client.run("key_spiller", "raise in step")).error.message
    assert "a secret is never stored" in (await client.run("key_spiller", "object")).error.message
    assert not is_anywhere(host, TELLING)


async def test_streamed_text_has_it_masked_across_pieces_and_calls(client):
    await client.put_secret("spilt", SPILT)
    events = await all_events(await client.start("key_spiller", "emit"))
    streamed = "".join(event.output_delta.text for event in events)
    assert streamed == "<***> tö<***> tö ******!"


async def test_a_cancel_ends_a_run_that_waits_for_a_secret(client):
    run = await client.start("key_optional", "never")
    await question_of(client, run)
    await run.cancel()
    assert not of_kind(await all_events(run), "cancelled")[0].cancelled.cleanup_skipped


async def test_replay_holds_when_secrets_are_replaced_put_or_deleted(host, client, effects):
    await client.put_secret("replaced", "first-value")
    holder = await client.start("keyholder", "replaced", params=effects.params)
    await events_until(holder, "receiving")
    await client.put_secret("replaced", "second-value")

    refused = await client.start("key_optional", "refused")
    await client.answer((await question_of(client, refused)).question_id, approve=False)
    await events_until(refused, "receiving")
    await client.put_secret("refused", "too-late-value")

    branched = await client.start("key_in_branch", "deleted", params=effects.params)
    await events_until(branched, "receiving")
    await client.put_secret("deleted", "deleted-value")
    await events_until(branched, "receiving", 2)
    await client.delete_secret("deleted")

    host.crash()
    await holder.send()
    await refused.send(topic="REFUSED")
    assert (await holder.result()).final_text == "it prints as **********"
    assert (await refused.result()).final_text == "REFUSED"
    await branched.send(topic="free")
    await branched.send(topic="needy")
    assert (await question_of(client, branched)).secret == "deleted"
    await client.put_secret("deleted", "another-value")
    assert not of_kind(await all_events(branched), "parked")
    assert effects.seen() == [
        "before first-value Bearer first-value",
        *("free", "needy"),
        "after second-value Bearer second-value",
        "heard",
    ]


async def test_the_guides_agent_gets_its_secret_through_a_rotation_of_the_key(serve, sqlite, tmp_path):
    (tmp_path / "issues.py").write_text(blocks("docs/guides/secrets.md", "python")[0])
    old, new = (runtree("secret", "key").stdout.strip() for _ in range(2))
    server = serve(sqlite, tmp_path, secrets_key=old)

    def secret(*words, key="", **options):
        env = {"RUNTREE_SERVER": server.address, "RUNTREE_DB": sqlite, "RUNTREE_SECRETS_KEY": key}
        done = runtree("secret", *words, env=env, **options)
        return done.stdout + done.stderr

    async with server.client() as client:
        run = await client.start("whoami")
        await question_of(client, run)
        assert "runtree secret put github" in runtree("questions", "--server", server.address).stdout
        assert secret("put", "github", input="\ufeffghp_0123456789\r\n") == "stored github\n"
        assert (await run.result()).final_text == "the token has 14 characters"
        assert "lacks the key of 1 stored secrets" in secret("rotate", key=new)
        assert secret("rotate", key=f"{new},{old}").startswith("encrypted 1 secrets")
        server.env["RUNTREE_SECRETS_KEY"] = new
        server.restart()
        assert (await client.run("whoami")).final_text == "the token has 14 characters"
    assert secret("list").startswith("github  put at 20")
    assert (secret("delete", "github"), secret("list")) == ("deleted github\n", "")


def test_the_typescript_client_puts_lists_and_deletes(serve, sqlite, project):
    url = serve(sqlite, http="127.0.0.1:0", secrets_key=Fernet.generate_key().decode()).url
    program = f"""
        import {{ Client }} from "runtree";
        const [client, shared] = [new Client("{url}"), {{ forTenant: true }}];
        await client.putSecret("mine", "0123456789");
        await client.putSecret("ours", "0123456789", shared);
        for (const {{ name }} of await client.listSecrets(shared)) console.log(name);
        console.log(await client.deleteSecret("mine"), await client.deleteSecret("ours"));
    """
    assert call("node", "--input-type=module", "-e", program, cwd=project) == "ours\ntrue false\n"


async def test_an_mcp_host_gets_the_command_for_a_secret_and_no_form(serve, sqlite):
    server = serve(sqlite, HOST_AGENTS, http="127.0.0.1:0", secrets_key=Fernet.generate_key().decode())
    async with mcp_host.host(server, token="any", user=(user := mcp_host.User())) as it:
        [question] = (await it.wait(await it.start("key_optional", "github")))["questions"]
    assert (question["command"], user.forms) == ("runtree secret put github", [])
