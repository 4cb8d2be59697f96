"""What to run, as Python callers write it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, Unpack

from google.protobuf.duration_pb2 import Duration

from runtree.agents.definitions import CodeAgent, In
from runtree.agents.results import Out
from runtree.errors import refusal
from runtree.v1.run_pb2 import Budget, ReturnWhen, RunSpec, SpawnMode
from runtree.v1.run_service_pb2 import PollChildrenRequest, SpawnChildrenRequest
from runtree.values import check_text, object_payload
from runtree.values.files import File, Tray

if TYPE_CHECKING:
    from runtree.values.models import Draft

Mode = Literal["wait", "poll", "detach", "inline"]
When = Literal["all", "any"]
# The default of every prompt, whatever type its agent takes.
NO_PROMPT: Any = ""


class Options(TypedDict, total=False):
    """The keyword arguments of every start and spawn."""

    params: Mapping[str, Any]
    files: Sequence[File]
    tools: Sequence[str]
    model: str
    output_schema: Mapping[str, Any]
    max_wall_seconds: float
    budget: Budget
    labels: Mapping[str, str]
    conversation: str
    instructions: str
    batch: bool
    idempotency_key: str


class Spec(Generic[Out]):
    """One child of a batch. A typed agent takes its input in place of the prompt."""

    def __init__(
        self, agent: str | CodeAgent[In, Out], prompt: In = NO_PROMPT, **options: Unpack[Options]
    ) -> None:
        with Tray() as tray:
            self._build(agent, prompt, options)
        self.files = tray.files  # All that it names, by id. Whoever sends it stores them first.

    def pass_on_files(self) -> None:
        """To whoever collects them now. The spec may have been made long before."""
        for file in self.files.values():
            file.to_json()

    def _build(self, agent: str | CodeAgent[In, Out], prompt: In, options: Options) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unknown option {min(unknown)!r}: use {sorted(Options.__optional_keys__)}")
        if isinstance(options.get("tools"), str):
            raise TypeError("tools must be a list of names")
        if (tools := options.get("tools")) is not None and not tools:  # The API would take it for no list.
            raise refusal(
                "INVALID_FIELD", "an empty list would allow every tool: name one, or leave it out", "tools"
            )
        fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self.idempotency_key: str = fields.pop("idempotency_key", "")
        if "files" in fields:
            fields["files"] = _protos(fields["files"])
        text: Any = prompt
        self.draft: Draft | None = None
        self.gives = agent.gives if isinstance(agent, CodeAgent) else None
        if isinstance(agent, CodeAgent):
            if agent.takes and prompt != NO_PROMPT:
                if "params" in fields:
                    raise TypeError(f"the input of {agent.name} is its params, so give only one of them")
                self.draft = agent.takes.draft(prompt, "spec.params")
                text, fields["params"] = "", self.draft.whole
            agent = agent.name
        elif callable(agent):
            raise TypeError(f"{agent!r} is no agent: give a name, or a function marked with @agent")
        for name in fields.keys() & {"params", "output_schema"}:
            fields[f"{name}_payload"] = object_payload(fields.pop(name), name)
        self.proto = RunSpec(agent=agent, prompt=check_text(text, "prompt"), **fields)


def _protos(files: Any) -> list[object]:
    files = list(files) if isinstance(files, Iterable) else [None]
    if not all(isinstance(file, File) for file in files):
        raise TypeError("files must be a list of runtree.File")
    return [file.to_proto() for file in files]


def spawn_request(specs: Sequence[Spec], mode: Mode, max_concurrency: int = 0) -> SpawnChildrenRequest:
    for spec in specs:
        spec.pass_on_files()
    if mode not in ("wait", "poll", "detach", "inline"):
        raise refusal("INVALID_FIELD", f"must be wait, poll, detach or inline, not {mode!r}", "mode")
    return SpawnChildrenRequest(
        children=[SpawnChildrenRequest.Child(spec=s.proto, idempotency_key=s.idempotency_key) for s in specs],
        mode=SpawnMode.Value(f"SPAWN_MODE_{mode.upper()}"),
        max_concurrency=max_concurrency,
    )


def poll_request(run_ids: Sequence[str], timeout: float | None, return_when: When) -> PollChildrenRequest:
    if return_when not in ("all", "any"):
        raise refusal("INVALID_FIELD", f"must be all or any, not {return_when!r}", "return_when")
    when = ReturnWhen.Value(f"RETURN_WHEN_{return_when.upper()}")
    return PollChildrenRequest(child_run_ids=run_ids, return_when=when, timeout=duration(timeout))


def duration(seconds: float | None) -> Duration | None:
    if seconds is None:
        return None
    span = Duration()
    span.FromMicroseconds(round(seconds * 1e6))
    return span
