// A team's graph, with the state that its run is in. Choosing a state tells in words what the picture shows.

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { readFile } from "../../data/files";
import type { Run } from "../../data/run";
import { type Edge, type State, type Team, teamIn } from "../../data/team";
import { parsed } from "../../data/values";
import { count, place, plural } from "../../ui/format";
import { usePolled } from "../../ui/hooks";
import { useOffloaded } from "../../ui/offloaded";
import { Dot, Facts, Section, statusName } from "../../ui/parts";
import { useMore } from "../../ui/text";
import { reveal } from "./shown";

const BOX = { width: 124, height: 42 };
const LABEL_CHARS = 20;
const MAX_STATE_BYTES = 4 * 2 ** 20;

const condition = (edge: Edge) => (edge.on_error ? "on error" : (edge.if ?? ""));
const label = (edge: Edge) => condition(edge).slice(0, LABEL_CHARS) + (condition(edge)[LABEL_CHARS] ? "…" : "");

export function TeamGraph({ run }: { run: Run }) {
  // A large team's state is a large value. The one before it is shown while it loads.
  const { json = "", blob } = run.state ?? {};
  const fileId = blob && blob.size <= MAX_STATE_BYTES && /^\{\s*"team"/.test(blob.beginning) ? blob.fileId : "";
  const read = async ({ signal }: { signal: AbortSignal }) => fileId && (await readFile(run.id, fileId, signal)).text();
  const loaded = usePolled([fileId], read, undefined, () => true).value;
  const last = useRef("");
  last.current = fileId ? (loaded ?? last.current) : json;
  const team = useMemo(() => teamIn(parsed(last.current)), [last.current]);
  return team ? <Drawn run={run} team={team} isStale={Boolean(fileId) && !loaded} /> : null;
}

function Drawn({ run, team, isStale }: { run: Run; team: Team; isStale: boolean }) {
  const [picked, pick] = useState<string>();
  const { states, edges } = team.graph;
  const current = isStale ? undefined : team.state;
  const chosen = states.find(({ name }) => name === picked) ?? states.find(({ name }) => name === team.state)!;
  const layout = useLayout(team);
  const frame = useRef<HTMLDivElement>(null);
  // Only when it is first laid out, so that nothing moves under the pointer later.
  useLayoutEffect(() => {
    const [box, view] = [layout?.boxes[states.indexOf(chosen)], frame.current!];
    if (box) view.scrollTo(box.x! - view.clientWidth / 2, box.y! - view.clientHeight / 2);
  }, [layout]);
  return (
    <Section title="Team">
      <p class="line">
        {run.end ? "Ended in " : "Now in "}
        <b>{current ?? "…"}</b>
      </p>
      <div class="graph" ref={frame} role="group" aria-label="States" aria-busy={isStale}>
        <div
          class={layout ? "laid-out" : ""}
          style={layout ? { width: `${layout.width}px`, height: `${layout.height}px` } : {}}
        >
          {layout && <Arrows layout={layout} edges={edges} from={chosen.name} />}
          {states.map(({ name, kind }, n) => {
            const [box, visits] = [layout?.boxes[n], team.visits[name]!];
            return (
              <button
                key={name}
                class={visits ? "visited" : ""}
                style={box && { left: `${box.x! - BOX.width / 2}px`, top: `${box.y! - BOX.height / 2}px` }}
                data-kind={kind}
                data-status={name === current ? run.status : undefined}
                aria-current={name === current ? "step" : undefined}
                aria-pressed={name === chosen.name}
                onClick={() => pick(name)}
              >
                <b class="line">
                  {name === current && <Dot of={run.status} />}
                  {name}
                </b>
                <span class="line dim">{visits ? `${kind} · ${plural(visits, "visit")}` : kind}</span>
              </button>
            );
          })}
        </div>
      </div>
      <About key={chosen.name} run={run} team={team} state={chosen} />
    </Section>
  );
}

function useLayout({ graph }: Team) {
  const shape = useMemo(
    () => JSON.stringify(graph, ["states", "name", "edges", "from", "to", "if", "on_error"]),
    [graph],
  );
  const input = useMemo(() => {
    const position = new Map(graph.states.map(({ name }, n) => [name, n]));
    const arrows = graph.edges.map((edge) => ({
      from: position.get(edge.from)!,
      to: position.get(edge.to)!,
      width: 6.4 * label(edge).length,
      height: label(edge) ? 14 : 0,
    }));
    return { boxes: graph.states.map(() => BOX), arrows };
  }, [shape]);
  const done = useOffloaded("layout", input);
  return done?.input === input ? done.output : null;
}

type Layout = NonNullable<ReturnType<typeof useLayout>>;

function Arrows({ layout, edges, from }: { layout: Layout; edges: Edge[]; from: string }) {
  const arrow = (edge: Edge, n: number) => {
    const { points = [], x, y } = layout.arrows[n]!;
    const [before, tip] = points.slice(-2);
    const angle = (180 / Math.PI) * Math.atan2(tip!.y - before!.y, tip!.x - before!.x);
    // Each bend is rounded off, from the middle of the line before it to that of the next.
    const bends = points.slice(1, -1).map((at, i) => {
      const next = points[i + 2]!;
      return `Q${at.x} ${at.y} ${(at.x + next.x) / 2} ${(at.y + next.y) / 2}`;
    });
    return (
      <g class={`${edge.from === from ? "leaving" : ""} ${edge.on_error ? "on-error" : ""}`}>
        <path d={`M${points[0]!.x} ${points[0]!.y} ${bends.join(" ")} L${tip!.x} ${tip!.y}`} />
        <polygon points="0,0 -7,3.5 -7,-3.5" transform={`translate(${tip!.x} ${tip!.y}) rotate(${angle})`} />
        <text x={x} y={y}>
          {label(edge)}
        </text>
      </g>
    );
  };
  return useMemo(() => <svg aria-hidden="true">{edges.map(arrow)}</svg>, [layout, from]);
}

function About({ run, team, state }: { run: Run; team: Team; state: State }) {
  const { name, agents, max_visits: most } = state;
  const children = run.children.filter((child) => child.spec.labels.team_state === name);
  const [shown, more] = useMore(children.length, 20, "runs");
  const ways = team.graph.edges.filter((edge) => edge.from === name);
  const when = (edge: Edge, n: number) =>
    edge.on_error ? "on error" : edge.if ? <code>if {edge.if}</code> : n > 0 && "otherwise";
  const next = ways.map((edge, n) => (
    <div>
      {edge.to} <span class="dim">{when(edge, n)}</span>
    </div>
  ));
  const runs = children.slice(0, shown).map((child) => (
    <div key={child.id}>
      <button class="link" onClick={() => reveal(child)}>
        {child.spec.agent + place(child.id)}
      </button>{" "}
      <span class="dim">{`visit ${child.spec.labels.team_visit ?? "?"}, ${statusName(child.status)}`}</span>
    </div>
  ));
  return (
    <Facts
      of={{
        State: name + (name === team.graph.start ? " (the first)" : ""),
        Agents: agents.join(", "),
        Visits: count(team.visits[name]!) + (most ? ` of at most ${count(most)}` : ""),
        Next: next.length > 0 && next,
        Runs: runs.length > 0 && [runs, more],
      }}
    />
  );
}
