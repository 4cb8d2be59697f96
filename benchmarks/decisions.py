"""`runtree calibrate` on a real model's log-probabilities. It needs `make local-model`.

Each case is put together from words that settle its answer. Run it with `python -m benchmarks.decisions`.
"""

import json
import subprocess
import tempfile
from pathlib import Path

from tests.support.llama import llama_server
from tests.support.server import RUNTREE, Server

QUESTION = {"question": "Is the customer happy?"}
THINGS = ["lamp", "chair", "kettle", "phone"]
SAYINGS = {
    "yes": [
        *("I love this {}.", "The {} is great.", "Best {} ever!"),
        *("The {} works well.", "Thanks for the fine {}.", "The {} never fails."),
    ],
    "no": [
        *("I hate this {}.", "The {} is awful.", "Worst {} ever!"),
        *("The {} broke at once.", "Take this bad {} back.", "The {} never works."),
    ],
}
CONFIG = """
model = "local"
providers.llama.base_url = "{url}/v1"
models.local = {{id = "llama:smollm2", max_concurrency = 1}}
"""


def main():
    cases = [
        {"data": saying.format(thing), "answer": answer}
        for answer, sayings in SAYINGS.items()
        for saying in sayings
        for thing in THINGS
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        llama_server() as url,
        Server(
            f"sqlite:///{folder}/runtree.db", None, config=CONFIG.format(url=url), lease_seconds=None
        ) as server,
    ):
        Path(folder, "question.json").write_text(json.dumps(QUESTION))
        Path(folder, "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
        command = [RUNTREE, "calibrate", "question.json", "cases.jsonl", "--server", server.address]
        subprocess.run(command, cwd=folder, timeout=1800)


if __name__ == "__main__":
    main()
