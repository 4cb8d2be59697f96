"""Reads YAML as JSON's values, and notes the line of each. What YAML would silently misread is refused."""

import json
import re
from typing import Any

import yaml

Place = tuple[str | int, ...]  # The keys and indexes that lead to a value.

# Counted with aliases written out, of which a few lines can make billions.
MAX_CHARS, CHARS_PER_VALUE = 500_000, 10
# Only JSON's spellings, so `no`, `on`, `007`, `1:30` and dates stay text.
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
UNQUOTED = re.compile(r"(^|[:,\[-])\s*\{[{%]")
QUOTE_IT = 'put a text that starts with {{ or {% in quotes, as in "{{ input }}"'
ODD_SPACE = re.compile(r"^ *(-|[\w-]+:)?\N{NO-BREAK SPACE}", re.MULTILINE)  # As text from a web page has.
PLAIN_SPACES = "has a no-break space, which YAML takes for a letter: use plain spaces"


class BadYaml(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Document:
    def __init__(self, text: str, all_text: bool = False) -> None:
        self._text, self._all_text, self._chars = text, all_text, 0
        self._lines: dict[Place, int] = {(): 1}
        if len(text) > MAX_CHARS:
            raise BadYaml(1, f"has over {MAX_CHARS:,} characters")
        try:
            root = yaml.compose(text, yaml.BaseLoader)
            self.data = self._value(root, ()) if root else {}
        except yaml.MarkedYAMLError as error:
            raise self._explain(error) from None
        except yaml.reader.ReaderError as error:
            raise BadYaml(text.count("\n", 0, error.position) + 1, "has a control character") from None
        except RecursionError:
            raise BadYaml(1, "is nested too deeply") from None
        except (ValueError, OverflowError):
            raise BadYaml(1, "has a \\U escape that is no character") from None

    def line_of(self, place: Place) -> int:
        """Or that of the nearest thing around it."""
        return next(self._lines[place[:n]] for n in range(len(place), -1, -1) if place[:n] in self._lines)

    def _explain(self, error: yaml.MarkedYAMLError) -> BadYaml:
        marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
        line, lines = marks[0].line, self._text.split("\n")
        if self._text[marks[0].index :].startswith("\t"):
            return BadYaml(line + 1, "has a tab, which YAML does not allow here: use spaces")
        if odd := ODD_SPACE.search(self._text, 0, marks[0].index):
            return BadYaml(self._text.count("\n", 0, odd.start()) + 1, PLAIN_SPACES)
        if UNQUOTED.search("".join(lines[line : line + 1])):
            return BadYaml(line + 1, QUOTE_IT)
        begun = f", {error.context} from line {marks[-1].line + 1}" if marks[-1].line != line else ""
        hint = ": put a text that has `: ` in quotes" if "mapping values" in str(error.problem) else ""
        return BadYaml(line + 1, f"{error.problem}{begun}{hint}")

    def _value(self, node: yaml.Node, place: Place) -> Any:
        line = node.start_mark.line + 1
        self._lines.setdefault(place, line)
        self._chars += CHARS_PER_VALUE + len(node.value)
        if self._chars > MAX_CHARS or len(place) > 50:
            raise BadYaml(line, "is too large or too deep, once its aliases are written out")
        if self._text.startswith("!", node.start_mark.index):
            raise BadYaml(line, "YAML reads ! as a tag: put the text in quotes, and write `not` to negate")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*place, n)) for n, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        assert isinstance(node, yaml.ScalarNode)
        text = _whole_characters(node)
        if node.style == "|":  # A mistake in a template is then named by its own line.
            self._lines |= {(*place, n): line + n for n in range(1, text.count("\n") + 2)}
        if node.style:
            return text
        if " " in text and re.match(r" +#\S", self._text[node.end_mark.index : node.end_mark.index + 80]):
            raise BadYaml(node.end_mark.line + 1, "YAML cuts this text at its #: put it in quotes")
        if self._all_text:
            return text
        return json.loads(text) if NUMBER.fullmatch(text) else WORDS.get(text.lower(), text)

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise BadYaml(line, QUOTE_IT)
            if ODD_SPACE.match(key.value):
                raise BadYaml(line, PLAIN_SPACES)
            if (name := _whole_characters(key)) in found:
                raise BadYaml(line, f"{name!r} is already given on line {self._lines[*place, name]}")
            self._chars += len(name)
            self._lines[*place, name] = line
            found[name] = self._value(value, (*place, name))
        merged = found.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise BadYaml(self._lines[*place, "<<"], "<< takes the alias of a mapping")
            found = defaults | found
        return found


def _whole_characters(node: yaml.ScalarNode) -> str:
    """JSON escapes an emoji as two halves, which PyYAML leaves apart."""
    try:
        return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))
    except UnicodeError:
        raise BadYaml(node.start_mark.line + 1, "has an escape that is only half of a character") from None
