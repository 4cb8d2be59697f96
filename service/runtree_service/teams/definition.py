"""What a team's file may say. Its JSON Schema is made from these classes."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, JsonValue, Tag

Schema = dict[str, JsonValue]


class Part(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid", strict=True, allow_inf_nan=False)


class Budget(Part):
    max_tokens: int | None = Field(default=None, ge=1, lt=2**63)
    max_cost_micros: int | None = Field(default=None, ge=1, lt=2**63)


class Options(Part):
    """Those of a spawn."""

    model: str | None = None
    """An alias, or provider:model."""
    tools: list[str] | None = Field(default=None, min_length=1)
    """The tools of one of the team's own agents. For any other agent, this narrows its tools."""
    output_schema: Schema | None = None
    """A JSON Schema for the answer, which is then data."""
    max_wall_seconds: float | None = Field(default=None, gt=0)
    """The wall limit of each run."""
    budget: Budget | None = None
    """What each run may spend, with its descendants."""


class OwnAgent(Options):
    """A model agent that only this team can run."""

    instructions: str = Field(min_length=1)
    """A template over `input` and `params`."""


class Task(Options):
    """What one child is to do."""

    agent: str
    """One of the team's own agents, or any other."""
    prompt: str = ""
    """A template."""
    params: dict[str, JsonValue] | None = None
    """Data, in which each text is a template."""
    files: str | None = None
    """An expression that gives a list of files."""


class Edge(Part):
    condition: str | None = Field(default=None, alias="if")
    """An expression that gives true or false."""
    to: str
    """The next state."""


def _edges(value: object) -> object:
    return [{"to": value}] if isinstance(value, str) else value


class Work(Part):
    """A state that leads on to another."""

    kind: ClassVar[str]
    next: Annotated[list[Edge], BeforeValidator(_edges, json_schema_input_type=str | list[Edge])] = Field(
        min_length=1
    )
    """A state, or a list of `if` and `to`, of which the first that holds is taken."""
    on_error: str | None = None
    """The state to go to if a child fails or a person declines. Without it, the team fails."""
    max_visits: int | None = Field(default=None, ge=1, le=1000)
    """The team fails if it comes here more often. Every cycle needs a state that has this."""

    def tasks(self) -> Mapping[tuple[str, ...], Task]:
        """Each by where it is within the state."""
        return {(): self} if isinstance(self, Task) else {}


class One(Work, Task):
    """Runs an agent."""

    kind = "agent"


class Many(Work):
    wait: Literal["all", "any"] | Annotated[int, Field(ge=1)] = "all"
    """How many children must complete. The others are then cancelled."""
    max_concurrency: int = Field(default=10, ge=1, lt=2**32)
    """How many run at once."""


class Each(Many, Task):
    """Runs an agent for each `item` of a list."""

    kind = "each"
    each: str | list[JsonValue]
    """A list, or an expression that gives one."""


class Parallel(Many):
    """Runs several agents at once."""

    kind = "parallel"
    parallel: dict[str, Task] = Field(min_length=1)
    """The tasks, each under the name that its result will have."""

    def tasks(self) -> Mapping[tuple[str, ...], Task]:
        return {("parallel", name): task for name, task in self.parallel.items()}


class Ask(Work):
    """Asks a person."""

    kind = "ask"
    ask: str
    """The question, as a template."""
    answer_schema: Schema | None = Field(default=None, alias="schema")
    """A JSON Schema for the answer."""
    timeout_seconds: float | None = Field(default=None, gt=0, le=1e9)
    """How long the question stays open."""


class Decide(Work):
    """Has a model answer questions about some data, with probabilities."""

    kind = "decide"
    decide: JsonValue
    """The text or data to judge, in which each text is a template."""
    questions: dict[str, Any]
    """By name: a question for yes or no, or a `question` with `choices` or a `scale`."""
    min_confidence: float = Field(default=0, ge=0, le=1)
    """Below this, a person is asked."""
    samples: int | None = None
    """How often a model is asked, if it gives no log-probabilities."""
    model: str | None = None
    """An alias, or provider:model."""


class End(Part):
    """Ends the team."""

    kind: ClassVar[str] = "end"
    end: JsonValue
    """Its answer: text or data, in which each text is a template."""


KINDS = ("each", "parallel", "ask", "decide", "end", "agent")


def _tag(state: object) -> str | None:
    return next((f"<{kind}>" for kind in KINDS if isinstance(state, dict) and kind in state), None)


State = Annotated[
    Annotated[One, Tag("<agent>")]
    | Annotated[Each, Tag("<each>")]
    | Annotated[Parallel, Tag("<parallel>")]
    | Annotated[Ask, Tag("<ask>")]
    | Annotated[Decide, Tag("<decide>")]
    | Annotated[End, Tag("<end>")],
    Discriminator(
        _tag, custom_error_type="kind", custom_error_message=f"a state needs one of {', '.join(KINDS)}"
    ),
]


class Team(Part):
    """A Runtree team: the file NAME.team.yaml."""

    description: str = ""
    """What it is for. Models that may spawn it read this."""
    input_schema: Schema | None = None
    """A JSON Schema that `params` must match before a run starts."""
    spawn_policy: dict[str, Any] = {}
    """Rules for its descendants, as in an agent file."""
    limit: str = ""
    """The shared limit that queues its runs."""
    agents: dict[str, OwnAgent] = {}
    """Its own agents, by name."""
    worker_agents: list[str] = []
    """The agents that it names and that only workers serve."""
    start: str
    """The first state."""
    states: dict[str, State] = Field(max_length=500)
    """By name. An expression reads a state's last result under that name."""


def team_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Team.model_json_schema()}
