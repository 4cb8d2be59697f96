"""llama.cpp's server with a real model, which `make local-model` installs."""

import re
import shlex
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextmanager
def llama_server():
    """By the manual's own command, on a free port. Gives its address."""
    manual = (ROOT / "docs/guides/model-agents.md").read_text().replace("\\\n", "")
    command = re.search(r"^\S+/llama-server .*", manual, re.MULTILINE)[0].replace("8099", "0")
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen([*shlex.split(command), "--metrics"], cwd=ROOT, stderr=output) as process,
    ):
        log = Path(output.name)
        try:
            while not (ready := re.search(r"listening on (http://127\.0\.0\.1:\d+)\s", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield ready[1]
        finally:
            process.kill()
