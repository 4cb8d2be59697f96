"""Masking a run's secrets in streamed text, and the SDK without pydantic."""

import random
import subprocess
import sys

from runtree.errors.secrets import KnownSecrets, MaskedStream

VALUES = ["abab-abab-c", "xyzzy-12345", "xyzzy-12345-longer"]


def streamed(pieces, flushes):
    secrets = KnownSecrets()
    for value in VALUES:
        secrets.add("name", value)
    stream, given = MaskedStream(secrets), ""
    for piece in pieces:
        stream.add(piece)
        given += stream.take(flushes())
    return given + stream.take(flush=True), secrets


def cut_up(text, dice):
    cuts = sorted(dice.sample(range(len(text)), dice.randrange(len(text))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def test_a_stream_is_masked_as_its_whole_text_would_be_however_it_is_cut():
    dice = random.Random(1)
    for _ in range(500):
        text = "".join(dice.choices([*VALUES, "ab", "abab-", "xyz", " ", "-long"], k=8)) + "."
        given, secrets = streamed(cut_up(text, dice), lambda: False)
        assert given == secrets.masked(text)


def test_flushes_never_let_more_than_the_start_of_a_secret_through_and_lose_no_other_text():
    dice = random.Random(2)
    for _ in range(500):
        given, _ = streamed(cut_up(f"ab xyz <{VALUES[1]}> ab", dice), lambda: dice.random() < 0.5)
        before, rest = given.split("<")
        inside, after = rest.split(">")
        assert (before, after) == ("ab xyz ", " ab")
        assert VALUES[1][:7].startswith(inside.rstrip("*"))


def test_a_secret_is_hidden_where_the_sdk_has_no_pydantic():
    program = (
        "import sys; sys.modules['pydantic'] = None; from runtree.values.secrets import hidden\n"
        "print(secret := hidden('value'), [secret], secret.get_secret_value())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True)
        == "********** [**********] value\n"
    )
