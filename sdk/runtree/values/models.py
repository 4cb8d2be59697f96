"""Typed values to and from JSON's types, by pydantic. This is imported only once there is such a value."""

import base64
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, ValidationError
from pydantic_core import (
    PydanticSerializationError,
    PydanticSerializationUnexpectedValue,
    SchemaSerializer,
    SchemaValidator,
    core_schema,
)

from runtree.errors import refusal
from runtree.values.files import KEY, File, Tray, current_tray, revived

# Bytes are written as the text that they spell in UTF-8. Any others become a data URL.
BINARY = "data:;base64,"
SECRETS = (Secret, SecretStr, SecretBytes)
MASK = "*" * 10  # What pydantic writes for a secret.
HIDDEN = "a secret would arrive as asterisks: pass its name, and look it up where it is used"


class Codec:
    """For one annotation. It writes each field under the name that it is read by, and any bytes."""

    def __init__(self, schema: Any) -> None:
        schema = _rewritten(schema, binary=True)
        # Otherwise a model's own validator and serializer would stand in for its rewritten schema.
        self._validator = SchemaValidator(schema, _use_prebuilt=False)
        self._serializer = SchemaSerializer(schema, _use_prebuilt=False)

    def validate(self, value: object, field: str) -> Any:
        with _refusing(field):
            return self._validator.validate_python(value)

    def dump(self, valid: object, field: str) -> Any:
        """What would not load again as it is now is refused, while its maker can be told."""
        with _refusing(field):
            data, sent = self.spell(valid), self.spell(valid, mode="python")
        _compare(sent, data, field, _lost)
        _compare(sent, self.spell(self.load(data, field), mode="python"), field, _changed)
        return data

    def load(self, data: object, field: str) -> Any:
        outer = current_tray.get()
        with _refusing(field), Tray(outer.source if outer else None):  # So that files keep their sources.
            text = json.dumps(data, default=_write_file)  # So that a strict model takes text for a date.
            loaded = self._validator.validate_json(text, by_name=True)
            return _with_files(loaded) if KEY in text else loaded

    def spell(self, valid: object, mode: str = "json", **options: Any) -> Any:
        """Writes it with no check."""
        options.setdefault("fallback", _write_file if mode == "json" else None)
        return self._serializer.to_python(
            valid, mode=mode, by_alias=True, round_trip=True, warnings=False, **options
        )


class Draft:
    """A typed input on its way to a spawn, with the fields that a `default_factory` made, such as an id."""

    def __init__(self, codec: Codec, value: object, field: str) -> None:
        self._codec, self._field = codec, field
        self._valid = codec.validate(value, field)
        self._made = _made(self._valid)
        self.whole = codec.dump(self._valid, field)
        self.given = codec.spell(self._valid, exclude=self._made) if self._made else self.whole

    def adopt(self, whole: Any) -> None:
        """Gives the caller's own object these made fields, so that it goes on with what its child has."""
        self.whole = whole
        _copy_made(self._made, self._codec.load(whole, self._field), self._valid)


def dump_model(model: Any, field: str) -> Any:
    """For a model where nothing is annotated. Its own class can validate what this gives."""
    kind: Any = type(model)
    if not isinstance(model, BaseModel) or kind.model_dump is not BaseModel.model_dump:
        dump, as_json = model.model_dump, {}
    else:
        dump = functools.partial(_serializer(kind).to_python, model, by_alias=True)
        as_json = {"fallback": _write_file}
    with _refusing(field):
        data = dump(mode="json", **as_json)
        _compare(dump(mode="python"), data, field, _lost)
    return data


@functools.lru_cache(maxsize=256)
def _serializer(kind: type[BaseModel]) -> SchemaSerializer:
    kind.model_rebuild()
    return SchemaSerializer(_rewritten(kind.__pydantic_core_schema__, binary=False), _use_prebuilt=False)


def _write_file(value: object) -> dict[str, Any]:
    """For what no annotation describes."""
    if not isinstance(value, File):
        raise PydanticSerializationError(f"Unable to serialize unknown type: {type(value)}")
    return value.to_json()


def _with_files(value: Any) -> Any:
    """Where no annotation has made them, in place but for tuples."""
    if isinstance(value, dict) and isinstance(file := revived(value), File):
        return file
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_with_files, value))
    for key, item in list(_parts(value).items()):
        if isinstance(value, list | dict):
            value[key] = _with_files(item)
        else:
            object.__setattr__(value, key, _with_files(item))  # A frozen one too.
    return value


def _made(value: Any) -> dict[Any, Any]:
    """As pydantic's `exclude` takes them. What can be changed in place may be the caller's own doing."""
    found: dict[Any, Any] = {key: inner for key, item in _parts(value).items() if (inner := _made(item))}
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            item = getattr(value, name, None)
            is_fixed = isinstance(item, Hashable) and not _parts(item)
            if field.default_factory and name not in value.model_fields_set and is_fixed:
                found[name] = True
    return found


