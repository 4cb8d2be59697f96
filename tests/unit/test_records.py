"""What is recorded of a step's request and its reply. Both languages are held to one file of vectors."""

import json
import shutil
from pathlib import Path

from runtree.metered.records import Reply, parts_of
from tests.conftest import require
from tests.support.typescript import PACKAGE, ROOT, bundle, call

VECTORS = json.loads((Path(__file__).parents[1] / "support/records.json").read_text(encoding="utf-8"))
EXPECTED = [[each["parts"] for each in VECTORS["requests"]], [each["reply"] for each in VECTORS["replies"]]]
IN_NODE = """
import { partsOf, Reply } from "./records.js";
const { requests, replies } = JSON.parse(process.argv[1]);
const parts = requests.map(({ body }) => partsOf(body).map((part) => JSON.parse(part)));
console.log(JSON.stringify([parts, replies.map(({ events }) => {
  const reply = new Reply();
  for (const event of events) reply.add(event);
  return JSON.parse(reply.json);
})]));
"""


def reply_of(events):
    reply = Reply()
    for event in events:
        reply.add(event)
    return json.loads(reply.as_json())


def test_only_known_keys_are_kept_and_a_streams_pieces_are_joined():
    parts = [list(map(json.loads, parts_of(each["body"]))) for each in VECTORS["requests"]]
    assert [parts, [reply_of(each["events"]) for each in VECTORS["replies"]]] == EXPECTED


def test_typescript_does_the_same(tmp_path):
    require(shutil.which("node") and shutil.which("npm"), "Node or npm")
    call("make", "sdk/typescript/node_modules", cwd=ROOT)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    rules = ROOT / "sdk/runtree/metered/rules.json"
    source = shutil.copytree(PACKAGE / "src/worker/metered", tmp_path / "src/worker/metered")
    (tmp_path / "src/gen").mkdir()  # The package's own is rewritten by each build.
    (tmp_path / "src/gen/rules.ts").write_text(f"export default {rules.read_text()}")
    bundle(source / "records.ts", tmp_path)
    given = json.dumps(VECTORS)
    assert json.loads(call("node", "--input-type=module", "-e", IN_NODE, given, cwd=tmp_path)) == EXPECTED
