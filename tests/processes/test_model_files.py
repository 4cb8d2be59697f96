"""Images, PDFs and text for a model, on all three protocols."""

import asyncio
import base64
import io
import json
import re
import threading
from contextlib import asynccontextmanager

import anthropic
import PIL.Image
import pytest
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from runtree import Budget, File, Spec, Status, agent, testing
from runtree.pydantic_ai import Durable
from runtree_service.agents.model.file_contents import GUESSED, Unreadable, shown
from runtree_service.agents.model.file_loading import FileLoader
from tests.support.documents import PAGE_TOKENS, pdf
from tests.support.models import call, last_result
from tests.support.provider import Provider, Reply
from tests.support.waiting import all_events, eventually, of_kind

PROTOCOLS, WINDOW = ("chat", "responses", "messages"), 50_000
AGENTS = {"reader": "", "lead": "spawnable: reader\nreads_files: false", "clerk": "stateful: true"}
TEXT = "name;city\nMüller;São Paulo, 5 €\n"


def contract(subject="Lease", **options):
    return File(pdf(subject, **options), name=f"{subject}.pdf")


def picture(kind="PNG", size=(40, 30)):
    PIL.Image.new("RGB", size, "red").save(saved := io.BytesIO(), kind)
    return saved.getvalue()


def reserved(events):
    return [event.model_requested.reserved.input_tokens for event in of_kind(events, "model_requested")]


@pytest.fixture
def provider():
    with Provider(lambda request: " ".join(request.pdfs) or "No PDF.") as loopback:
        yield loopback


@pytest.fixture
def here(provider, tmp_path):
    """The loopback provider is trusted to count, unless it stands for a `gateway`."""
    (folder := tmp_path / "agents").mkdir()
    for name, keys in AGENTS.items():
        (folder / f"{name}.md").write_text(f"---\ndescription: {name}\n{keys}\n---\n{name}")

    @asynccontextmanager
    async def serve(*members, gateway=False, **settings):
        root = provider.url.removesuffix("/v1")
        places = zip(
            PROTOCOLS, ("openai-chat", "openai", "anthropic"), (provider.url,) * 2 + (root,), strict=True
        )
        providers = {
            name: {"api": api, "base_url": url, "counts_documents": not gateway} for name, api, url in places
        }
        figures = {"input_price": 2, "output_price": 10, "max_output_tokens": 100, "context_window": WINDOW}
        models = {name: {"id": f"{name}:fake", **figures} for name in PROTOCOLS}
        settings |= {"providers": providers, "models": models, "model": "chat", "agents": folder}
        async with testing.serve(*members, **settings) as client:
            yield client

    return serve


@pytest.mark.parametrize("model", PROTOCOLS)
async def test_a_model_gets_images_pdfs_and_text_and_the_log_gets_no_bytes(here, provider, model):
    image = picture()
    files = [contract(), File(image, name="scan.png"), File(TEXT.encode(), name="list.csv")]
    async with here() as client:
        run = await client.start("reader", "Compare them.", files=files, model=model)
        result, events = await run.result(), await all_events(run)
        told = await run.model_call(of_kind(events, "model_requested")[0].sequence)
    sent = json.dumps(provider.requests[0].body, ensure_ascii=False)
    assert (result.final_text, provider.counts) == ("Lease", [])
    assert base64.b64encode(image).decode() in sent and "São Paulo" in sent and "Compare them." in sent
    assert not told.incomplete and '"scan.png", image/png' in told.messages[0].content
    recorded = b"".join(each.SerializeToString() for each in (*events, told))
    assert not any(mark in recorded for mark in (b"%PDF", b"JVBER", b"PNG", b"iVBOR", b"Paulo"))


@pytest.mark.parametrize("model", ["responses", "messages"])
async def test_a_pdf_reserves_the_providers_count_which_is_asked_for_once(here, provider, model):
    provider.script = lambda r: call("update_state", state={}) if len(provider.requests) == 1 else "Done."
    async with here() as client:
        run = await client.start(
            "clerk", files=[contract(pages=5)], model=model, budget=Budget(max_tokens=25_000)
        )
        assert (await run.result()).status == Status.COMPLETED
        bounds = reserved(await all_events(run))
    assert len(provider.counts) == 1
    for bound, request in zip(bounds, provider.requests, strict=True):
        assert 5 * PAGE_TOKENS < request.input_tokens <= bound < 6 * PAGE_TOKENS


