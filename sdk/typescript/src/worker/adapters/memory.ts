/**
 * Carries a framework's messages from one turn of a conversation to the next.
 *
 * Each run of an agent begins with what the earlier turns left, and adds a stretch of its own. Nothing tells
 * that a run has been given up, so a stretch is closed when it is read.
 */

import { fields } from "../metered/rules.js";
import { action } from "../replay/call.js";
import type { Journal } from "../replay/journal.js";
import { type Dialect, READ, shortened, tokens } from "./summaries.js";

const [UNKNOWN_WINDOW, MIN_WINDOW] = [32_768, 512];
const MAX_NAMESAKES = 16;
// Each turn's start has a copy of every small change. Past this they are joined, and a large one is shared.
const LOOSE_BYTES = 32 * 1024;
const NO_RESULT =
  "That turn ended before this call's result was taken in, so it may or may not have had its effect.";
const NO_ANSWER = "[That turn ended here, with no answer.]";
const REFUSALS: unknown[] = [400, 413, 422];
const TOO_LONG = /context.(length|size|window)|too (long|large)/i;

/** One run of an agent's. */
export interface Memory<M> {
  /** The messages of the earlier turns. */
  earlier: M[];
  /** Takes all that this run has added so far. Only what has changed is recorded. */
  save(messages: M[]): void;
  /** For a model call that has failed. What the provider refused is dropped, or it would refuse each turn. */
  failed(error: unknown): void;
}

/** This turn's histories, by their agents' names and looks. */
const turns = new WeakMap<Journal, Map<string, Map<string, History<unknown>>>>();

/**
 * Undefined where there is nothing to carry. Agents of one name that differ in `looks` are told apart by the
 * order in which a turn first runs them. One whose first run in a turn `hasHistory` leaves that to its caller.
 */
export async function remember<M>(
  journal: Journal,
  agent: { name: string; looks: string; hasHistory: boolean },
  dialect: Dialect<M>,
): Promise<Memory<M> | undefined> {
  if (!journal.assignment.remembers) return undefined;
  const name = [...agent.name].slice(0, 50).join("");
  const turn = turns.get(journal) ?? new Map<string, Map<string, History<unknown>>>();
  const namesakes = turn.get(name) ?? new Map<string, History<unknown>>();
  turns.set(journal, turn.set(name, namesakes));
  if (!namesakes.has(agent.looks) && namesakes.size < MAX_NAMESAKES) {
    const history = new History<unknown>(journal, `${name} ${namesakes.size + 1}`, dialect, agent.hasHistory);
    namesakes.set(agent.looks, history);
  }
  return (namesakes.get(agent.looks) as History<M> | undefined)?.open();
}

/** What one agent remembers. */
class History<M> {
  readonly #messages: M[];
  readonly #window: number;
  readonly #isLoose: boolean;
  #prepared?: Promise<M[]>;
  #stretches: number;
  #changes = 0;

  constructor(
    private readonly journal: Journal,
    private readonly name: string,
    private readonly dialect: Dialect<M>,
    private readonly isTheCallers: boolean,
  ) {
    const changes = journal.assignment.memory.filter((each) => each.name === name);
    const stretches = new Map<number, M[]>();
    for (const { stretch, kept, messages } of changes)
      stretches.set(stretch, [
        ...(stretches.get(stretch) ?? []).slice(0, kept),
        ...(JSON.parse(messages) as M[]),
      ]);
    const numbers = [...stretches.keys()].sort((a, b) => a - b);
    this.#messages = numbers.flatMap((number) => this.#closed(stretches.get(number)!));
    this.#window = Number(changes.findLast((each) => each.contextWindow)?.contextWindow ?? UNKNOWN_WINDOW);
    this.#isLoose =
      changes.reduce((sum, each) => sum + (each.stretch && each.messages.length), 0) > LOOSE_BYTES;
    this.#stretches = numbers.at(-1) ?? 0;
    if (isTheCallers && this.#messages.length) this.#send({ contextWindow: this.#window }, []);
  }

  async open(): Promise<Memory<M> | undefined> {
    if (this.isTheCallers) return undefined;
    const stretch = ++this.#stretches;
    const earlier = await (this.#prepared ??= this.#prepare());
    let saved: M[] = [];
    const save = (messages: M[]) => {
      const differs = messages.findIndex((each, n) => JSON.stringify(each) !== JSON.stringify(saved[n]));
      const kept = differs < 0 ? messages.length : differs;
      if (differs >= 0 || kept < saved.length) this.#send({ stretch, kept }, messages.slice(kept));
      else this.#changes++; // As messages with times may differ on replay.
      saved = messages;
    };
    const failed = (error: unknown) => {
      if (!REFUSALS.includes(fields(error).statusCode)) return;
      this.#learn(error, tokens(this.dialect, [...earlier, ...saved]));
      save(saved.slice(0, saved.findLastIndex((each) => this.dialect.role(each) === "assistant") + 1));
    };
    return { earlier, save, failed };
  }

  async #prepare(): Promise<M[]> {
    try {
      const short = await shortened(this.dialect, this.#messages, this.#window);
      if (short !== this.#messages || this.#isLoose) this.#send({ contextWindow: this.#window }, short);
      return short;
    } catch (error) {
      this.#prepared = undefined;
      if (REFUSALS.includes(fields(error).statusCode)) this.#learn(error, Math.floor(this.#window * READ));
      throw error;
    }
  }

  #closed(stretch: M[]): M[] {
    const closed = this.dialect.close(stretch, NO_RESULT);
    const isOpen = closed.length && this.dialect.role(closed.at(-1)!) !== "assistant";
    return isOpen ? [...closed, this.dialect.say("assistant", NO_ANSWER)] : closed;
  }

  /** A refusal for size shows that the window is smaller than the server's settings say. */
  #learn(refusal: unknown, size: number): void {
    if (TOO_LONG.test(String(refusal)) && size < this.#window)
      this.#send({ stretch: ++this.#stretches, contextWindow: Math.max(size, MIN_WINDOW) }, []);
  }

  #send(change: { stretch?: number; kept?: number; contextWindow?: number }, data: M[]): void {
    const { name, journal } = this;
    const [messages, contextWindow] = [
      journal.secrets.masked(JSON.stringify(data)),
      BigInt(change.contextWindow ?? 0),
    ];
    const value = { ...change, name, number: ++this.#changes, messages, contextWindow };
    journal.report(action({ case: "remember", value }));
  }
}
