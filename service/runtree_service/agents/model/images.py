"""Tools' images: made fit for any provider, and counted in a request."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import PIL.Image
import PIL.ImageOps
from pydantic_ai import messages as m

from runtree.v1.event_pb2 import Image
from runtree_service.settings import Settings

EVERYWHERE = ("PNG", "JPEG", "WEBP", "GIF")  # What all providers take.
READABLE = (*EVERYWHERE, "BMP")
UNREADABLE = "it is not PNG, JPEG, WebP, GIF or BMP"
# Tokens. OpenAI's dearest rate for a patch of 32 by 32 pixels is 2.46, and Anthropic's comes to 1.31.
# The least covers models that count tiles, or charge one price for any image.
PER_PATCH, AT_LEAST, FRAMING = 2.5, 1600, 256
# gpt-4o-mini counts 33 times as many as gpt-4o: a base, and up to eight tiles of 512 by 512.
MINI, MINI_BASE, MINI_PER_TILE = "gpt-4o-mini", 2833, 5667
# How servers refuse a request for its images.
REFUSED = re.compile(
    r"image|multi-?modal|\bvision|content must be a string|after role 'tool'|roles must alternate",
    re.IGNORECASE,
)
UNSEEN = "\n[the images are left out: the model's provider refused them]"


def fit(files: Sequence[bytes], settings: Settings) -> tuple[list[Image], str]:
    """The images to record, and notes on those that were changed or left out. It blocks."""
    kept, images, notes = files[: settings.max_result_images], [], ""
    for number, file in enumerate(kept, 1):
        try:
            image, (width, height) = fitted(
                file, settings.max_image_edge, settings.max_turn_bytes // len(kept)
            )
        except Exception as error:  # On a damaged file, Pillow raises whatever comes.
            why = UNREADABLE if isinstance(error, PIL.UnidentifiedImageError) else error
            notes += f"\n[image {number} is left out: {why}]"
            continue
        images.append(image)
        if (image.width, image.height) != (width, height):
            notes += f"\n[image {number} is scaled from {width}x{height} to {image.width}x{image.height}]"
    if len(files) > len(kept):
        notes += f"\n[images after the first {len(kept)} are left out]"
    return images, notes


def fitted(file: bytes, edge: int, room: int) -> tuple[Image, tuple[int, int]]:
    """Also gives its size before. It is always decoded: a damaged image would fail every later request."""
    opened = PIL.Image.open(io.BytesIO(file), formats=READABLE)
    if opened.width * opened.height > (PIL.Image.MAX_IMAGE_PIXELS or math.inf):
        raise ValueError("it has too many pixels")
    opened.load()
    is_plain = opened.format in EVERYWHERE and not getattr(opened, "is_animated", False)
    if is_plain and max(opened.size) <= edge and len(file) <= room:
        return _image(file, str(opened.format), opened), opened.size
    picture = PIL.ImageOps.exif_transpose(opened).convert("RGBA")
    before = picture.size
    while edge >= 16:
        picture.thumbnail((edge, edge))
        flat = PIL.Image.new("RGB", picture.size, "white")
        flat.paste(picture, mask=picture)
        for kind in ("JPEG",) if opened.format == "JPEG" else ("PNG", "JPEG"):
            flat.save(saved := io.BytesIO(), kind)
            if saved.tell() <= room:
                return _image(saved.getvalue(), kind, flat), before
        edge = max(picture.size) * 2 // 3
    raise ValueError("it does not fit in a tool's result")


def _image(file: bytes, kind: str, picture: PIL.Image.Image) -> Image:
    return Image(media_type=f"image/{kind.lower()}", data=file, width=picture.width, height=picture.height)


def tool_return(call: m.ToolCallPart, text: str, images: Sequence[Image]) -> m.ToolReturnPart:
    files = [m.BinaryContent(image.data, media_type=image.media_type) for image in images]
    sizes = [(image.width, image.height) for image in images]  # Metadata goes to no provider.
    return m.ToolReturnPart(
        call.tool_name, [text, *files] if files else text, call.tool_call_id, metadata=sizes or None
    )


def without(messages: Sequence[m.ModelMessage], note: str = "") -> list[m.ModelMessage]:
    def bare(part: m.ModelRequestPart) -> m.ModelRequestPart:
        if isinstance(part, m.ToolReturnPart) and part.metadata:
            return m.ToolReturnPart(part.tool_name, f"{part.content_items()[0]}{note}", part.tool_call_id)
        return part

    return [
        replace(message, parts=[*map(bare, message.parts)])
        if isinstance(message, m.ModelRequest)
        else message
        for message in messages
    ]


def tokens(messages: Sequence[m.ModelMessage], model: str) -> int:
    """The most that the model counts for their images."""
    return sum(_tokens(model, *size) + FRAMING for part in _illustrated(messages) for size in part.metadata)


def dearest(messages: Sequence[m.ModelMessage], model: str) -> int:
    """The most that it counts for any one of them."""
    return dearest_of((size for part in _illustrated(messages) for size in part.metadata), model)


def dearest_of(sizes: Iterable[tuple[int, int]], model: str) -> int:
    return max((_tokens(model, *size) + FRAMING for size in sizes), default=0)


def _tokens(model: str, width: int, height: int) -> int:
    if MINI in model:
        return MINI_BASE + MINI_PER_TILE * min(math.ceil(width / 512) * math.ceil(height / 512), 8)
    return max(math.ceil(PER_PATCH * math.ceil(width / 32) * math.ceil(height / 32)), AT_LEAST)


def load(messages: Sequence[m.ModelMessage], settings: Settings) -> float:
    """How much of what one request may carry their images take up, where 1 is all."""
    files = [file for part in _illustrated(messages) for file in part.files]
    size = sum(len(file.data) for file in files if isinstance(file, m.BinaryContent))
    return max(len(files) / settings.max_request_images, size / settings.max_request_image_bytes)


def _illustrated(messages: Sequence[m.ModelMessage]) -> Iterator[m.ToolReturnPart]:
    parts = (part for message in messages for part in message.parts)
    return (part for part in parts if isinstance(part, m.ToolReturnPart) and part.metadata)
