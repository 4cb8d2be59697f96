// Retries, cancels or deletes the runs of the list's filter, or all that its user has. Each is counted first.

import { useState } from "preact/hooks";
import type { Filter } from "../data/feed";
import { choose, type Counts, countsOf, MAX_TREES, type Verb } from "../data/jobs";
import { runs } from "../data/server";
import { caller, may } from "../data/session";
import { randomName, Trigger, useAction } from "../ui/action";
import { count, plural } from "../ui/format";
import { usePolled } from "../ui/hooks";
import { Alert, Dialog, Field, Waiting } from "../ui/parts";
import { href } from "../ui/route";
import { Mistake } from "../ui/typed";
import { filterInWords, isNarrowed } from "./filters";

const VERBS = {
  retry: {
    name: "Retry",
    send: runs.retryRuns,
    means: "Each starts again as a new tree, which reuses what it had done and spends anew on the rest.",
    none: "None of them has failed or timed out and is still to be retried.",
  },
  cancel: {
    name: "Cancel",
    send: runs.cancelRuns,
    means: "Each root and its attached descendants end for good. Their text and usage are kept.",
    none: "None of them is live.",
  },
  delete: {
    name: "Delete",
    send: runs.deleteRuns,
    means: "Live ones are cancelled first. This cannot be undone.",
    none: "There is nothing to delete.",
  },
};

/** The filter as it was when the button was pressed. */
interface Order {
  verb: Verb;
  filter: Filter;
  words: string;
  /** All of this user's, in place of the filter's runs. */
  user?: string;
}

export function Bulk({ filter }: { filter?: Filter }) {
  const [order, setOrder] = useState<Order>();
  const verbs: Verb[] = may("write") ? ["retry", "cancel", "delete"] : may("admin") ? ["delete"] : [];
  const off =
    !filter || !isNarrowed()
      ? "Set a filter first."
      : filter.rootsOnly
        ? undefined
        : "This acts on whole trees, and the list has children too.";
  const user = filter?.user;
  const open = (verb: Verb, user?: string) => () => setOrder({ verb, user, filter: filter!, words: filterInWords() });
  return (
    <>
      {user && (may("admin") || (may("write") && user === caller?.user)) && (
        <button class="danger" onClick={open("delete", user)}>
          Delete user…
        </button>
      )}
      {verbs.map((verb) => (
        <button key={verb} disabled={Boolean(off)} title={off} onClick={open(verb)}>
          {VERBS[verb].name} all…
        </button>
      ))}
      {order && <Confirm order={order} close={() => setOrder(undefined)} />}
    </>
  );
}

async function plan({ verb, filter, user }: Order, options: { signal: AbortSignal }) {
  const { runIds, more } = user ? { runIds: [], more: false } : await choose(verb, filter, options);
  const request = user ? { user } : { runIds };
  const dryRun = async (options = {}) =>
    countsOf(await VERBS[verb].send({ ...request, dryRun: true }, options), options);
  const counts = user || runIds.length ? await dryRun(options) : { trees: 0 };
  return { request, chosen: runIds.length, more, counts, dryRun, idempotencyKey: randomName() };
}

const focus = (element: HTMLElement | null) => element?.focus();

function Confirm({ order, close }: { order: Order; close: () => void }) {
  const { verb, user } = order;
  const { name, send, means, none } = VERBS[verb];
  const { value, link } = usePolled(
    [],
    (options) => plan(order, options),
    undefined,
    (planned) => Boolean(planned.counts),
  );
  const [typed, setTyped] = useState("");
  const [jobId, setJobId] = useState("");
  const action = useAction();
  const counts = value?.counts;
  const act = () =>
    action.run(verb, async () => {
      const { request, idempotencyKey, dryRun } = value!;
      if (verb === "delete" && !user) {
        // A tree takes its forks and its conversation along, and those may have grown.
        const now = await dryRun();
        if (!now) throw new Mistake("Nothing was deleted, as the count was stopped.");
        if (now.trees > counts!.trees) {
          value!.counts = now;
          throw new Mistake("Nothing was deleted, as these trees have new forks or turns. Check the new count.");
        }
      }
      setJobId((await send({ ...request, idempotencyKey })).runId);
    });
  const title = user ? `Delete the user ${user}?` : `${name} the runs that match?`;
  if (jobId) {
    return (
      <Dialog title="The job has begun" close={close}>
        <p>It goes on if you leave this page. Its run has its progress and its result.</p>
        <div class="buttons apart">
          <button onClick={close}>Close</button>
          <a ref={focus} class="button primary" href={href("runs", jobId)}>
            Open the job
          </a>
        </div>
      </Dialog>
    );
  }
  return (
    <Dialog title={title} close={close}>
      {!user && <p class="dim">{order.words}</p>}
      {!user && may("read-tenant") && !may("admin") && <p class="dim">Only your own runs count.</p>}
      <div class="stack counted" role="status">
        {!counts ? (
          link.error || link.failures ? (
            <Waiting link={link} />
          ) : (
            <p>Counting…</p>
          )
        ) : user ? (
          <p>
            <b>{belongings(counts)}</b> go now, with whatever they add meanwhile, and their name is removed from other
            users' runs. Their tokens stay valid. This cannot be undone.
          </p>
        ) : (
          <>
            <p>
              <b>{plural(counts.trees, "tree")}.</b> {counts.trees ? means : !counts.not_retried && none}
            </p>
            {verb === "delete" && counts.trees > value.chosen && (
              <p>{`That includes ${count(counts.trees - value.chosen)} outside the filter: forks, retries and turns go with their trees.`}</p>
            )}
            {Object.entries(counts.reasons ?? {}).map(([reason, trees]) => (
              <p>{`${count(trees)} cannot be retried: ${reason}.`}</p>
            ))}
            {value.more && <p>{`More match. This takes the newest ${count(MAX_TREES)}, so repeat it for the rest.`}</p>}
          </>
        )}
      </div>
      {user && <Field label="Type the user's name" value={typed} set={setTyped} />}
      <div class="buttons apart">
        <button onClick={close}>Close</button>
        {counts && (user || counts.trees > 0) && (
          <Trigger
            action={action}
            kind={verb === "retry" ? "primary" : "danger"}
            off={user && typed.trim() !== user ? "Type the user's name first." : undefined}
            press={act}
          >
            {user ? "Delete the user" : `${name} ${plural(counts.trees, "tree")}`}
          </Trigger>
        )}
      </div>
      <Alert>{action.error}</Alert>
    </Dialog>
  );
}

const belongings = ({ trees, schedules = 0, files = 0, secrets = 0 }: Counts) =>
  `${plural(trees, "tree")}, ${plural(schedules, "schedule")}, ${plural(files, "file")} and ${plural(secrets, "secret")}`;
