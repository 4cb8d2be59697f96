"""What Anthropic and OpenAI take of PDFs and images, and how they count them, for the loopback provider."""

import base64
import io

import PIL.Image
import pypdf

PAGE_TOKENS, CLAUDE_PAGES = 2000, 100
CLAUDE_REQUEST_BYTES, CLAUDE_IMAGE_BYTES, CLAUDE_EDGE = 32_000_000, 5 * 2**20, 8000
INLINE = "data:application/pdf;base64,"
# The fields that each endpoint for counting takes, and its count as a share of the bill.
COUNTING = {
    "/v1/messages/count_tokens": ("model messages system tools tool_choice thinking output_config", 0.98),
    "/v1/responses/input_tokens": (
        "model input instructions tools tool_choice parallel_tool_calls reasoning text truncation",
        1,
    ),
}


class Refused(Exception):
    pass


def pdf(subject="A contract.", pages=1, **encryption):
    writer = pypdf.PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(600, 800)
    writer.add_metadata({"/Subject": subject})
    if encryption:
        writer.encrypt(**encryption, algorithm="AES-128")
    writer.write(written := io.BytesIO())
    return written.getvalue()


def take(body):
    """The subject of each PDF, and the tokens of them all. Their bytes leave the body, which is kept."""
    subjects, pages, is_claude = [], 0, False
    for message in body.get("messages") or body["input"]:
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if part["type"] == "image":
                _check_image(part["source"])
            elif reader := _read(part):
                subjects.append(reader.metadata.subject)
                pages, is_claude = pages + len(reader.pages), part["type"] == "document"
    if is_claude and pages > CLAUDE_PAGES:
        raise Refused(f"A maximum of {CLAUDE_PAGES} PDF pages may be provided.")
    return subjects, pages * PAGE_TOKENS


def _read(part):
    if part["type"] == "document" and part["source"]["type"] == "base64":
        data, part["source"]["data"] = part["source"]["data"], ""
    elif "file_data" in (file := part.get("file", part)):
        if not (file.get("filename") and file["file_data"].startswith(INLINE)):
            raise Refused("Expected a filename, and a base64-encoded data URL of a PDF.")
        data, file["file_data"] = file["file_data"].removeprefix(INLINE), ""
    else:
        return None
    try:
        reader = pypdf.PdfReader(io.BytesIO(base64.b64decode(data)), strict=True)
    except pypdf.errors.PyPdfError:
        raise Refused("The PDF specified was not valid.") from None
    if reader.is_encrypted:
        raise Refused("The PDF specified is password protected.")
    return reader


def _check_image(source):
    if source["type"] == "base64":
        image = PIL.Image.open(io.BytesIO(base64.b64decode(source["data"])))
        if len(source["data"]) > CLAUDE_IMAGE_BYTES or max(image.size) > CLAUDE_EDGE:
            raise Refused("The image is too large.")
        if image.get_format_mimetype() != source["media_type"]:
            raise Refused("Image does not match the provided media type.")
