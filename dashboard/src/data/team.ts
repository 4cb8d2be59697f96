// A team's graph, from its run's state. Any agent can write such a state, so nothing about it is taken on trust.

const MAX_STATES = 500;
const MAX_EDGES = 5000;

export interface State {
  name: string;
  kind: string;
  agents: string[];
  max_visits?: number | null;
}

export interface Edge {
  from: string;
  to: string;
  if?: string | null;
  on_error?: boolean;
}

export interface Team {
  state: string;
  visits: Record<string, number>;
  graph: { start: string; states: State[]; edges: Edge[] };
}

type Check = (value: unknown) => boolean;

const is = (type: string) => (value: unknown) => typeof value === type && value !== null;
const maybe = (check: Check) => (value: unknown) => value === null || value === undefined || check(value);
const list = (check: Check, most: number) => (value: unknown) =>
  Array.isArray(value) && value.length <= most && value.every(check);
const object = (checks: Record<string, Check>) => (value: unknown) =>
  is("object")(value) && Object.entries(checks).every(([key, check]) => check((value as typeof checks)[key]));

const text = is("string");
const isState = object({ name: text, kind: text, agents: list(text, Infinity), max_visits: maybe(is("number")) });
const isEdge = object({ from: text, to: text, if: maybe(text), on_error: maybe(is("boolean")) });
const isTeam = object({
  state: text,
  visits: is("object"),
  graph: object({ start: text, states: list(isState, MAX_STATES), edges: list(isEdge, MAX_EDGES) }),
});

export function teamIn(state: unknown) {
  if (!object({ team: isTeam })(state)) return;
  const { team } = state as { team: Team };
  const { start, states, edges } = team.graph;
  const names = new Set(states.map(({ name }) => name));
  const isKnown = [team.state, start, ...edges.flatMap(({ from, to }) => [from, to])].every((name) => names.has(name));
  const isCounted = [...names].every((name) => Number.isInteger(team.visits[name]));
  return isKnown && isCounted && names.size === states.length ? team : undefined;
}
