"""Files and large values are known by their hash, so equal ones are stored once."""

import hashlib
import re

PREFIX = "file_"
PREFIX_BYTES = PREFIX.encode()
PATTERN = PREFIX + "[0-9a-f]{64}"

_in_bytes = re.compile(PATTERN.encode())


def id_of(data: bytes) -> str:
    return PREFIX + hashlib.sha256(data).hexdigest()


def is_id(text: str) -> bool:
    return bool(re.fullmatch(PATTERN, text))


def named_in(data: bytes) -> set[str]:
    """In JSON or protobuf. Text that only mentions an id counts too, which at worst keeps a file longer."""
    return {found.decode() for found in _in_bytes.findall(data)} if PREFIX_BYTES in data else set()