@pytest.mark.parametrize(("model", "gateway"), [("chat", False), ("messages", True)])
async def test_without_a_count_to_trust_a_pdf_reserves_the_context_window(here, provider, model, gateway):
    async with here(gateway=gateway) as client:
        options = {"files": [contract()], "model": model}
        run = await client.start("reader", **options, budget=Budget(max_tokens=2 * WINDOW))
        assert (await run.result()).total_usage.input_tokens == provider.ledger[0]
        assert reserved(await all_events(run)) == [WINDOW]
        poor = await client.run("reader", **options, budget=Budget(max_tokens=WINDOW // 2))
        unknown = await client.run(
            "reader", files=[contract()], model="chat:other", budget=Budget(max_tokens=10**6)
        )
    assert (poor.stop_reason, len(provider.requests), provider.counts) == ("token_budget", 1, [])
    assert unknown.error.reason == "UNMETERED" and "context_window" in unknown.error.message


async def test_code_reads_a_pdf_under_a_budget_through_durable_and_the_http_client(here, provider):
    model = OpenAIResponsesModel("fake", provider=OpenAIProvider(base_url=provider.url, api_key="dummy"))
    durable = Agent(model, name="durable", capabilities=[Durable()], model_settings={"max_tokens": 50})

    @agent
    async def both(ctx, prompt):
        async def ask():
            source = {
                "type": "base64",
                "media_type": "application/pdf",
                "data": base64.b64encode(pdf("Deed")).decode(),
            }
            claude = anthropic.AsyncAnthropic(
                base_url=provider.url.removesuffix("/v1"), api_key="dummy", http_client=ctx.http_client()
            )
            said = [{"role": "user", "content": [{"type": "document", "source": source}]}]
            async with claude.messages.stream(model="fake", max_tokens=50, messages=said) as stream:
                return await stream.get_final_text()

        first = await durable.run(["Read it.", BinaryContent(pdf("Will"), media_type="application/pdf")])
        return f"{first.output} {await ctx.step('ask', ask)}"

    async with here(both) as client:
        result = await client.run(both, budget=Budget(max_tokens=3 * PAGE_TOKENS))
    assert (result.final_text, len(provider.counts)) == ("Will Deed", 2)
    assert result.total_usage.input_tokens == provider.ledger[0]


async def test_a_file_that_no_model_could_read_fails_its_run_before_any_request(here, provider):
    causes = [
        (File(pdf()[:200], name="cut.pdf"), "FILE_UNREADABLE", "cut.pdf is a damaged PDF"),
        (contract(user_password="x"), "FILE_UNREADABLE", "Lease.pdf is a PDF that needs a password"),
        (File(bytes(9000), name="large.txt"), "TOO_LARGE", "max_request_file_bytes"),
    ]
    async with here(max_request_file_bytes=8000) as client:
        for file, reason, words in causes:
            error = (await client.run("reader", files=[contract("Fine"), file])).error
            assert (error.reason, words in error.message) == (reason, True), error
    assert provider.requests == []


async def test_a_pdf_past_the_providers_limit_is_refused_in_its_words_and_costs_nothing(here, provider):
    async with here() as client:
        for budget in (None, Budget(max_tokens=10**6)):
            result = await client.run("reader", files=[contract(pages=101)], model="messages", budget=budget)
            assert "100 PDF pages" in result.error.message and result.total_usage.input_tokens == 0


@pytest.mark.parametrize(
    ("data", "media_type", "cause"),
    [
        (b"", "application/pdf", "does not begin with %PDF-"),
        (b"<html>Not found</html>", "application/pdf", "does not begin with %PDF-"),
        (pdf(pages=0), "application/pdf", "lacks pages"),
        (picture()[:60], "image/png", "cannot be read as an image"),
        (picture("TIFF"), "image/tiff", "not PNG, JPEG"),
        (b"PK\3\4\x14\0\0\0", "application/octet-stream", "no image, PDF or text"),
        ("Привет, как дела? Договор аренды".encode("cp1251"), "text/plain", "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_with_its_cause(data, media_type, cause):
    with pytest.raises(Unreadable, match=cause):
        shown(data, media_type, 100)


def test_a_pdf_with_a_hole_in_its_middle_is_damaged():
    whole = picture("PDF")
    start = whole.rindex(b" 0 obj", 0, whole.index(b"/image Do")) - 1
    holed = whole[:start] + bytes(20) + whole[start + 20 :]
    assert shown(whole, "application/pdf", 100).content.data == whole
    with pytest.raises(Unreadable, match="damaged PDF"):
        shown(holed, "application/pdf", 100)


async def test_a_simulated_model_reads_files_under_a_budget(tmp_path):
    (tmp_path / "reader.md").write_text("---\ndescription: Reads.\n---\nRead.")
    files = [File(picture(size=(900, 900)), name="a.png"), File(b"Rent is due.", name="a.txt")]
    async with testing.simulate(agents=tmp_path, model=lambda request: request.prompt) as sim:
        result = await sim.run("reader", files=files, budget=Budget(max_tokens=5000))
    assert "Rent is due." in result.final_text and 1500 < result.usage.input_tokens < 2000


def test_text_reads_the_same_however_it_was_saved():
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"):
        for line_end in ("\n", "\r\n", "\r"):
            text = shown(
                TEXT.replace("\n", line_end).encode(encoding), "application/vnd.ms-excel", 100
            ).content
            assert text == GUESSED * (encoding == "cp1252") + TEXT
    assert shown("Łódź".encode("cp1250"), "text/plain; charset=windows-1250", 100).content == "Łódź"
    for text in ("", "BMW sales rose.", "GIF89a is a format.", "<svg/>"):
        assert shown(text.encode(), "image/svg+xml", 100).content == text


def test_a_file_goes_by_its_bytes_and_a_large_image_is_scaled_down():
    image = shown(picture("JPEG", (400, 200)), "image/png", 100)
    assert (image.content.media_type, image.pixels) == ("image/jpeg", (100, 50))
    assert shown(pdf(), "application/octet-stream", 100).content.media_type == "application/pdf"


async def test_a_pdf_that_opens_without_a_password_is_sent_without_its_encryption(here):
    async with here() as client:
        result = await client.run("reader", files=[contract(user_password="", owner_password="x")])
    assert result.final_text == "Lease"


async def test_later_turns_see_earlier_files_and_go_on_after_a_damaged_one(here, provider):
    async with here() as client:
        turns = [[contract()], [File(b"%PDF-1.4", name="cut.pdf")], [contract("Deed")], []]
        results = [await client.run("reader", "And?", files=files, conversation="deal") for files in turns]
    assert [result.final_text for result in results] == ["Lease", "", "Lease Deed", "Lease Deed"]
    assert "left out, as it is a damaged PDF" in json.dumps(provider.requests[-1].body)


@pytest.mark.parametrize("limit", ["window", "bytes"])
async def test_earlier_files_that_no_longer_fit_give_way_to_a_summary(here, provider, limit):
    provider.window = 3 * PAGE_TOKENS // 2 if limit == "window" else provider.window
    async with here(max_request_file_bytes=len(pdf()) * 3 // 2 if limit == "bytes" else 10**6) as client:
        await client.run("reader", files=[contract()], conversation="deal")
        run = await client.start("reader", files=[contract("Deed")], conversation="deal")
        assert (await run.result()).final_text == "Deed"
        assert len(of_kind(await all_events(run), "summarized")) == 1
    assert "Lease.pdf" in provider.requests[-2].prompt


async def test_a_model_hands_its_files_to_children_without_reading_them(here, provider):
    def script(request):
        if "spawn_agents" not in request.tools:
            return f"It is a {request.pdfs[0]}."
        if request.turn > 1:
            return last_result(request)
        ids = [*re.findall(r"\[file (\w+):", request.prompt), "nonesuch"]
        return call(
            "spawn_agents", agents=[{"agent": "reader", "prompt": "Read.", "files": [i]} for i in ids]
        )

    provider.script = script
    async with here(max_request_file_bytes=len(pdf()) + 50) as client:
        answer = (await client.run("lead", files=[contract(), contract("Deed")])).final_text
    assert (
        re.findall(r"It is a (\w+)", answer) == ["Lease", "Deed"]
        and "no file with the id 'nonesuch'" in answer
    )
    assert sorted(pdf for request in provider.requests for pdf in request.pdfs) == ["Deed", "Lease"]


async def test_a_retry_gives_each_child_the_answer_about_its_own_file(here, provider):
    order = ["Lease", "Deed"]

    @agent
    async def fickle(ctx, prompt):
        by_name = {file.name: file for file in ctx.files}
        results = await ctx.spawn_many([Spec("reader", files=[by_name[f"{name}.pdf"]]) for name in order])
        assert order[0] == "Deed"
        return " ".join(result.final_text for result in results)

    async with here(fickle) as client:
        run = await client.start(fickle, files=list(map(contract, order)))
        assert (await run.result()).status == Status.FAILED
        order.reverse()
        result = await (await run.fork()).result()
    assert (result.final_text, len(provider.requests)) == ("Deed Lease", 2)


@agent
async def fan_out(ctx, model):
    results = await ctx.spawn_many([Spec("reader", files=[file], model=model) for file in ctx.files])
    return " ".join(result.final_text for result in results)


async def test_calls_take_turns_for_a_tight_budget_and_count_once_each(here, provider, monkeypatch):
    names, loads, load = [f"Deed{n}" for n in range(6)], [], FileLoader.load
    monkeypatch.setattr(FileLoader, "load", lambda *args: loads.append(1) or load(*args))

    def script(request):  # None is billed, so all fit in the end, but never two at once.
        request.pdf_tokens = 0
        return request.pdfs[0]

    provider.script = script
    async with here(fan_out) as client:
        files = [contract(name, pages=5) for name in names]
        result = await client.run(
            fan_out, "responses", files=files, budget=Budget(max_tokens=8 * PAGE_TOKENS)
        )
    assert (result.final_text.split(), len(provider.counts)) == (names, 6)
    assert 6 < len(loads) <= 12 and not result.total_usage.estimated


async def test_a_call_that_waits_for_a_person_leaves_its_room_in_memory_to_others(here, provider):
    async with here(max_request_file_bytes=len(pdf()) + 50) as client:
        budget = Budget(max_tokens=100, ask=True)
        waiting = [await client.start("reader", files=[contract()], budget=budget) for _ in range(3)]

        async def all_ask():
            questions = [each async for each in client.list_questions()]
            return len(questions) == 3 and questions

        questions = await eventually(all_ask)
        assert (await client.run("reader", files=[contract("Deed")])).final_text == "Deed"
        for question in questions:
            await client.answer(question.question_id, {"max_tokens": 2 * WINDOW})
        assert [(await run.result()).final_text for run in waiting] == ["Lease"] * 3


async def test_only_so_many_bytes_of_files_are_on_their_way_at_once(here, provider):
    pair, at_work, seen = threading.Barrier(2, timeout=20), set(), []

    def script(request):
        at_work.add(name := request.pdfs[0])
        pair.wait()
        seen.append(len(at_work))
        pair.wait()
        at_work.remove(name)
        return Reply(name)

    provider.script = script
    async with here(fan_out, max_request_file_bytes=len(pdf()) + 50) as client:
        result = await client.run(fan_out, "chat", files=[contract(f"Deed{n}") for n in range(8)])
    assert (len(result.final_text.split()), max(seen)) == (8, 2)


async def test_a_run_waits_while_its_files_cannot_be_reached(here, provider, tmp_path, monkeypatch):
    (blobs := tmp_path / "blobs").mkdir()
    tries, load = [], FileLoader.load
    monkeypatch.setattr(FileLoader, "load", lambda *args: tries.append(1) or load(*args))
    async with here(blobs=str(blobs)) as client:
        file = await client.upload_file(contract())
        blobs.rename(tmp_path / "away")
        run = await client.start("reader", files=[file])
        await eventually(lambda: len(tries) > 1)
        assert (await client.run("reader")).final_text == "No PDF."
        (tmp_path / "away").rename(blobs)
        assert (await asyncio.wait_for(run.result(), 20)).final_text == "Lease"
