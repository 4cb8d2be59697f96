"""The sandbox's patches, held to `git apply`."""

import random

import pytest

from runtree_service.agents.sandbox import patches
from runtree_service.agents.sandbox.isolation import PLAIN, Content
from tests.support.sandbox import applied, contents


@pytest.mark.parametrize("compared_lines", [5000, 3])
def test_a_patch_of_any_edits_applies(tmp_path, monkeypatch, compared_lines):
    monkeypatch.setattr(patches, "MAX_COMPARED_LINES", compared_lines)
    chance, patch, expected = random.Random(1), b"", {}

    def lines(most):
        return chance.choices([b"a\n", b"b\n", b"\n", b"-- c\r\n", b"\\ d\r", b"e"], k=chance.randrange(most))

    (original := tmp_path / "original").mkdir()
    for name in map(str, range(300)):
        new = list(old := lines(30))
        for _ in range(chance.randint(1, 3)):
            at = chance.randint(0, len(new))
            new[at : at + chance.randrange(3)] = lines(3)
        before, after = (Content(PLAIN, 0, b"".join(each)) for each in (old, new))
        (original / name).write_bytes(before.data)
        expected[name] = after.data, 0
        patch += b"".join(patches._of_file(name, before, after)) * (before != after)
    assert contents(applied(patch, original, tmp_path / "patched")) == expected
