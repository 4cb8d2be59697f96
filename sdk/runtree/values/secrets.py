"""A secret as code gets it, and the checks that keep it from being recorded."""

from typing import TYPE_CHECKING, cast

from runtree.errors import refusal
from runtree.errors.secrets import NAME, KnownSecrets

if TYPE_CHECKING:
    from pydantic import SecretStr


class _Secret:
    """What there is of a SecretStr where the SDK is installed without pydantic."""

    def __init__(self, value: str) -> None:
        self._value = value

    def get_secret_value(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return "*" * 10


def hidden(value: str) -> "SecretStr":
    try:
        from pydantic import SecretStr
    except ImportError:
        return cast("SecretStr", _Secret(value))
    return SecretStr(value)


def check_name(name: str) -> str:
    """The refusal does not quote it, since it may be a value that was given in its place."""
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise refusal("INVALID_FIELD", "a secret's name is 1 to 64 ASCII letters, digits, _ . and -", "name")
    return name


def refuse_secrets(secrets: KnownSecrets, data: bytes, what: str) -> None:
    if name := secrets.name_in(data):
        why = f"{what} holds the secret {name!r}, and would be recorded: call ctx.secret wherever it is used"
        raise refusal("SECRET_IN_VALUE", why)
