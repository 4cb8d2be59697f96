"""What Read, Glob and Grep keep from models."""

import random
import shutil
import subprocess

import pytest

from runtree.errors import SetupError
from runtree_service.agents.tools import files
from runtree_service.agents.tools.files import Workspace
from runtree_service.agents.tools.tool import ToolError
from runtree_service.settings import load_settings
from tests.conftest import require

HEADER, BODY = "-----BEGIN {}PRIVATE KEY-----", "TUFERS1VUA" * 6
KEYS = {
    "server.pem": f"Bag Attributes\r\n{HEADER.format('RSA ')}\r\nProc-Type: 4,ENCRYPTED\r\n",
    "deploy": f"{HEADER.format('OPENSSH ')}\n{BODY}",
    "account.json": f'{{"private_key": "{HEADER.format("")}\\n{BODY}"}}',
    "Keys.java": f'String key = "{HEADER.format("EC ")}\\n" +\n    "{BODY}";',
    "putty.txt": "PuTTY-User-Key-File-3" + ": ssh-ed25519",
}
NAMES = (
    ".env .ENV.Local src/.env.production prod.env .envrc ID_RSA tls/server.KEY a.p12 .netrc .npmrc .pgpass"
    " .mcp.json .claude/settings.local.json"
)
NAMES += " .git/config .aws/config .docker/config.json app/secrets.yaml terraform.tfstate other/Runtree.toml"


