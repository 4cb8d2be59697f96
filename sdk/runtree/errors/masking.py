"""Takes credentials out of errors before they are recorded or logged.

The TypeScript SDK's masking.ts is its twin. tests/support/masking.json holds both to the same results.
"""

import functools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from runtree.errors.secrets import MASK, known_secrets

# A shorter value is likely to be a placeholder, and masking it would garble ordinary words.
MIN_SECRET_CHARS = 12
SECRET_VARIABLES = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD", "PGPASSWORD")

# Each repeat is bounded or consumes what it scans, so that hostile text takes linear time.
QUOTE = r"""\\{0,7}["'`]"""  # Each repr or JSON string around it adds backslashes.
CREDENTIAL = "(?:authorization|api-key|x_api_key)"
HEADER = f"(?:{CREDENTIAL}|cookie)"
IS = rf"(?:{QUOTE}\]?)? ?(?:=>|[:=])"
PAIRED = rf"{QUOTE},(?:\s{{0,40}}(?:{QUOTE})?value(?:{QUOTE})?[:=])?"
# What follows such a name in an ordinary message: "authorization: not granted", ["Cookie", "Accept"].
WORD = r"""[a-z]{1,15}[.,;:)]?(?:[\s"'\\]|$)"""
PROSE = f"(?!(?:bearer|basic|token|digest|negotiate|ntlm|apikey|key|bot) )[a-z]{{1,15}} {WORD}"
OTHER_HEADER = rf"(?=accept|content-|user-agent|host|origin|x-|{HEADER})(?:[a-z]{{1,15}}-){{0,4}}{WORD}"
NO_VALUE = rf"\s|(?:\[\s{{0,40}})?[bfru]?{QUOTE}|(?:none|null|undefined|bearer token)(?![\w.~+/=-])"


def _quoted(before: str, unless: str = r"\2") -> str:
    return rf"({before}\s{{0,40}}[bfru]?({QUOTE}))(?!\2|{unless})(?:.*?(?<!\\)(?=\2)|.*)"


def _bare(name: str, unless: str) -> str:
    """The value ends with its line, or with the string that it stands in."""
    return (
        rf"((?:(?<![a-z])|(?<=\\[rn])){name}(?::(?!:)|=(?![=>]))[ \t]{{0,40}})(?!{NO_VALUE}|{unless})"
        r"""(?:=\\{0,7}"[^"\r\n]*"|[^\r\n"'`\\=]+|=|\\(?![rn"'\\])){1,9999}"""
    )


# All of a match but its first group is masked.
PATTERNS = [
    _quoted(CREDENTIAL + IS),
    _quoted(rf"""["'][\w-]{{0,20}}{CREDENTIAL}{PAIRED}""", OTHER_HEADER),
    _quoted(f"cookie(?:{IS}|{PAIRED})", f"{WORD}|{OTHER_HEADER}"),
    rf"({HEADER}{IS} ?\[\s{{0,40}}b?({QUOTE}))(?:[^\]]*(?<!\\)(?=\2\s{{0,40}}\])|[^\]]*)",
    _bare(CREDENTIAL, PROSE),
    _bare("cookie", WORD),
    r"(\bbearer )[\w.~+/-]{16}[\w.~+/=-]*",
    _quoted("password ?="),
    _quoted(f"password(?:{QUOTE})? ?:", PROSE),
    rf"((?:password|;pwd)(?:=(?![=>])| = ))(?!{NO_VALUE})"
    r"""(?:[^\s"'),&\\]+|\\ |&(?!\w{1,40}=)|["'),\\](?![\s"'),:\]}]|$)){1,9999}""",
    # People leave @ and / unescaped in a URL's password. Digits before a slash are a port.
    r"""(://[^\s:/"\[]*:)(?:[^\s/"]+|(?!\d+/)(?:(?!://)[^\s@"]){1,999})(?=@)""",
    r"(://)[\w-]{20}[\w-]*(?=@[\w.-]*(?![\w.@:-]))",  # A token in place of the user.
]
CLUES = ("authorization", "api-key", "x_api_key", "cookie", "bearer ", "password", ";pwd", "@")
# These read a name and its value, with a line break between them.
SECRET_FIELD = rf"[\w-]{{0,40}}(?:{CREDENTIAL}\n|cookie\n(?!{WORD})|password\n(?!{PROSE}))."
SECRET_PAIR = rf"[\w-]{{0,20}}(?:{CREDENTIAL}\n|cookie\n(?!{WORD}))(?!{OTHER_HEADER})."


def masked(text: str) -> str:
    """Call it before `text` is cut, since a part of a secret is not recognised."""
    if of_run := known_secrets.get(None):
        text = of_run.masked(text)
    if len(text) >= MIN_SECRET_CHARS:
        text = without(secrets_among(os.environ), text)
    lowered = text.lower()
    if any(clue in lowered for clue in CLUES):
        for pattern in PATTERNS:
            text = _compiled(pattern).sub(rf"\1{MASK}", text)
    return text


def masked_data(data: Any, name: str = "") -> Any:
    """The same for JSON data, which is the value of the attribute or key `name`."""
    if isinstance(data, str):
        return MASK if _reads_as(SECRET_FIELD, name, data) else masked(data)
    if isinstance(data, dict):
        is_header = _reads_as(SECRET_PAIR, data.get("name"), data.get("value"))
        return {
            masked(key): MASK if is_header and key == "value" else masked_data(item, key)
            for key, item in data.items()
        }
    if isinstance(data, list | tuple):
        return [
            MASK if _reads_as(SECRET_PAIR, before, item) else masked_data(item, name)
            for before, item in zip([None, *data], data, strict=False)
        ]
    return data


def secrets_among(variables: Mapping[str, str]) -> list[str]:
    values = (variables.get(name, "") for name in variables if name.upper().endswith(SECRET_VARIABLES))
    return [value.strip() for value in values if len(value) >= MIN_SECRET_CHARS and value.strip()]


def without(secrets: Iterable[str], text: str, mark: str = MASK) -> str:
    """Replaces each secret, also where it is escaped or percent-encoded."""
    for secret in sorted(secrets, key=len, reverse=True):  # One may contain another.
        text = _spellings(secret).sub(mark, text)
    return text


def _reads_as(pattern: str, name: object, value: object) -> bool:
    are_texts = isinstance(name, str) and isinstance(value, str)
    return are_texts and bool(_compiled(pattern).match(f"{name}\n{value}"))


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.ASCII)


@functools.lru_cache(maxsize=1024)
def _spellings(secret: str) -> re.Pattern[str]:
    return re.compile(
        "".join(char if char.isascii() and char.isalnum() else _escapes(char) for char in secret)
    )


def _escapes(char: str) -> str:
    utf8 = [f"{byte:02x}" for byte in char.encode(errors="surrogateescape")]
    utf16 = char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    slash = r"\\{1,4}"
    forms = [
        "".join(f"%(?:25)?{byte}" for byte in utf8),
        "".join(f"{slash}x{byte}" for byte in utf8),
        "".join(f"{slash}u{unit}" for unit in utf16),
        {"\n": f"{slash}n", "\r": f"{slash}r", "\t": f"{slash}t", " ": r"\+"}.get(char, ""),
        rf"\\{{0,7}}{re.escape(char)}",
    ]
    return f"(?i:{'|'.join(filter(None, forms))})"
