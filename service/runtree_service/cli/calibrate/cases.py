"""Reads a question's file, and a file of cases with their right answers."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from runtree.errors import SetupError
from runtree_service.agents.decisions.questions import Question, as_text
from runtree_service.agents.front_matter import read_text
from runtree_service.settings import explain
from runtree_service.teams.yaml_lines import BadYaml, Document

COLUMNS = ("data", "answer")
YES_OR_NO = {"true": "yes", "y": "yes", "1": "yes", "false": "no", "n": "no", "0": "no"}
MAX_MISTAKES = 20

Row = tuple[int, dict[str, Any] | str]  # A line, with its fields or its mistake.


class Case(NamedTuple):
    line: int
    data: Any
    answer: int  # Its place among the question's options.


def read_question(path: Path) -> Question:
    """Every value is read as text, so `choices: [yes, no, 007]` is what it seems."""
    try:
        document = Document(read_text(path).expandtabs(2), all_text=True)
        if not isinstance(document.data, dict):
            raise BadYaml(1, "begin with `question:`")
        return Question.model_validate(document.data)
    except BadYaml as error:
        raise SetupError(f"{path}:{error.line}: {error}") from None
    except ValidationError as error:
        line = document.line_of(error.errors()[0]["loc"])
        raise SetupError(f"{path}:{line}: {explain(error, Question).removeprefix(': ')}") from None


def read_cases(path: Path, question: Question) -> list[Case]:
    """Raises one SetupError that names the mistakes."""
    text, cases, mistakes = read_text(path), [], []
    is_json = path.suffix.lower() == ".jsonl" or text.lstrip().startswith(("{", "["))
    for line, fields in _json_rows(text) if is_json else _table_rows(text):
        found = fields if isinstance(fields, str) else _case(line, fields, question)
        if isinstance(found, str):
            mistakes.append(f"{path}:{line}: {found}")
        else:
            cases.append(found)
    if mistakes:
        more = [f"and {len(mistakes) - MAX_MISTAKES:,} more"] * (len(mistakes) > MAX_MISTAKES)
        raise SetupError("\n".join([*mistakes[:MAX_MISTAKES], *more]))
    return cases


def _case(line: int, fields: dict[str, Any], question: Question) -> Case | str:
    data, answer = (each.strip() if isinstance(each, str) else each for each in map(fields.get, COLUMNS))
    for name, value in zip(COLUMNS, (data, answer), strict=True):
        if value in (None, ""):
            return f"it has no `{name}`"
    said, options = as_text(answer).casefold(), [option.strip().casefold() for option in question.options]
    if not question.choices:
        said = said.removesuffix(".0")
        said = said if question.scale else YES_OR_NO.get(said, said)
    if said not in options:
        return f"the answer {as_text(answer)[:100]!r} is none of {', '.join(question.options)[:300]}"
    return Case(line, data, options.index(said))


def _json_rows(text: str) -> Iterator[Row]:
    hint = 'each line must be one JSON object, such as {"data": "…", "answer": "…"}'
    for line, source in enumerate(text.split("\n"), 1):
        if source.strip():
            try:
                fields = json.loads(source)
                json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
            except (ValueError, RecursionError) as error:
                yield line, f"{getattr(error, 'msg', error)}: {hint}"
            else:
                yield line, {_name(k): v for k, v in fields.items()} if isinstance(fields, dict) else hint


def _table_rows(text: str) -> Iterator[Row]:
    """The header tells the separator. Whatever is above it is a title."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = io.StringIO(text).readlines()
    headers = (
        (above, separator, names)
        for above, source in enumerate(lines)
        for separator in ",;\t|"
        if {*COLUMNS} <= {*(names := [*map(_name, next(csv.reader([source], delimiter=separator), []))])}
    )
    above, separator, names = next(headers, (0, "", []))
    if any(names.count(name) != 1 for name in COLUMNS):
        yield above + 1, "the header must have one column named `data`, and one named `answer`"
        return
    reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    line = above + 2
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                yield line, f"it has more cells than the header: quote a text that holds {separator!r}"
            elif "".join(cells).strip() and [*map(_name, cells)] != names:
                yield line, dict(zip(names, cells, strict=False))
            line = above + 2 + reader.line_num
    except csv.Error:
        yield line, 'a quoted cell does not end where it should: inside one, write " as ""'


def _name(key: str) -> str:
    return key.strip().strip('"').casefold()
