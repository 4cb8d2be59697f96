"""Writes api.md from the protos' comments, and settings.md from the Settings model."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2 as pb

from runtree_service.domain.rules.rules import Limits
from runtree_service.engine.capacity import Capacity
from runtree_service.settings import Settings

DOCS = Path(__file__).resolve().parent
REFERENCE = DOCS / "reference"
PROTOS = DOCS.parent / "protos"
NOTICE = "<!-- Written by docs/generate.py from {}. Edit that, and run `make docs`. -->"

API_INTRO = """\
The package is `runtree.v1`. [Concepts](../start/concepts.md) has the rules and the errors, and
[the grpcurl walk-through](../guides/grpcurl.md) has examples. `Duration`, `Struct`, `Timestamp` and
`Value` are from `google.protobuf`. Of the fields marked with one *oneof*, a message has at most one."""

SETTINGS_INTRO = """\
Flags override variables, which override `runtree.toml` in the current folder, or the file that `--config`
names. Paths in the file are relative to it. In a variable, a list is JSON, and `__` leads into a table.
The keys in its name are read in lower case. An empty variable counts as unset. An unknown key in the file
is an error."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in rows]
    lines = [" | ".join(header), " | ".join(["---"] * len(header)), *lines]
    return "\n".join(f"| {line} |" for line in lines)


def link(name: str) -> str:
    return f"[{name}](#{name.lower().replace('.', '')})"


# The API.

Place = tuple[int, ...]  # Field numbers and indexes that lead from a file's descriptor to a part of it.


class ProtoFile:
    def __init__(self, file: pb.FileDescriptorProto) -> None:
        self._file = file
        self._comments = {tuple(at.path): at.leading_comments for at in file.source_code_info.location}

    def services(self) -> Iterator[str]:
        for service, place, comment in self._parts(self._file, "service"):
            rows = [
                (
                    f"`{rpc.name}`",
                    "stream of " * rpc.client_streaming + type_link(rpc.input_type),
                    "stream of " * rpc.server_streaming + type_link(rpc.output_type),
                    meaning,
                )
                for rpc, _, meaning in self._parts(service, "method", place)
            ]
            yield from (f"## {service.name}", comment, table(["RPC", "Takes", "Returns", "Meaning"], rows))

    def types(self) -> Iterator[str]:
        yield f"## {Path(self._file.name).name}"
        for message, place, comment in self._parts(self._file, "message_type"):
            yield from self._message(message.name, message, place, comment)
        for enum, place, comment in self._parts(self._file, "enum_type"):
            rows = [(f"`{value.name}`", meaning) for value, _, meaning in self._parts(enum, "value", place)]
            yield from (f"### {enum.name}", comment, table(["Value", "Meaning"], rows))

    def _message(self, name: str, message: pb.DescriptorProto, place: Place, comment: str) -> Iterator[str]:
        rows = [
            (f"`{field.name}`", field_type(field, message), meaning)
            for field, _, meaning in self._parts(message, "field", place)
        ]
        yield from (f"### {name}", comment)
        if rows:
            yield table(["Field", "Type", "Meaning"], rows)
        for nested, at, meaning in self._parts(message, "nested_type", place):
            if not nested.options.map_entry:
                yield from self._message(f"{name}.{nested.name}", nested, at, meaning)

    def _parts(self, parent: Any, kind: str, place: Place = ()) -> Iterator[tuple[Any, Place, str]]:
        """A descriptor's parts of one kind, each with its place and its comment."""
        for index, part in enumerate(getattr(parent, kind)):
            at = (*place, parent.DESCRIPTOR.fields_by_name[kind].number, index)
            yield part, at, " ".join(self._comments.get(at, "").split())


def type_link(full_name: str) -> str:
    name = full_name.removeprefix(".runtree.v1.")
    return link(name) if name != full_name else name.rpartition(".")[2]


