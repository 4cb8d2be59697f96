"""The client's keyword arguments as a filter of runs."""

from typing import Any

from runtree.agents.results import Status
from runtree.errors import refusal
from runtree.v1.run_service_pb2 import RunFilter


def run_filter(fields: dict[str, Any]) -> RunFilter:
    if statuses := fields.get("statuses"):
        fields["statuses"] = [f"RUN_STATUS_{s.upper()}" if s in list(Status) else s for s in statuses]
    return RunFilter(**fields)


def job_filter(fields: dict[str, Any]) -> RunFilter | None:
    """An empty value would select nothing less, so a job would take more than was meant."""
    for name, value in fields.items():
        if not value and not (name == "retried" and value is False):
            raise refusal("INVALID_FIELD", "is empty: leave it out, or give it a value", f"filter.{name}")
    return run_filter(fields) if fields else None
