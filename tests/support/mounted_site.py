"""An app that mounts the dashboard under a path, with agents that write all that the dashboard can show."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from hashlib import sha256
from types import SimpleNamespace

import uvicorn
from starlette.applications import Starlette

import runtree
from runtree import File, agent
from tests.support import sandbox

PATH = "/tools/runtree"
TOKEN = "rt_ann"
SCOPES = ["read", "write", "approve", "admin"]
TEAM = """
start: draft
states:
  draft: {agent: say, prompt: "{{ input }}", max_visits: 3, next: review, on_error: dropped}
  review:
    ask: Good enough?
    next:
      - {if: "review == 'yes'", to: published}
      - to: draft
  published: {end: "{{ draft }}"}
  dropped: {end: Nothing was written.}
"""


@agent
async def say(ctx, prompt):
    return prompt


@agent
async def stream(ctx, prompt):
    ctx.emit(prompt)
    ctx.emit((await ctx.receive()).text)
    return "Done."


@agent
async def keep(ctx, prompt):
    """Has its params as a step's value, as its state and as its result."""
    ctx.update_state(**await ctx.step("copy", dict, ctx.params))
    return ctx.params


@agent
async def spread(ctx, prompt):
    """Puts its prompt wherever an agent can put text."""
    files = [File(prompt.encode(), name=prompt.splitlines()[0] + end) for end in (".html", ".svg")]
    states = [{"name": prompt, "kind": prompt, "agents": [prompt]}]
    graph = {"start": prompt, "states": states, "edges": [{"from": prompt, "to": prompt, "if": prompt}]}
    ctx.update_state(team={"state": prompt, "visits": {prompt: 1}, "graph": graph}, files=files)
    ctx.emit(prompt)
    await ctx.step("copy", str, prompt)
    await ctx.ask(prompt)
    return {prompt: files}


def by_cookie(request):
    return ("acme", "ann", SCOPES) if request.cookies.get("name") == "ann" else None


@contextmanager
def mounted_site(folder, provider):
    """Ann comes with the app's cookie or with a token. `asked` has each path that the app was asked for."""
    settings = sandbox.settings(folder, provider)
    (folder / "agents/blog.team.yaml").write_text(TEAM)
    (folder / "project/stock.py").write_text("def left(stock):\n    return stock > 1\n")
    tokens = [
        {"sha256": sha256(TOKEN.encode()).hexdigest(), "tenant": "acme", "user": "ann", "scopes": SCOPES}
    ]
    settings |= {"db": f"sqlite:///{folder}/runtree.db", "caller": by_cookie, "tokens": tokens}
    app, asked, ready = Starlette(), [], Future()

    async def noting(scope, receive, send):
        asked.append(scope["path"])
        await app(scope, receive, send)

    server = uvicorn.Server(
        uvicorn.Config(noting, lifespan="off", log_config=None, timeout_graceful_shutdown=1)
    )

    async def serve(listener):
        try:
            async with runtree.embed(say, stream, keep, spread, **settings) as client:
                app.mount(PATH, client.asgi)
                ready.set_result(None)
                await server.serve([listener])
        except Exception as error:
            ready.set_exception(error)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=asyncio.run, args=[serve(listener)])
        thread.start()
        try:
            ready.result()
            yield SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}{PATH}", asked=asked)
        finally:
            server.should_exit = True
            thread.join()
