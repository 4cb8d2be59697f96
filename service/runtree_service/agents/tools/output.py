"""What a tool gives, as text for the model and the images that go with it."""

import re
from dataclasses import dataclass
from typing import Any

import pydantic_core

from runtree.values.files import File

IMAGE_FILE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", re.DOTALL)


@dataclass(frozen=True)
class Illustrated:
    """Text with image files, which are yet to be checked. The text has a mark where each one stood."""

    text: str
    images: list[bytes]


@dataclass(frozen=True)
class InSandbox:
    """Text, with the version of the tree's files that the call leaves, and the paths that it changed."""

    text: str
    workspace_id: str
    changed_paths: list[str]
    is_error: bool = False


Output = str | Illustrated | InSandbox


def marked(image: bytes, images: list[bytes]) -> str:
    """Adds an image to the list, and gives its mark."""
    images.append(image)
    return f"[image {len(images)}]"


def from_value(value: Any) -> Output:
    images: list[bytes] = []
    value = _with_marks(value, images)
    text = value if isinstance(value, str) else pydantic_core.to_json(value, fallback=str).decode()
    return Illustrated(text, images) if images else text


def _with_marks(value: Any, images: list[bytes]) -> Any:
    if isinstance(value, dict):
        return {key: _with_marks(item, images) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_marks(item, images) for item in value]
    if isinstance(value, File):
        return value.to_json()
    data = getattr(value, "data", value)  # Where pydantic-ai's BinaryContent and MCP's Image hold it.
    return (
        marked(bytes(data), images)
        if isinstance(data, bytes | bytearray) and IMAGE_FILE.match(data)
        else value
    )