def _copy_made(made: dict[Any, Any], source: Any, target: Any) -> None:
    sources, targets = _parts(source), _parts(target)
    for key, inner in made.items():
        if inner is True:
            vars(target)[key] = sources[key]  # A frozen model too.
        else:
            _copy_made(inner, sources[key], targets[key])


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, BaseModel):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _compare(sent: Any, got: Any, field: str, flaw: Callable[[Any, Any], str]) -> None:
    if isinstance(sent, dict) and isinstance(got, dict) and len(sent) == len(got):
        for (key, item), (other_key, other) in zip(sent.items(), got.items(), strict=True):
            _compare(key, other_key, field, flaw)
            _compare(item, got.get(key, other), f"{field}.{key}", flaw)
    elif isinstance(sent, list | tuple) and isinstance(got, list | tuple) and len(sent) == len(got):
        for i, (item, other) in enumerate(zip(sent, got, strict=True)):
            _compare(item, other, f"{field}[{i}]", flaw)
    elif why := flaw(sent, got):
        raise refusal("INVALID_FIELD", why, field)


def _lost(sent: Any, written: Any) -> str:
    """What pydantic writes as something else, without a word."""
    if isinstance(sent, set | frozenset) and isinstance(written, list):
        return next(filter(None, map(_lost, sent, written)), "")
    if isinstance(sent, SECRETS) and written == MASK:
        return HIDDEN
    if isinstance(sent, float) and not math.isfinite(sent) and not isinstance(written, str):
        return f"{sent} is not a JSON number"
    if isinstance(sent, bytes) and sent.startswith(BINARY.encode()) and written == sent.decode("latin-1"):
        return "these bytes travel only where they are annotated"
    return ""


def _changed(sent: Any, loaded: Any) -> str:
    """An object that an annotation has rebuilt is trusted, since it may have no equality."""
    is_comparable = loaded is None or isinstance(loaded, (str, bytes, int, float, list, dict, *SECRETS))
    if not is_comparable or sent == loaded or (isinstance(sent, float) and repr(sent) == repr(loaded)):
        return ""
    if type(sent) is type(loaded):
        return "it would be another value once it is validated again"
    return f"a {type(sent).__name__} would arrive as a {type(loaded).__name__}: annotate it as what it is"


def _rewritten(node: Any, binary: bool) -> Any:
    """A copy of a core schema."""
    if type(node) in (list, tuple):
        return type(node)(_rewritten(item, binary) for item in node)
    if type(node) is not dict:
        return node
    if not isinstance(kind := node.get("type"), str):  # Fields by name, or a union's choices by tag.
        return {key: _rewritten(item, binary) for key, item in node.items()}
    if kind == "bytes" and binary and "serialization" not in node:
        return _any_bytes(node)
    binary = binary and node.get("config", {}).get("ser_json_bytes", "utf8") == "utf8"
    kept = ("default", "expected", "members", "metadata")  # These hold users' values.
    node = {key: item if key in kept else _rewritten(item, binary) for key, item in node.items()}
    if kind in ("model-field", "dataclass-field", "typed-dict-field"):
        node.pop("serialization_alias", None)
        if alias := _plain_alias(node.get("validation_alias")):
            node["serialization_alias"] = alias
    return node


def _plain_alias(alias: Any) -> str | None:
    """An alias is a name, a path, or a list of paths."""
    if not isinstance(alias, list):
        return alias  # type: ignore[no-any-return]
    paths = alias if isinstance(alias[0], list) else [alias]
    return next((path[0] for path in paths if len(path) == 1), None)


def _any_bytes(node: Any) -> Any:
    inner = {key: item for key, item in node.items() if key != "ref"}
    return core_schema.json_or_python_schema(
        core_schema.no_info_before_validator_function(_read_bytes, inner | {"strict": False}),
        inner,
        ref=node.get("ref"),
        serialization=core_schema.plain_serializer_function_ser_schema(_write_bytes, when_used="json"),
    )


def _read_bytes(given: object) -> object:
    if isinstance(given, str) and given.startswith(BINARY):
        return base64.b64decode(given.removeprefix(BINARY), validate=True)
    return given


def _write_bytes(value: object) -> str:
    if not isinstance(value, bytes):  # A union then tries its next choice.
        raise PydanticSerializationUnexpectedValue("expected bytes")
    text = value.decode(errors="ignore")
    is_text = text.encode() == value and not text.startswith(BINARY)
    return text if is_text else BINARY + base64.b64encode(value).decode()


@contextmanager
def _refusing(field: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        raise refusal("SCHEMA_MISMATCH", first["msg"], field + path) from None
    except ValueError as error:  # It could not be written.
        raise refusal("SCHEMA_MISMATCH", str(error), field) from None
