"""What counts of a call's arguments: their plain data, written as text that is the same in every process."""

import collections
import dataclasses
import enum
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from google.protobuf.message import Message

from runtree.errors.secrets import KnownSecrets
from runtree.tasks.branches import INSTALLED

PART_BYTES, MAX_PARTS = 4, 16
MAX_LOOKS_DEPTH = 3
NO_LOOKS = bytes(PART_BYTES)
SCALARS = frozenset({type(None), bool, int, float, str, bytes, complex, range, bytearray})
# Modules whose objects are values, with a repr that shows them whole.
VALUE_MODULES = frozenset({"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"})
FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)
STANDARD_LIBRARY = inspect.__file__.removesuffix("inspect.py")

# An argument's name, for messages, and its value.
Named = tuple[str, Any]


class Arguments(NamedTuple):
    """`digest` goes into the call's key. The rest is to tell a person what has changed."""

    digest: bytes
    names: Sequence[str] = ()
    parts: bytes = b""  # A short hash for each name.
    # Of what does not count: other objects, and the order of keys. It shows when calls that differ only in
    # that have changed places.
    looks: bytes = NO_LOOKS
    opaque: bool = False  # The call depends on more than the digest and the looks cover.
    captured: int = 0  # How many of the last names are of its function's closure.


NO_ARGUMENTS = Arguments(b"")


class Transparent:
    """An argument that is no data, and that no outcome depends on."""


class Digester:
    """For one run. Run ids count without the id of their tree, or of the trees that it is a fork of."""

    def __init__(self, tree_ids: Sequence[str], home: dict[str, Any]) -> None:
        self.tree_ids = tree_ids
        self.home = home
        self.deps: Any = None
        self.secrets: KnownSecrets | None = None
        self._at_first: dict[int, tuple[weakref.ref[Any], str]] = {}

    def learn(self, name: str, value: str) -> None:
        """A secret counts by its name. So the log has no hash of it, and it may be replaced."""
        self.secrets = self.secrets or KnownSecrets()
        self.secrets.add(name, value)

    def of_values(self, values: Iterable[Named], unseen: Iterable[Any] = ()) -> Arguments:
        """`unseen` are objects that do not count, whatever they are."""
        describer = _Describer(self, self.home)
        for value in unseen:
            describer.pass_over(value)
        return describer.arguments(values)

    def of_branch(self, parameters: Iterable[Named]) -> bytes:
        return self.of_values(parameters).digest

    def of_step(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        depends_on: Sequence[str] | None = None,
    ) -> Arguments:
        plain = code_of(function)
        describer = _Describer(self, getattr(plain, "__globals__", self.home))
        if depends_on is None:
            describer.look_at(plain)
            return describer.arguments(describer.bound(function, args, kwargs))
        return describer.arguments(_named_ones(function, args, kwargs, depends_on))

    def is_shared(self, function: Callable[..., Any], value: object) -> bool:
        """Whether a value is or holds a module's mutable global."""
        describer = _Describer(self, getattr(code_of(function), "__globals__", self.home))
        describer.arguments([("", value)])
        return describer.met_global

    def at_first(self, value: Any, now: str) -> str:
        """What an object was like when the run first gave it to a call. Steps change it, unless replayed."""
        known = self._at_first.get(id(value))
        if known and known[0]() is value:
            return known[1]
        if type(value).__weakrefoffset__:
            self._at_first[id(value)] = weakref.ref(value), now
        return now


def code_of(function: Any) -> Any:
    """The plain function under partials, methods and decorators."""
    if type(function) is types.FunctionType and not function.__dict__:
        return function
    while inner := (
        function.func
        if isinstance(function, functools.partial)
        else getattr(function, "__func__", None) or getattr(function, "__wrapped__", None)
    ):
        if not isinstance(inner, FUNCTIONS):
            break
        function = inner
    return function


def _named_ones(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]
) -> list[Named]:
    plain: Any = function
    while isinstance(plain, functools.partial):
        plain, args, kwargs = plain.func, (*plain.args, *args), {**plain.keywords, **kwargs}
    if isinstance(plain, types.MethodType):
        plain, args = plain.__func__, (plain.__self__, *args)
    given = inspect.signature(plain).bind(*args, **kwargs)
    given.apply_defaults()
    values = {**dict(_closure(code_of(plain))), **given.arguments}
    return [(name, values.get(name)) for name in sorted(names)]


def _closure(function: Any) -> Iterator[Named]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It has yet to be assigned.
            continue


def _hash(text: str) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


