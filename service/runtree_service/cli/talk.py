"""Commands that send messages and answer questions."""

from contextlib import suppress
from typing import Annotated, Any

import typer

from runtree import Client, Conflict, InvalidRequest, NotFound
from runtree.v1 import talk_pb2 as pb
from runtree_service.cli import questions, render
from runtree_service.cli.common import (
    DEFAULT_SERVER,
    Json,
    Server,
    Tls,
    Token,
    command,
    connect,
    fail,
    print_json,
)
from runtree_service.cli.runs import RunId, read_prompt

app = typer.Typer()


@app.command()
@command
async def send(
    run_id: RunId,
    text: Annotated[str, typer.Argument(help="The message. `-` reads it from standard input.")] = "",
    data: Annotated[str, typer.Option(help="JSON that goes with it.")] = "",
    topic: Annotated[str, typer.Option(help="For code that receives by topic.")] = "",
    interrupt: Annotated[
        bool, typer.Option("--interrupt", help="Cut short a model's call, or its wait for children.")
    ] = False,
    key: Annotated[str, typer.Option(help="An idempotency key: the same command again sends nothing.")] = "",
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Send a message to a live run."""
    text, parsed = read_prompt(text), questions.read_json(data, "--data") if data else None
    if not (text or data or topic):
        fail("there is nothing to send: give TEXT, --data or --topic")
    async with await connect(server, token, tls) as client:
        handle = client.handle(run_id)
        sent = await handle.send(text, data=parsed, topic=topic, interrupt=interrupt, idempotency_key=key)
    said = f"{'already sent' if sent.deduplicated else 'sent'} to {run_id} at sequence {sent.sequence}"
    print_json(sent) if as_json else print(said)


@app.command("questions")
@command
async def list_questions(
    run_id: Annotated[
        str,
        typer.Argument(help="Those of this run and all below it.", show_default="all that you may answer"),
    ] = "",
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """List open questions, oldest first."""
    async with await connect(server, token, tls) as client:
        async for question in client.list_questions(run_id):
            words = f"{questions.describe(question)}\n{questions.how_to_answer(question)}\n"
            print_json(question) if as_json else print(words)


@app.command()
@command
async def answer(
    question_id: Annotated[str, typer.Argument(help="The question's id.")],
    value: Annotated[
        str | None,
        typer.Argument(
            help="What was asked for, as text or JSON to suit the question. With --approve, all of a tool's "
            "arguments or a new budget. `-` reads it from standard input."
        ),
    ] = None,
    approve: Annotated[bool, typer.Option("--approve", help="Approve it.")] = False,
    refuse: Annotated[bool, typer.Option("--refuse", help="Refuse it.")] = False,
    data: Annotated[str | None, typer.Option(help="In place of VALUE: JSON, whatever the question.")] = None,
    comment: Annotated[str, typer.Option(help="A remark, which the agent is told.")] = "",
    as_json: Json = False,
    server: Server = DEFAULT_SERVER,
    token: Token = "",
    tls: Tls = "",
) -> None:
    """Answer a question, or approve or refuse what it proposes."""
    values = (value is not None) + (data is not None)
    if values > 1:
        fail("give VALUE or --data, not both")
    if refuse and (approve or values):
        fail("--refuse goes with neither --approve nor a value: give your reason with --comment")
    if not (approve or refuse or values):
        fail("give --approve, --refuse or a value")
    typed = read_prompt(value).rstrip("\r\n") if value == "-" else value
    parsed = None if data is None else questions.read_json(data, "--data")
    if typed == "" and value == "-":
        fail("standard input is empty")
    async with await connect(server, token, tls) as client:
        question = await _find(client, question_id) if values else None
        if question and question.kind == pb.QUESTION_KIND_SECRET:
            fail(f"this question takes no value: run `runtree secret put {question.secret}`")
        if question and question.kind != pb.QUESTION_KIND_ASK:
            if not approve:
                fail("this question needs --approve or --refuse. A value only edits what is approved.")
            typed = data or typed
        if question and typed is not None:
            parsed = questions.value_for(question, typed)
        if typed is not None and question is None:
            given = await _repeat(client, question_id, typed, comment)
        else:
            given = await client.answer(question_id, parsed, approve=not refuse, comment=comment)
    print_json(given) if as_json else print(f"{given.question_id} {render.verdict(given)}")


async def _find(client: Client, question_id: str) -> pb.Question | None:
    """If it is open."""
    with suppress(NotFound):  # The answer's own call says so, in the right words.
        async for question in client.list_questions(question_id.partition("-")[0] or "?"):
            if question.question_id == question_id:
                return question
    return None


async def _repeat(client: Client, question_id: str, typed: str, comment: str) -> pb.Answer:
    """A closed question shows no schema, and takes only the answer that it has: so each reading is tried."""
    readings: list[Any] = [questions.YES_OR_NO.get(typed.strip().lower(), typed)]
    with suppress(InvalidRequest):
        readings.append(questions.read_json(typed, "value"))
    for reading in readings:
        with suppress(Conflict):
            return await client.answer(question_id, reading, comment=comment)
    return await client.answer(question_id, typed, comment=comment)
