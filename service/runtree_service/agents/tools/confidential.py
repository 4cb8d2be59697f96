"""Recognises the files that hold credentials. What a tool reads goes to the model's provider."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath

PRIVATE_KEY, OWN = "a private key", "one of Runtree's own files"
# Globs for the end of a path, in lower case.
NAMES = {
    "an environment file": ".env[._~-]* *.env .envrc .flaskenv .dev.vars",
    PRIVATE_KEY: "id_rsa* id_dsa* id_ecdsa* id_ed25519* *.key key.pem *priv*.pem *.p8 *.p12 *.pfx *.ppk "
    "*.jks *.keystore",
    "a file of credentials": ".netrc _netrc .pgpass pgpass.conf .pg_service.conf .my.cnf .npmrc .yarnrc.yml "
    ".pypirc .htpasswd .git-credentials .git/config .dockercfg .docker/config.json .s3cfg .boto .vault-token "
    ".terraformrc *.tfstate *.tfstate.backup *.tfvars kubeconfig *.kubeconfig .*_history .credentials.json "
    "credentials credentials.json credentials.toml credentials.yml credentials.yaml *_credentials.json "
    "client_secret*.json secrets.json secrets.toml secrets.yml secrets.yaml .config/gh/hosts.yml "
    ".mcp.json .claude/settings.local.json",
    OWN: "runtree.toml",
}
PATTERNS = {
    kind: re.compile("/(?:{})\\Z".format("|".join(globs.split()).replace(".", r"\.").replace("*", "[^/]*")))
    for kind, globs in NAMES.items()
}
FOLDERS = ("/.ssh/", "/.gnupg/", "/.aws/", "/.azure/", "/.kube/", "/.config/gcloud/", "/.secrets/")
HARMLESS_ENDINGS = (".example", ".sample", ".template", ".dist", ".pub")
# With the key's first characters, since code and manuals also name the header.
KEY_TEXT = re.compile(
    rb"-BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-{5}"
    rb"(?:(?:\r?\n|\\r|\\n){1,4}[ \t]{0,40}[A-Za-z0-9+/]|(?s:.{0,200}?)[A-Za-z0-9+/]{40})"
)
OTHER_KEY_TEXT = re.compile(rb"PuTTY-User-Key-File-\d: |AGE-SECRET-KEY-1[0-9A-Z]{58}")


def by_name(path: PurePath) -> str:
    """What kind of confidential file a path within the workspace names, or nothing."""
    whole = f"/{path}".lower()
    if whole.endswith(HARMLESS_ENDINGS):
        return ""
    if any(folder in whole for folder in FOLDERS):
        return "in a folder of credentials"
    return next((kind for kind, pattern in PATTERNS.items() if pattern.search(whole)), "")


def holds_private_key(content: bytes) -> bool:
    return bool(KEY_TEXT.search(content) or OTHER_KEY_TEXT.search(content))


def is_among(file: Path, others: Iterable[Path]) -> bool:
    """By identity, which sees through hard links and through disks that ignore letter case.

    One of the others may be a folder, with no folders in it.
    """
    for other in others:
        with suppress(OSError):
            if file.samefile(other) or file.resolve().parent.samefile(other):
                return True
    return False
