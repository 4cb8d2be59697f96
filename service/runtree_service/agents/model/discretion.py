"""Masks the run's secrets in what a model says. It is shown none, but its provider has the key."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic_ai import messages as m

from runtree.errors.secrets import MaskedStream, known_secrets
from runtree_service.agents.model.think_tags import Write


@contextmanager
def masking(write: Write) -> Iterator[Write]:
    if not (secrets := known_secrets.get()):
        yield write
        return
    stream = MaskedStream(secrets)

    def write_masked(text: str | None) -> None:
        nonlocal stream
        if text is None:
            stream = MaskedStream(secrets)
            write(None)
        else:
            stream.add(text)
            write(stream.take())

    yield write_masked
    write(stream.take(flush=True))


def mask(response: m.ModelResponse) -> None:
    for part in response.parts if (secrets := known_secrets.get()) else ():
        if isinstance(part, m.TextPart | m.ThinkingPart):
            part.content = secrets.masked(part.content)
        elif isinstance(part, m.ToolCallPart) and part.args:
            part.args = secrets.masked(part.args if isinstance(part.args, str) else json.dumps(part.args))
