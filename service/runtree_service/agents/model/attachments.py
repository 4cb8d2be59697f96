"""A run's files in its transcript. There each is one line, and only a request on its way has the bytes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pydantic_ai import messages as m

from runtree.v1.file_pb2 import File
from runtree.values import file_ids

# Keys of a message's metadata, which goes to no provider.
FILES, WORDS = "runtree_files", "runtree_words"
ID_CHARS = 8
# In place of an image's or a PDF's bytes, which say nothing of its tokens.
GUESSED_BYTES = 6000

Content = str | m.BinaryContent


def prompt(words: str, files: Sequence[File]) -> m.ModelRequest:
    part = m.UserPromptPart("\n\n".join([*map(label, files), words]))
    return m.ModelRequest([part], metadata={FILES: list(files), WORDS: words} if files else None)


def short_id(file: File) -> str:
    return file.file_id.removeprefix(file_ids.PREFIX)[:ID_CHARS]


def label(file: File) -> str:
    name = json.dumps(file.name, ensure_ascii=False)
    return f"[file {short_id(file)}: {name}, {file.media_type}, {file.size:,} bytes]"


def of(messages: Sequence[m.ModelMessage]) -> list[File]:
    return [file for message in messages for file in (message.metadata or {}).get(FILES, ())]


def total_bytes(messages: Sequence[m.ModelMessage]) -> int:
    return sum(file.size for file in of(messages))


def is_opaque(file: File) -> bool:
    return file.media_type.startswith(("image/", "application/pdf"))


def size(messages: Sequence[m.ModelMessage]) -> int:
    """Roughly how many bytes of text they come to."""
    return sum(GUESSED_BYTES if is_opaque(file) else file.size for file in of(messages))


def only_listed(messages: Sequence[m.ModelMessage]) -> list[m.ModelMessage]:
    return [replace(message, metadata=None) if of([message]) else message for message in messages]


def filled(messages: Sequence[m.ModelMessage], contents: Mapping[str, Content]) -> list[m.ModelMessage]:
    """`contents` are by the files' ids."""

    def pieces(message: m.ModelMessage) -> Iterator[Content]:
        for file in of([message]):
            if isinstance(content := contents[file.file_id], str):
                yield f"{label(file)}\n{content}\n[end of file {short_id(file)}]"
            else:
                yield from (label(file), content)
        if (words := (message.metadata or {})[WORDS]).strip():
            yield words

    def whole(message: m.ModelMessage) -> m.ModelMessage:
        found = list(pieces(message))
        texts = [
            piece for piece in found if isinstance(piece, str)
        ]  # Some servers take nothing but a string.
        return m.ModelRequest([m.UserPromptPart("\n\n".join(texts) if texts == found else found)])

    return [whole(message) if of([message]) else message for message in messages]
