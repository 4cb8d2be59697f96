"""A real server for a test."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from cryptography.fernet import Fernet

from runtree.client.client import Client
from runtree_service import bootstrap
from runtree_service.embedding import Member, gather, read_settings

# One for the process, so that a test can open its store again.
DEFAULTS = {"secrets_key": Fernet.generate_key().decode()}


@asynccontextmanager
async def serve(*members: Member, deps: Any = None, **settings: Any) -> AsyncIterator[Client]:
    """Serves these agents and tools on a throwaway store, and gives a client.

    Keyword arguments are settings, such as `agents="folder"`. Neither runtree.toml nor RUNTREE_* is read.
    """
    with tempfile.TemporaryDirectory(prefix="runtree-") as scratch:
        own = {"db": f"sqlite:///{scratch}/test.db", "listen": "127.0.0.1:0"}
        chosen = read_settings(DEFAULTS | own | settings)
        folder = gather(members, chosen, deps)
        async with bootstrap.serve(chosen, folder=folder) as server, Client(server.address) as client:
            yield client