def field_type(field: pb.FieldDescriptorProto, message: pb.DescriptorProto) -> str:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
            return "map of {} to {}".format(*(field_type(part, entry) for part in entry.field))
    name = type_link(field.type_name) or field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.proto3_optional:
        return f"optional {name}"
    if field.HasField("oneof_index"):
        return f"{name}, *oneof {message.oneof_decl[field.oneof_index].name}*"
    return f"repeated {name}" if field.label == field.LABEL_REPEATED else name


def public_protos() -> Sequence[pb.FileDescriptorProto]:
    """With their comments, which generated code drops. No RPC carries what store.proto holds."""
    sources = sorted(path for path in PROTOS.rglob("*.proto") if path.name != "store.proto")
    with tempfile.NamedTemporaryFile() as out:
        options = [f"-I{PROTOS}", "--include_source_info", f"--descriptor_set_out={out.name}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *sources], check=True)
        return sorted(pb.FileDescriptorSet.FromString(out.read()).file, key=lambda file: file.name)


def api_page() -> Iterator[str]:
    yield from ("# API reference", NOTICE.format("protos/"), API_INTRO)
    files = [ProtoFile(file) for file in public_protos()]
    for file in files:
        yield from file.services()
    for file in files:
        yield from file.types()


# The settings.

Schema = dict[str, Any]
TYPE_WORDS = {"string": "text", "boolean": "true or false", "object": "table of text"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
# For each shape that a table of settings can have: its heading in TOML, and the start of its variables.
SHAPES = {
    "": ("[{}]", "RUNTREE_{}__"),
    "additionalProperties": ("[{}.NAME]", "RUNTREE_{}__NAME__"),
    "items": ("[[{}]]", ""),
}


def values(schema: Schema) -> str:
    schema = schema.get("anyOf", [schema])[0]  # The other choice is None.
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "items" in schema:
        return f"list of {values(schema['items'])}"
    if "$ref" in schema or "$ref" in schema.get("additionalProperties", {}):
        return "table"
    word = "path" if schema.get("format") == "path" else TYPE_WORDS.get(schema["type"], schema["type"])
    # Larger bounds only keep a number within its protobuf field.
    bounds = [f"{sign} {schema[key]:,}" for key, sign in BOUNDS.items() if schema.get(key, 1e9) < 1e9]
    return ", ".join([word, *bounds])


def default(schema: Schema) -> str:
    if "default" not in schema:
        return "required"
    return "unset" if schema["default"] in (None, "") else f"`{json.dumps(schema['default'])}`"


def settings_table(fields: dict[str, Schema], prefix: str) -> str:
    rows = [
        (
            f"`{name}`" + (f"<br>`{prefix}{name.upper()}`" if prefix else ""),
            values(schema),
            default(schema),
            schema.get("description", ""),
        )
        for name, schema in fields.items()
    ]
    return table(["Key and variable" if prefix else "Key", "Values", "Default", "Meaning"], rows)


def settings_page() -> Iterator[str]:
    yield from ("# Settings", NOTICE.format("the Settings model"), SETTINGS_INTRO)
    model = Settings.model_json_schema()
    plain: dict[str, Schema] = model["properties"]
    tables: list[str] = []
    for name, schema in list(plain.items()):
        for shape, (heading, prefix) in SHAPES.items():
            if reference := (schema.get(shape, {}) if shape else schema).get("$ref"):
                fields = model["$defs"][reference.rpartition("/")[2]]["properties"]
                whole = "" if prefix else f" As a variable, the whole list is `RUNTREE_{name.upper()}`."
                tables += [f"## `{heading.format(name)}`", plain.pop(name)["description"] + whole]
                tables.append(settings_table(fields, prefix.format(name.upper())))
    groups = {"Limits": Limits.model_fields, "Capacity": Capacity.model_fields}
    grouped = {title: {name: plain.pop(name) for name in names} for title, names in groups.items()}
    for title, fields in ({"Server": plain} | grouped).items():
        yield from (f"## {title}", settings_table(fields, "RUNTREE_"))
    yield from tables


def pages() -> dict[Path, str]:
    blocks = {"api.md": api_page(), "settings.md": settings_page()}
    return {REFERENCE / name: "\n\n".join(page) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
