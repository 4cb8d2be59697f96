"""Shows an eval's own store in the dashboard."""

import hashlib
import secrets
from pathlib import Path

from rich.console import Console

from runtree_service import bootstrap
from runtree_service.cli.browsing import open_page, stay_up
from runtree_service.cli.evals.stage import database_in
from runtree_service.settings import Settings
from runtree_service.settings.tables import TokenTable


async def show(folder: Path, tenant: str) -> None:
    """The copies are users' data, so it takes a token. That only reads, as a retry would have effects."""
    token = secrets.token_urlsafe(24)
    digest = hashlib.sha256(token.encode()).hexdigest()
    reader = TokenTable(sha256=digest, tenant=tenant, user="eval", scopes=["read", "read-tenant"])
    settings = Settings.model_construct(
        db=database_in(folder), listen="127.0.0.1:0", http="127.0.0.1:0", tokens=[reader]
    )
    async with bootstrap.serve(settings) as server:
        console, page = Console(stderr=True, markup=False, highlight=False), f"{server.url}/#/compare"
        console.print(f"\nSign in with the token {token}", soft_wrap=True)
        open_page(console, page)
        await stay_up(console, page)
