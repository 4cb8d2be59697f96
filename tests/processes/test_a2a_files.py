"""Files over A2A, both ways."""

import socket

import pytest
from a2a.types import a2a_pb2 as a2a
from a2a.utils import errors

from tests.processes.test_a2a import TOKENS, connect  # noqa: F401
from tests.support.a2a import plain_client, request, state
from tests.support.server import AGENTS, Server

SCAN = a2a.Part(raw=b"\x89\0scan", filename="a.png", media_type="image/png")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('a2a')}/test.db"
    config = f'model = "openai-chat:unused"\nproviders.openai-chat.base_url = "http://127.0.0.1:1"\n{TOKENS}'
    with Server(db, AGENTS.with_name("a2a_agents"), config=config, http="127.0.0.1:0") as shared:
        yield shared


async def send(client, *parts, **fields):
    sent = request(**fields)
    sent.message.parts.extend(parts)
    return [response async for response in client.send_message(sent)]


def files_of(holder):
    return [part for part in holder.parts if part.filename]


async def test_files_come_in_as_the_callers_and_go_out_with_the_answer(server, connect):  # noqa: F811
    client, twice = await connect(server, "doubler"), a2a.Part(raw=SCAN.raw * 2, filename="twice-a.png")
    twice.media_type = "image/png"
    [first], [again] = [await send(client, SCAN, message_id="m-1") for _ in range(2)]
    assert again.task.id == first.task.id and files_of(first.task.artifacts[0]) == [twice]
    task = await client.get_task(a2a.GetTaskRequest(id=first.task.id))
    assert files_of(task.artifacts[0]) == [twice]
    async with plain_client("ann") as own, plain_client("rival") as other:
        [given] = files_of(task.history[0])
        assert (await own.get(given.url)).content == SCAN.raw
        assert (await other.get(given.url)).status_code == 404
    updates = await send(await connect(server, "doubler", streaming=True), SCAN)
    assert [part for each in updates for part in files_of(each.artifact_update.artifact)] == [twice]


async def test_an_answers_large_file_is_given_by_its_address(server, connect):  # noqa: F811
    large = a2a.Part(raw=bytes(5 * 2**20), filename="large")
    [response] = await send(await connect(server, "doubler"), large, SCAN)
    linked, inline = files_of(response.task.artifacts[0])
    async with plain_client("ann") as http:
        assert ((await http.get(linked.url)).content == large.raw * 2, inline.raw) == (True, SCAN.raw * 2)


async def test_one_file_answers_an_ask_and_no_other_message_to_a_task_takes_files(server, connect):  # noqa: F811
    client = await connect(server, "doubler")
    [asked] = await send(client, a2a.Part(text="Go."))
    assert state(asked.task) == "input_required"
    with pytest.raises(errors.InvalidParamsError, match="starts a task"):
        await send(client, SCAN, SCAN, task_id=asked.task.id)
    [answered] = await send(client, SCAN, task_id=asked.task.id)
    assert files_of(answered.task.artifacts[0])[0].raw == SCAN.raw * 2


async def test_a_part_that_gives_only_a_url_is_refused_and_never_fetched(server, connect):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        linked = a2a.Part(url=f"http://127.0.0.1:{listener.getsockname()[1]}/a.pdf")
        with pytest.raises(errors.ContentTypeNotSupportedError, match="fetches no URL"):
            await send(await connect(server, "doubler"), linked)
        with pytest.raises(BlockingIOError):
            listener.accept()