def write(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


def listed(root, path=".", **options):
    return set(Workspace(root, **options).glob("**", path).splitlines()) - {"[no matches]"}


def test_searches_skip_hidden_and_ignored_files_unless_their_path_is_given(tmp_path):
    names = ["app.py", ".hidden", ".github/ci.yml", "build/out/a.js", "build/b.log", "b.log", "keep.log"]
    write(
        tmp_path, dict.fromkeys(names, "API_KEY") | {".gitignore": "\ufeffbuild/\r\n*.log\r\n!keep.log\r\n"}
    )
    assert Workspace(tmp_path).grep("API_KEY") == "app.py:1:API_KEY\nkeep.log:1:API_KEY"
    assert listed(tmp_path) == {"app.py", "keep.log"}
    assert listed(tmp_path, ".github") == {".github/ci.yml"}
    assert listed(tmp_path, "build") == {"build/out/a.js"}
    assert Workspace(tmp_path).read("b.log") == "1\tAPI_KEY"


def test_what_is_ignored_is_what_git_ignores(tmp_path):
    require(shutil.which("git"), "git")
    git = ["git", "-C", tmp_path, "-c", "core.excludesFile="]
    subprocess.run([*git, "init", "-q"], check=True)
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/a/", "a/b/a/"]
    write(tmp_path, {folder + name: "" for folder in folders for name in ("x.log", "y", "c d")} | {"b/b": ""})
    pick = random.Random(1).choice

    def rule():
        parts = [
            pick(["a", "b", "*", "**", "*.log", "y", "[ab]", "?", "c d"]) for _ in range(pick([1, 1, 2, 3]))
        ]
        return pick(["", "", "!"]) + pick(["", "", "/"]) + "/".join(parts) + pick(["", "", "/", " "])

    for _ in range(100):
        rules = {name: f"{rule()}\n{rule()}" for name in (".gitignore", "a/.gitignore", ".git/info/exclude")}
        write(tmp_path, rules)
        kept = subprocess.check_output([*git, "ls-files", "-o", "--exclude-standard"], text=True).splitlines()
        assert listed(tmp_path) == {name for name in kept if ".git" not in name}, rules


def test_the_rules_of_the_repository_around_the_workspace_count_and_a_worktrees_too(tmp_path):
    write(tmp_path, {"main/.git/info/exclude": "b", "main/.git/worktrees/w/commondir": "../..\n"})
    write(tmp_path, {"w/.git": "gitdir: ../main/.git/worktrees/w\n", "w/.gitignore": "/src/a\n[\n!\n\\"})
    write(
        tmp_path,
        dict.fromkeys(["w/src/a", "w/src/b", "w/src/c", "w/src/inner/b", "w/src/inner/.git/HEAD"], ""),
    )
    assert listed(tmp_path / "w/src") == {"c", "inner/b"}


def test_an_ignore_rule_that_would_stall_pythons_own_patterns_does_not(tmp_path):
    write(tmp_path, {".gitignore": "*a" * 20 + "*[bc]", "a" * 200: ""})
    assert listed(tmp_path) == {"a" * 200}


@pytest.mark.parametrize("name", [*NAMES.split(), *KEYS])
def test_a_confidential_file_is_withheld_by_any_path_until_it_is_allowed(tmp_path, name):
    write(tmp_path, {name: KEYS.get(name, "") + "\nneedle"})
    (tmp_path / "empty").mkdir()
    (tmp_path / "link.txt").symlink_to(name)
    (tmp_path / "here").symlink_to(".")
    workspace = Workspace(tmp_path, ["link.txt", "empty/**", "here/**"])
    for path in (name, f"empty/../{name}", f"here/{name}", str(tmp_path / name), "link.txt"):
        for tool in (workspace.read, lambda path: workspace.grep("needle", path)):
            with pytest.raises(
                ToolError, match=f"is withheld, because .* '{name}' to the setting workspace_allow"
            ):
                tool(path)
    for folder in (".", str((tmp_path / name).parent)):
        assert workspace.grep("needle", folder) == workspace.glob("**", folder) == "[no matches]"
    assert Workspace(tmp_path, [name]).read(name).endswith("needle")


def test_a_link_with_a_confidential_name_is_withheld(tmp_path):
    write(tmp_path, {"values": "A=1"})
    (tmp_path / ".env").symlink_to("values")
    with pytest.raises(ToolError, match="is an environment file"):
        Workspace(tmp_path).read(".env")


def test_templates_public_keys_and_code_about_keys_are_read(tmp_path):
    contents = dict.fromkeys(
        [".env.example", "id_rsa.pub", "credentials.py", "env.py", ".env/lib/a.py"], "text"
    )
    contents |= {
        "ca.pem": f"-----BEGIN CERTIFICATE-----\n{BODY}",
        "pem.py": f"if '{HEADER.format('')}' in a:",
    }
    write(tmp_path, contents)
    for name, text in contents.items():
        assert text.splitlines()[0] in Workspace(tmp_path).read(name)


def test_the_servers_own_files_are_withheld_under_any_name(tmp_path):
    own = {
        "mine.conf": f'db = "sqlite:///{tmp_path}/log"\ntls_key = "tls"',
        "log": "",
        "log-wal": "",
        "tls": "",
    }
    write(tmp_path, own | {"other": ""})
    (tmp_path / "hard").hardlink_to(tmp_path / "mine.conf")
    own_files = load_settings(tmp_path / "mine.conf").own_files()
    assert listed(tmp_path, own=own_files) == {"other"}
    assert listed(tmp_path, own=own_files, allowed=["*.conf"]) == {"other", "mine.conf"}
    for name in (*own, "hard"):
        with pytest.raises(ToolError, match="one of Runtree's own files"):
            Workspace(tmp_path, own=own_files).read(name)


@pytest.mark.parametrize("glob", ["/srv/.env", "{a"])
def test_an_allowance_that_cannot_match_stops_the_start(tmp_path, glob):
    with pytest.raises(SetupError, match="workspace_allow: "):
        files.file_tools(tmp_path, [glob])


def test_a_search_names_the_files_that_it_could_not_read_but_none_that_it_withholds(tmp_path):
    (tmp_path / "old.c").write_bytes("café needle".encode("latin-1"))
    (tmp_path / "server.key").write_bytes(b"\xff needle")
    found = Workspace(tmp_path).grep("needle")
    assert found == "[no matches]\n[not searched, as not UTF-8 text of up to 16 MiB: old.c]"
