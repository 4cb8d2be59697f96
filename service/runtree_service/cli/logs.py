"""The server's log: readable in a terminal, and one JSON object per line anywhere else."""

import json
import logging
import sys
from datetime import UTC, datetime

from runtree.errors.masking import masked
from runtree.runs import current_run
from runtree_service.cli.render import printable


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        run_id = getattr(record, "run_id", current_run.get())
        try:
            trace = masked(self.formatException(record.exc_info)) if record.exc_info else None
        except Exception:  # Users' exceptions can raise when they are looked at.
            trace = "(the traceback cannot be read)"
        message = masked(record.getMessage())
        if sys.stderr.isatty():
            about = f"[{run_id}] " if run_id else ""
            line = f"{time:%H:%M:%S} {record.levelname.lower()} {about}{message}"
            return printable(f"{line}\n{trace}" if trace else line)
        fields = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "run_id": run_id,
            "message": message,
            "exception": trace,
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


def start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(
        level=max(logging.INFO, getattr(logging, level.upper())), handlers=[handler], force=True
    )
    logging.getLogger("runtree").setLevel(level.upper())
    for chatty in ("httpx2", "mcp"):  # A line per request, URL and all.
        logging.getLogger(chatty).setLevel(logging.WARNING)
    logging.getLogger("pypdf").setLevel(
        logging.CRITICAL
    )  # It quotes from the files that it finds fault with.
