/**
 * Of a tree's calls that share a long prefix, one goes first, so that the others read it from the cache.
 * They wait before they reserve, so a call that is stopped meanwhile has cost nothing.
 */

import { setTimeout as sleep } from "node:timers/promises";
import type { Path, Prefix } from "./prefixes.js";
import { RULES } from "./rules.js";

const { caching: CACHING } = RULES;
const [WAIT_MS, WARM_MS] = [CACHING.wait_seconds * 1000, CACHING.warm_seconds * 1000];

/** One call's turn to write a prefix. */
class Lead {
  readonly until = performance.now() + WAIT_MS;
  readonly over = new AbortController();
  hasFailed = false;
  /** A guess, for a reply that is not streamed. */
  readableAt = Infinity;
}

/** What is known of one prefix in one tree. */
class Entry {
  seenAt = 0;
  warmUntil = 0;
  lead?: Lead;
  waiting = 0;
  /** The first that sent it. */
  readonly runs = new Set<string>();
  /** By the meter. */
  wasMarked = false;

  get isWarm(): boolean {
    const now = performance.now();
    return now < this.warmUntil || (this.lead !== undefined && this.lead.readableAt <= now);
  }
}

type Known = Prefix & { entry: Entry };

/** In the order in which they were last seen. */
const entries = new Map<string, Entry>();

/** One request's part in it: `wait`, `depart`, and then `begin` if the model answers, and `end`. */
export class Warming {
  readonly #prefixes: Known[];
  readonly #leads = new Map<Known, Lead>();
  #cached: Known[] = []; // What the provider has, once it answers.
  #sentAt = 0;

  constructor(
    private readonly runId: string,
    prefixes: Prefix[],
  ) {
    const [tree] = runId.split(".");
    this.#prefixes = runId ? prefixes.map((prefix) => ({ ...prefix, entry: entryOf(`${tree} ${prefix.digest}`) })) : [];
  }

  /** Follows another call, or else takes the lead. */
  async wait(signal: AbortSignal): Promise<void> {
    const deadline = performance.now() + WAIT_MS;
    for (let cold = this.#cold(); cold.length; cold = this.#cold()) {
      const now = performance.now();
      const lead = cold.map(({ entry }) => entry.lead).findLast((each) => each && each.until > now);
      if (!lead) {
        for (const prefix of cold) this.#leads.set(prefix, (prefix.entry.lead = new Lead()));
        return;
      }
      for (const { entry } of this.#prefixes) entry.waiting++;
      const until = { signal: AbortSignal.any([signal, lead.over.signal]) };
      const isLate = await sleep(Math.max(Math.min(deadline, lead.until) - now, 0), true, until).catch(() => false);
      for (const { entry } of this.#prefixes) entry.waiting--;
      signal.throwIfAborted();
      if (isLate || lead.hasFailed) return;
    }
  }

  /** For a request that is about to be sent. Gives the block to mark, if there is one. */
  depart({ caches, hasFollower }: { caches: boolean; hasFollower: boolean }, streams: boolean): Path {
    if (!caches) {
      this.end();
      return [];
    }
    const chosen = this.#choose(hasFollower);
    this.#sentAt = performance.now();
    this.#cached = this.#prefixes.filter((prefix) => prefix === chosen || !prefix.toMark.length);
    if (chosen?.toMark.length) chosen.entry.wasMarked = true;
    for (const { entry } of this.#prefixes) if (entry.runs.size < CACHING.earlier_runs) entry.runs.add(this.runId);
    for (const [prefix, lead] of this.#leads) {
      if (!this.#cached.includes(prefix)) this.#giveUp(prefix, false);
      else if (!streams) lead.readableAt = this.#sentAt + WAIT_MS / 2;
    }
    return chosen?.toMark ?? [];
  }

  /** The model has begun to answer. */
  begin(): void {
    for (const { entry } of this.#cached) entry.warmUntil = Math.max(entry.warmUntil, this.#sentAt + WARM_MS);
    this.end(false);
  }

  /** After a failure, those that wait are all sent as they came. */
  end(hasFailed = true): void {
    this.#cached = [];
    for (const prefix of this.#leads.keys()) this.#giveUp(prefix, hasFailed);
  }

  /** The prefix whose writing saves the most, or else the longest that a mark has written. */
  #choose(hasFollower: boolean): Known | undefined {
    const warm = this.#prefixes.filter(({ entry }) => entry.isWarm);
    let [best, most] = [warm.findLast(({ entry }) => entry.wasMarked), 0];
    // A mark makes a call dearer, unless the call writes that much anyway.
    const written = this.#prefixes.findLast(({ toMark }) => !toMark.length)?.size ?? 0;
    for (const [prefix, lead] of this.#leads) {
      const { entry, size } = prefix;
      const isShared = entry.runs.size >= CACHING.earlier_runs && !entry.runs.has(this.runId);
      const readers = entry.waiting || Number(isShared && (hasFollower || size <= written));
      const saving = readers * (size - (warm.at(-1)?.size ?? 0));
      if (entry.lead === lead && saving > most) [best, most] = [prefix, saving];
    }
    return best;
  }

  /** Those with enough beyond the cache to be worth a wait. */
  #cold(): Known[] {
    const warm = this.#prefixes.findLast(({ entry }) => entry.isWarm);
    return this.#prefixes.filter(({ size }) => !warm || size >= warm.size + CACHING.least_more_bytes);
  }

  #giveUp(prefix: Known, hasFailed: boolean): void {
    const lead = this.#leads.get(prefix)!;
    this.#leads.delete(prefix);
    if (prefix.entry.lead === lead) prefix.entry.lead = undefined;
    lead.hasFailed = hasFailed;
    lead.over.abort();
  }
}

function entryOf(key: string): Entry {
  const now = performance.now();
  for (const [oldest, { seenAt }] of entries) {
    if (seenAt + WARM_MS >= now) break;
    entries.delete(oldest);
  }
  const entry = entries.get(key) ?? new Entry();
  entries.delete(key);
  entries.set(key, entry);
  entry.seenAt = now;
  return entry;
}
