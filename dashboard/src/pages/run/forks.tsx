// Retrying, forking and rehearsing a tree, and the links between a fork and its original.

import { useMemo } from "preact/hooks";
import type { History } from "../../data/history";
import type { Run } from "../../data/run";
import { runs } from "../../data/server";
import { ms, statusOf } from "../../data/values";
import { once, Trigger, useAction } from "../../ui/action";
import { count, dollars, reuse, when } from "../../ui/format";
import { useDraft, usePolled } from "../../ui/hooks";
import { Alert, Dialog, Dot, Field } from "../../ui/parts";
import { go, href } from "../../ui/route";
import { toLimit, toNumber } from "../../ui/typed";

/** A number is the event to fork from. */
export type Forking = "retry" | "rehearsal" | number;

const EMPTY = { model: "", cost: "", tokens: "", seconds: "" };
const WORDS = {
  retry: { verb: "Retry", effect: "It reuses all that succeeded, and pays only for the rest." },
  fork: {
    verb: "Fork",
    effect: "It reuses what had settled by that event. All later work is done again, with its effects.",
  },
  rehearsal: {
    verb: "Rehearse",
    effect:
      "Its model calls are made anew and paid for. Tools, steps and people's answers come from the record, so it has no other effect.",
  },
};

export function ForkDialog({
  history,
  how,
  choose,
}: {
  history: History;
  how: Forking;
  choose: (how?: Forking) => void;
}) {
  const root = history.latest.root!;
  const [typed, set] = useDraft(`fork ${root.id}`, EMPTY);
  const action = useAction(how);
  const [kind, at] = typeof how === "number" ? (["fork", how] as const) : [how, 0];
  const [{ verb, effect }, { agent, maxWallSeconds: wall = 0 }, before] = [WORDS[kind], root.spec, root.budget];
  const close = () => choose(undefined);
  const isWhole = useMemo(
    () =>
      kind !== "rehearsal" &&
      [...(at ? history.asOf(at) : history.latest).runs.values()].every((run) => run.status === "completed"),
    [how],
  );
  const fork = () =>
    action.run(`${verb.toLowerCase()} ${agent}`, async () => {
      const { model, cost, tokens, seconds } = typed;
      const maxCostMicros = toLimit(cost, "The cost budget", "dollars") || before?.maxCostMicros;
      const maxTokens = toLimit(tokens, "The token budget", "tokens") || before?.maxTokens;
      const budget = cost.trim() || tokens.trim() ? { maxCostMicros, maxTokens, ask: before?.ask } : undefined;
      const maxWallSeconds = seconds.trim() ? toNumber(seconds, "The wall limit") : undefined;
      const request = {
        runId: root.id,
        atSequence: BigInt(at),
        rehearsal: kind === "rehearsal",
        model: model.trim(),
        budget,
        maxWallSeconds,
      };
      const { runId } = await once(runs.forkRun, request);
      set(undefined);
      go(href("runs", runId));
    });
  const field = (name: keyof typeof EMPTY, label: string, placeholder: string) => (
    <Field {...{ label, placeholder }} value={typed[name]} set={(value) => set({ ...typed, [name]: value })} />
  );
  return (
    <Dialog title={`${verb} ${agent}${at ? ` from event ${count(at)}` : ""}?`} close={close}>
      {isWhole ? (
        <p class="banner" role="note">
          <span>
            Nothing is left to run, as every run had completed. The new tree would copy the old answers, and call no
            model.{" "}
            <button class="link" onClick={() => choose("rehearsal")}>
              Rehearse instead
            </button>
          </span>
        </p>
      ) : (
        <p>A new tree runs on today's code. {effect}</p>
      )}
      {field("model", "Model", "As before")}
      {field("cost", "Cost budget, in dollars", before?.maxCostMicros ? dollars(before.maxCostMicros) : "None")}
      {field("tokens", "Token budget", before?.maxTokens ? `${before.maxTokens}` : "None")}
      {field(
        "seconds",
        "Wall limit, in seconds",
        root.terms.defaulted.includes("max_wall_seconds") || kind === "rehearsal" ? "The default" : `${wall}`,
      )}
      <div class="buttons">
        <button onClick={close}>Close</button>
        <Trigger action={action} kind="primary" press={fork}>
          {`Start the ${kind}`}
        </Trigger>
      </div>
      <Alert>{action.error}</Alert>
    </Dialog>
  );
}

export const forkName = (isRehearsal: boolean, at: bigint) =>
  isRehearsal ? "Rehearsal" : at ? `Fork from event ${count(at)}` : "Retry";

export function Relatives({ root }: { root: Run }) {
  const { fork, rehearsal } = root.terms;
  const lists =
    usePolled(
      [],
      (options) =>
        Promise.all(
          [false, true].map((rehearsals) =>
            runs.listRuns({ filter: { forkedFrom: root.id, rehearsals }, pageSize: 20 }, options),
          ),
        ),
      5000,
    ).value ?? [];
  const forks = lists.flatMap((list) => list.runs);
  return (
    <>
      {fork && (
        <section class="banner plain" aria-label="Original">
          <span>
            A {forkName(rehearsal, fork.atSequence).toLowerCase()} of{" "}
            <a href={href("runs", fork.runId, { at: `${(!rehearsal && fork.atSequence) || ""}` })}>{fork.runId}</a>.{" "}
            {rehearsal
              ? "It has no effect: only its model calls and read-only calls are made anew."
              : `It reused ${reuse(root.reuse)}.`}
            {root.reused && " Nothing was left to run."}
          </span>
          <a class="button" href={href("compare", root.id)}>
            Compare
          </a>
        </section>
      )}
      {forks[0] && (
        <section class="banner plain" aria-label="Forks">
          <span class="forks">
            {forks.map(({ runId, status, rehearsal, forkedAtSequence: at, spawnTime }) => (
              <a key={runId} href={href("runs", runId)}>
                <Dot of={statusOf(status)} /> {forkName(rehearsal, at)}, {when(ms(spawnTime))}
              </a>
            ))}
            {lists.some((list) => list.nextPageToken) && <span class="dim">and earlier ones</span>}
          </span>
        </section>
      )}
    </>
  );
}
