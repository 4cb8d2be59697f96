"""`runtree-sdk` beside `runtree`. Both are really installed by .ci/installed."""

import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
WHOLE, SDK = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "sdk"))


def bounds(requirements):
    return {(each.name, each.specifier) for each in map(Requirement, requirements)}


def test_both_packages_have_one_version_and_the_same_bounds():
    whole, sdk = WHOLE["project"], SDK["project"]
    assert (sdk["version"], sdk["requires-python"]) == (whole["version"], whole["requires-python"])
    assert SDK["build-system"] == WHOLE["build-system"]
    needed = chain(sdk["dependencies"], *sdk["optional-dependencies"].values())
    assert (
        bounds(needed) - bounds(chain(whole["dependencies"], *whole["optional-dependencies"].values()))
        == set()
    )


def test_the_sdk_has_at_most_six_dependencies():
    assert len(SDK["project"]["dependencies"]) <= 6


def test_the_client_and_the_worker_load_no_extra_and_no_server():
    program = "import sys, runtree, runtree.worker; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"pydantic", "pydantic_ai", "httpx2", "runtree_service"}.isdisjoint(loaded)
