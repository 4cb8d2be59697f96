"""A run's result, as Python callers read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from runtree.errors import InvalidRequest, RuntreeError, from_proto, refusal
from runtree.errors.causes import coming_from
from runtree.v1.run_pb2 import Reuse, RunResult, RunStatus, Usage
from runtree.v1.run_service_pb2 import PollChildrenResponse
from runtree.values import with_files
from runtree.values.shapes import Shape

Out = TypeVar("Out", covariant=True, default=Any)


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    AWAITING_CHILDREN = "awaiting_children"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"

    @property
    def ended(self) -> bool:
        return self in (Status.COMPLETED, Status.FAILED, Status.CANCELLED, Status.TIMED_OUT)


STATUSES = {RunStatus.Value(f"RUN_STATUS_{status.name}"): status for status in Status}


@dataclass(frozen=True, kw_only=True)
class Result(Generic[Out]):
    """The fields of runtree.v1.RunResult, with data as plain Python values."""

    run_id: str
    status: Status
    agent: str = ""
    stop_reason: str = ""
    final_text: str = ""
    structured: Any = None
    state: dict[str, Any] = field(default_factory=dict)
    error: RuntreeError | None = None
    tool_calls: int = 0
    tools_called: dict[str, int] = field(default_factory=dict)
    wall_ms: int = 0
    usage: Usage = field(default_factory=Usage)
    total_usage: Usage = field(default_factory=Usage)
    truncated: bool = False
    unread_messages: int = 0
    cleanup_skipped: bool = False
    reused: Reuse = field(default_factory=Reuse)
    _shape: Shape | None = field(default=None, repr=False, compare=False)

    def _as_argument(self) -> object:
        """What a step that is given it is known by. Times and costs differ in a retry."""
        return self.agent, self.status, self.final_text, self.structured, self.state, str(self.error)

    @property
    def value(self) -> Out:
        """What the agent returned: as its return annotation, if it was named by its object.

        Raises `WrongState` unless the run completed.
        """
        if self.status != Status.COMPLETED:
            state = f"run {self.run_id} is {self.status}" if self.run_id else "the child was refused"
            why = f": {self.error}" if self.error else ""
            error = refusal("NOT_COMPLETED", f"{state}, so it has no value{why}")
            raise coming_from(error, child_run_id=self.run_id) from self.error
        if self.truncated:
            raise refusal("TOO_LARGE", f"the value of run {self.run_id} was left out of a large batch")
        data = (self.final_text or None) if self.structured is None else self.structured
        if data is None and self._shape and self._shape.hint is str:
            data = ""  # As below, but with no need of pydantic.
        try:
            return cast(Out, self._shape.load(data, "value") if self._shape else data)
        except InvalidRequest:
            if data is not None or not self._shape:
                raise
        return cast(Out, self._shape.load("", "value"))  # On the wire, empty text is like no answer.


@dataclass(frozen=True)
class Child(Generic[Out]):
    """A child in poll or detach mode. One that was refused has no `run_id`, and an `error`."""

    run_id: str
    deduplicated: bool = False
    error: RuntreeError | None = None


def to_result(proto: RunResult, shape: Shape | None = None) -> Result:
    has_failed = proto.HasField("error")
    result: Result = object.__new__(Result)  # A frozen class's own __init__ takes several times as long.
    vars(result).update(
        run_id=proto.run_id,
        status=STATUSES[proto.status],
        agent=proto.agent,
        stop_reason=proto.stop_reason,
        final_text=proto.final_text,
        structured=with_files(proto.structured_payload.json),
        state=with_files(proto.state_payload.json) or {},
        error=coming_from(from_proto(proto.error), child_run_id=proto.run_id) if has_failed else None,
        tool_calls=proto.tool_calls,
        tools_called=dict(sorted(proto.tools_called.items())) if proto.tools_called else {},
        wall_ms=proto.wall_ms,
        usage=proto.usage,
        total_usage=proto.total_usage,
        truncated=proto.truncated,
        unread_messages=proto.unread_messages,
        cleanup_skipped=proto.cleanup_skipped,
        reused=proto.reused,
        _shape=shape,
    )
    return result


def never_started(error: RuntreeError | None) -> Result:
    """Stands in a batch's answer for a child that was refused."""
    return Result(run_id="", status=Status.FAILED, stop_reason="error", error=error)


def in_order(
    response: PollChildrenResponse, run_ids: Sequence[str], shapes: Mapping[str, Shape | None]
) -> list[Result]:
    """A result for each run asked about. One that has not ended has only its id and status."""
    found = {result.run_id: to_result(result, shapes.get(result.run_id)) for result in response.results}
    for child in response.pending:
        found[child.child_run_id] = Result(run_id=child.child_run_id, status=STATUSES[child.status])
    spawn_order = sorted(found, key=lambda run_id: int(run_id.rpartition(".")[2]))
    return [found[run_id] for run_id in run_ids or spawn_order]