class _Describer:
    """For one call. What does not count is empty text."""

    def __init__(self, digester: Digester, module: dict[str, Any], depth: int = 0) -> None:
        self._depth = depth  # Of objects within objects.
        self.met_global = self._opaque = False
        self._captured: set[str] = set()
        self._digester = digester
        self._module = module
        self._looks: list[str] = []
        self._seen: dict[int, tuple[Any, str]] = {}  # It keeps each object, so that no id is used twice.

    def arguments(self, values: Iterable[Named]) -> Arguments:
        names, hashes = [], []
        for name, value in values:
            try:
                text = self._receiver(value) if name == "self" else self._describe(value)
            except Exception:  # Such as data nested too deeply, or changed by a thread meanwhile.
                text, self._opaque = "", True
            if text:
                names.append(name)
                hashes.append(self._hash(text))
        parts = b"".join([each[:PART_BYTES] for each in hashes[:MAX_PARTS]])
        looks = self._hash(",".join(self._looks))[:PART_BYTES] if self._looks else NO_LOOKS
        captured = len(self._captured.intersection(names)) if len(names) <= MAX_PARTS else 0
        return Arguments(b"".join(hashes), names, parts, looks, self._opaque, captured)

    def look_at(self, function: Any) -> None:
        """Its name does not count, but may be all that tells two calls apart. A lambda has none."""
        if code := getattr(function, "__code__", None):
            self._looks.append(repr(code.co_names) if code.co_name == "<lambda>" else code.co_name)
            self._captured.update(code.co_freevars)

    def pass_over(self, value: Any) -> None:
        if value is not None:
            self._opaque = True
            self._does_not_count(self._digester.at_first(value, self._apart([value])[0]))

    def bound(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Named]:
        """A call's arguments, and the data that its function brings. Its name and body may be edited."""
        if isinstance(function, functools.partial):
            yield from self.bound(function.func, (*function.args, *args), {**function.keywords, **kwargs})
        elif isinstance(function, types.MethodType):
            method = function.__func__
            is_local = "<" in getattr(method, "__qualname__", "")
            yield from self.bound(method if is_local else code_of(method), (function.__self__, *args), kwargs)
        elif isinstance(function, types.FunctionType):
            yield from self._given(code_of(function), args, kwargs)
            if not self._is_code(function):
                yield from self._defaults(function, len(args), kwargs)
                yield from _closure(function)
        else:
            yield from self._given(None, args, kwargs)
            yield "self", function.__self__ if isinstance(function, types.BuiltinFunctionType) else function

    def _given(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Named]:
        """One that is given by name counts as if by position, where it has the next."""
        code, rest = getattr(function, "__code__", None), dict(kwargs)
        names = code.co_varnames[: code.co_argcount] if code else ()
        for n, value in enumerate(args):
            yield names[n] if n < len(names) else f"argument {n + 1}", value
        for name in names[len(args) :]:
            if name not in rest:
                break
            yield name, rest.pop(name)
        for name in sorted(rest):
            yield name, _Keyword(name, rest[name])

    def _defaults(
        self, function: types.FunctionType, given: int, kwargs: Mapping[str, Any]
    ) -> Iterator[Named]:
        """As in `lambda n=n: ...`, these carry data, unless the call gives them."""
        code = function.__code__
        names = code.co_varnames[given : code.co_argcount]
        by_name = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults = {**by_name, **(function.__kwdefaults__ or {})}
        yield from ((name, value) for name, value in defaults.items() if name not in kwargs)

    def _is_code(self, function: types.FunctionType) -> bool:
        """It is made once, with its module, and so brings no data of this call's."""
        name = function.__code__.co_qualname
        return "<" not in name or (not name.endswith("<lambda>") and id(function) in self._globals)

    @functools.cached_property
    def _globals(self) -> dict[int, str]:
        """Those of the agent's and the function's modules, and of the user's modules that they import.

        `deps` and its members are as good as globals.
        """
        own = [self._digester.home, self._module]
        imported = [vars(each) for module in own for each in list(module.values()) if _is_users_module(each)]
        spaces = (*imported, *own, _members(self._digester.deps))
        return {id(value): name for space in spaces for name, value in list(space.items())}

    def _does_not_count(self, looks: str) -> str:
        self._looks.append(looks)
        return ""

    def _apart(self, values: Iterable[Any]) -> tuple[str, bool]:
        """All that can be seen of some values, and whether that is all there is."""
        apart = _Describer(self._digester, self._module, self._depth + 1)
        return ",".join([apart._all(values), *apart._looks]), not apart._opaque

    def _object(self, value: Any) -> str:
        """One that is not plain data."""
        kind = type(value)
        if name := self._globals.get(id(value)):
            return self._does_not_count(name)
        slots = (name for each in kind.__mro__ for name in getattr(each, "__slots__", ()))
        found = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
        is_users = self._depth < MAX_LOOKS_DEPTH and _is_users_module(sys.modules.get(kind.__module__))
        seen, is_whole = self._apart(each for each in found.values() if is_users or type(each) in SCALARS)
        first = self._digester.at_first(value, now := kind.__qualname__ + seen)
        self._opaque |= not (is_users and is_whole and first == now)
        return self._does_not_count(first)

    def _receiver(self, value: Any) -> str:
        """The `self` of a method, which it may well change, as a client counts its requests."""
        text = self._describe(value)
        if not text or type(value).__hash__ is not None or isinstance(value, list | dict | set):
            return text
        self._looks.append(text)
        return self._digester.at_first(value, text)

    def _record(self, value: Any, defaults: Mapping[str, Any]) -> str:
        """A field that has its default is left out, so that one may be added."""
        fields = ((name, getattr(value, name), default) for name, default in defaults.items())
        given = [
            (name, it) for name, it, default in fields if not (type(it) is type(default) and it == default)
        ]
        return type(value).__name__ + self._all(given, ordered=False)

    def _hash(self, text: str) -> bytes:
        if self._digester.secrets:
            text = self._digester.secrets.named(text)
        for tree_id in self._digester.tree_ids:
            text = text.replace(tree_id, "")
        return _hash(text)

    def _all(self, values: Iterable[Any], ordered: bool = True) -> str:
        values = list(values)
        texts = map(repr if SCALARS.issuperset(map(type, values)) else self._describe, values)
        return self._hash(",".join(texts if ordered else sorted(texts))).hex()

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if kind in SCALARS or isinstance(value, enum.Enum) or kind.__module__.split(".")[0] in VALUE_MODULES:
            return repr(value)
        if isinstance(value, Transparent | types.ModuleType):
            return ""
        if (kind.__hash__ is None or value is self._digester.deps) and id(value) in self._globals:
            self.met_global = True
            return self._does_not_count(self._globals[id(value)])
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "")
            self._seen[id(value)] = (value, self._contents(value))
        return self._seen[id(value)][1]

    def _contents(self, value: Any) -> str:
        kind: Any = type(value)
        match value:
            case _Keyword(name, given):
                return (text := self._describe(given)) and f"{name}={text}"
            case list() | tuple() | collections.deque():
                return self._all(value)
            case dict() | types.MappingProxyType():
                if len(value) > 1 and SCALARS.issuperset(map(type, value)):
                    self._looks.append(repr(list(value)))  # It may mean something, or only be that of a set.
                return self._all(value.items(), ordered=False)
            case set() | frozenset():
                return self._all(value, ordered=False)
            case str() | int() | float():
                return repr(value)
            case types.CellType():
                return self._describe(value.cell_contents)
            case Message():
                return f"{kind.__name__}{value.SerializeToString(deterministic=True).hex()}"
            case type():
                return value.__qualname__
            case _ if isinstance(value, FUNCTIONS):
                return self._function(value)
            case _ if name := self._secret_name(value):
                return f"the secret {name}"
            case _ if hasattr(kind, "_as_argument"):
                return self._describe(value._as_argument())
            case _ if dataclasses.is_dataclass(value):
                return self._record(value, {field.name: field.default for field in dataclasses.fields(value)})
            case _ if hasattr(kind, "__attrs_attrs__"):
                return self._record(value, {field.name: field.default for field in kind.__attrs_attrs__})
            case types.SimpleNamespace():
                return self._contents(vars(value))
            case _ if hasattr(kind, "model_fields"):
                defaults = {name: field.default for name, field in kind.model_fields.items()}
                return self._record(value, dict.fromkeys(value.model_extra or (), ...) | defaults)
        return self._object(value)

    def _secret_name(self, value: Any) -> str:
        secrets = self._digester.secrets
        if secrets is None or not hasattr(type(value), "get_secret_value"):
            return ""
        return secrets.names.get(str(value.get_secret_value()).strip(), "")

    def _function(self, function: Any) -> str:
        """One that is handed over as data was chosen from others, so its name counts, unless it is local."""
        name = getattr(code_of(function), "__qualname__", "")
        texts = [self._describe(value) for _, value in self.bound(function, (), {})]
        return ",".join(filter(None, ["" if "<" in name else name, *texts]))


@dataclasses.dataclass(frozen=True, eq=False)
class _Keyword:
    name: str
    value: Any


def _members(deps: Any) -> dict[str, Any]:
    if isinstance(deps, Mapping | list | tuple):
        found = dict(deps if isinstance(deps, Mapping) else enumerate(deps))
    else:
        slots = (name for each in type(deps).__mro__ for name in getattr(each, "__slots__", ()))
        found = {name: getattr(deps, name, None) for name in slots} | getattr(deps, "__dict__", {})
    return {f"deps.{name}": member for name, member in found.items()} | {"deps": deps}


def _is_users_module(value: object) -> bool:
    file = vars(value).get("__file__") if type(value) is types.ModuleType else None
    return bool(file) and not (str(file).startswith(STANDARD_LIBRARY) or INSTALLED.search(str(file)))
