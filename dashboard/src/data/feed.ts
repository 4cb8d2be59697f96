// The newest runs that match a filter: ListRuns, kept current by WatchRuns from that answer's position.

import type { MessageInitShape } from "@bufbuild/protobuf";
import type { Run, Usage } from "v1/run_pb";
import type { RunFilterSchema, RunsTotal } from "v1/run_service_pb";
import { Link } from "./link";
import { runs, watches } from "./server";
import { ms } from "./values";

// A watch tells nothing of a prune or a restored backup, so the list is read again this often.
const RENEW_MS = 5000;
const MAX_RUNS = 10_000;
const collator = new Intl.Collator("en", { numeric: true });

export type Filter = MessageInitShape<typeof RunFilterSchema>;

export class Feed {
  runs?: Run[];
  more = false;
  /** As of the last reading, if the feed is `counted`. */
  total?: RunsTotal;
  /** With a filter on usage, each run's share of it. */
  shares = new Map<string, Usage>();
  /** A run that the reader is at, which newer ones must not push off the end. */
  kept?: Run;
  link!: Link;
  #wanted: number;
  #known = new Map<string, Run>();
  #oldest = 0;
  #unlisted = 0;

  constructor(
    readonly filter: Filter,
    readonly pageSize = 100,
    readonly counted = false,
  ) {
    this.#wanted = pageSize;
  }

  /** How many runs match, loaded or not. */
  get matching() {
    return this.total?.more ? Number(this.total.runs) : (this.runs?.length ?? 0) + this.#unlisted;
  }

  /** Also after its link was closed, with what it had. */
  open() {
    this.link?.close();
    this.link = new Link((signal) => this.#follow(signal), this.filter.usage && RENEW_MS);
    return this;
  }

  loadMore() {
    this.#wanted = (this.runs?.length ?? 0) + this.pageSize;
    this.link.again();
  }

  async #follow(signal: AbortSignal) {
    const { link, filter } = this;
    const afterPosition = await this.#list(signal);
    if (filter.usage) return; // A watch has no shares, and the rows must add up to the total.
    link.reached();
    const renewal = setTimeout(() => link.again(), RENEW_MS);
    try {
      for await (const change of watches.watchRuns({ filter, afterPosition }, { signal })) {
        for (const run of change.runs) this.#known.set(run.runId, run);
        for (const id of change.removedRunIds) this.#known.delete(id);
        this.#sort();
        link.reached();
      }
    } finally {
      clearTimeout(renewal);
    }
  }

  async #list(signal: AbortSignal) {
    const found = new Map<string, Run>();
    const shares = new Map<string, Usage>();
    let total: RunsTotal | undefined;
    let [pageToken, oldest] = ["", 0];
    let position: bigint | undefined;
    const lacks = (run?: Run) => run && !found.has(run.runId) && oldest >= ms(run.spawnTime);
    do {
      const pageSize = Math.max(this.#wanted - found.size, this.pageSize);
      const includeTotal = this.counted && !pageToken;
      const page = await runs.listRuns({ filter: this.filter, pageSize, pageToken, includeTotal }, { signal });
      for (const [id, share] of Object.entries(page.shares)) shares.set(id, share);
      total ??= page.total;
      for (const run of page.runs) found.set(run.runId, run);
      position ??= page.position;
      [pageToken, oldest] = [page.nextPageToken, ms(page.runs.at(-1)?.spawnTime)];
    } while (pageToken && found.size < MAX_RUNS && (found.size < this.#wanted || lacks(this.kept)));
    [this.#known, this.more, this.#oldest] = [found, Boolean(pageToken), pageToken ? oldest : 0];
    [this.total, this.shares] = [total, shares];
    this.#unlisted = pageToken ? Math.max(0, Number(total?.runs ?? 0) - found.size) : 0;
    this.#sort();
    return position;
  }

  // A changed run from beyond the loaded pages waits for its page, or the list would have gaps.
  #sort() {
    this.runs = [...this.#known.values()]
      .filter((run) => ms(run.spawnTime) >= this.#oldest)
      .sort((a, b) => ms(b.spawnTime) - ms(a.spawnTime) || collator.compare(b.runId, a.runId));
  }
}
