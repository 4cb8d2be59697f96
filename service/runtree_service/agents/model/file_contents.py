"""Makes a file fit for any provider, or says why no model could read it. It goes by the bytes, and blocks."""

import io
from email.message import Message
from typing import NamedTuple

import PIL.Image
import pypdf
from charset_normalizer import from_bytes
from pydantic_ai.messages import BinaryContent

from runtree_service.agents.model import images
from runtree_service.agents.model.attachments import Content

PDF, PDF_MARK = "application/pdf", b"%PDF-"
MAX_IMAGE_BYTES = 3_500_000  # Anthropic takes 5 MB of base64.
WINDOWS = "cp1252"
GUESSED = "[It is not Unicode, and was read as Windows-1252.]\n"
OTHER_KIND = "is no image, PDF or text. If it is text, save it as UTF-8, or give its media type a charset"


class Unreadable(Exception):
    """Its words follow the file's name."""


class Shown(NamedTuple):
    content: Content
    pixels: tuple[int, int] | None = None


def shown(data: bytes, media_type: str, edge: int) -> Shown:
    header = Message()
    header["content-type"] = media_type
    kind = header.get_content_type()
    if data.startswith(PDF_MARK) or (kind == PDF and PDF_MARK in data[:1024]):
        return Shown(BinaryContent(_pdf(data), media_type=PDF))
    try:
        image, _ = images.fitted(data, edge, MAX_IMAGE_BYTES)
        return Shown(BinaryContent(image.data, media_type=image.media_type), (image.width, image.height))
    except Exception as error:  # On a damaged file, Pillow raises whatever comes.
        if kind.startswith("image/") and not kind.endswith("+xml"):
            why = images.UNREADABLE if isinstance(error, PIL.UnidentifiedImageError) else error
            raise Unreadable(f"cannot be read as an image: {why}") from None
    if kind == PDF:
        raise Unreadable("is a damaged PDF, or no PDF at all: it does not begin with %PDF-")
    return Shown(_text(data, header.get_content_charset()))


def _pdf(data: bytes) -> bytes:
    try:  # A reader is a cycle, which would keep the bytes until Python next collects.
        with io.BytesIO(data) as stream, pypdf.PdfReader(stream) as reader:
            if reader.is_encrypted and not reader.decrypt(""):
                raise Unreadable("is a PDF that needs a password: save a copy without one")
            if not reader.pages or any(_has_lost_its_contents(page) for page in reader.pages):
                raise ValueError("it lacks pages")
            if reader.is_encrypted:  # Any viewer opens this one without a password, but providers do not.
                pypdf.PdfWriter(clone_from=reader).write(plain := io.BytesIO())
                return plain.getvalue()
    except Unreadable:
        raise
    except Exception as error:  # So does pypdf.
        raise Unreadable(f"is a damaged PDF ({error!s:.200}): save or download it again") from None
    return data


def _has_lost_its_contents(page: pypdf.PageObject) -> bool:
    return "/Contents" in page and page["/Contents"] is None


def _text(data: bytes, charset: str | None) -> str:
    found = from_bytes(
        data, cp_isolation=[charset] if charset else ["utf_8", "utf_16", "utf_32", WINDOWS]
    ).best()
    if found is None or "\0" in str(found):
        raise Unreadable(OTHER_KIND)
    text = io.StringIO(str(found), newline=None).read()
    return GUESSED + text if found.encoding == WINDOWS and not (charset or text.isascii()) else text
