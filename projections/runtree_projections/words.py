"""What counts as a word. It is decided here and in no database, so that both find the same."""

import json
import re
import unicodedata

# Of one value, only so many bytes are searched.
VALUE_BYTES = 128 * 1024

# These scripts put no spaces between words, so each character is one: Thai, Lao, Burmese, Khmer and CJK.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
)
_VOWEL_SIGNS = "".join(c for c in map(chr, range(0x900, 0x1800)) if unicodedata.category(c)[0] == "M")
# A longer word goes on as the next one, since indexes limit the length of theirs.
_WORD = re.compile(rf"(?:[^\W_{_UNSPACED}]|[{_VOWEL_SIGNS}]){{1,64}}|[^\W_]")
_ASCII_WORD = re.compile("[a-z0-9]{1,64}")
# Accents, the optional vowels of Hebrew and Arabic, and what is invisible inside a word.
_IGNORED = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0652\u00ad\u200c\u200d]")
_STROKED = str.maketrans("\u00f8\u0142\u0111\u0131", "oldi")  # Unicode does not take these apart.
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')


def of(text: str) -> str:
    """Its words, in lower case and without accents, with one space between them."""
    if text.isascii():
        return " ".join(_ASCII_WORD.findall(text.lower()))
    bare = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_STROKED)
    return " ".join(_WORD.findall(unicodedata.normalize("NFC", bare)))


def phrases(search: str) -> list[str]:
    """What a run must have, each as a row of words. Only white space parts one from the next."""
    return list(dict.fromkeys(filter(None, map(of, search.split()))))


def unescaped(json_text: str) -> str:
    """It may have been cut short, so it is not parsed."""
    return _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), json_text)
