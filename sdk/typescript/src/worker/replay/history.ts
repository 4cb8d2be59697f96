/** The calls that a log holds. A record goes to the call with its key, once, and to no other. */

import type { RecordedCall } from "../../gen/runtree/v1/worker_service_pb.js";
import { type Arguments, short, unpack } from "./arguments.js";
import type { Call } from "./call.js";
import { whole } from "./old-digests.js";

/** Calls that have the same key but for its occurrence may have changed places. */
export class Swapped extends Error {}

/** A run's own log. */
export class History {
  readonly unmatched = new Map<number, RecordedCall>();
  readonly byKey = new Map<string, RecordedCall>();
  /** Whether any record is from format 1 or 2. */
  readonly hasOld: boolean;
  /** Whether a question has been asked again, in other words. */
  readonly hasSuperseded: boolean;
  readonly #records: Map<number, RecordedCall>;
  // Those without a key, by their digest and label. The highest come first.
  readonly #old = new Map<string, RecordedCall[]>();
  // The looks, arguments and labels of calls, and of their records, where the looks of the two differ.
  readonly #oddCalls = new Set<string>();
  readonly #oddRecords = new Set<string>();
  readonly #highest: number;
  readonly #taken: Set<number>;

  constructor(recorded: RecordedCall[]) {
    const sorted = recorded.toSorted((a, b) => a.call - b.call);
    const standing = sorted.filter((record) => !record.cancelled?.superseded);
    this.#records = new Map(sorted.map((record) => [record.call, record]));
    for (const record of standing) this.unmatched.set(record.call, record);
    for (const record of standing.reverse()) {
      const { callKey, callLabel, callDigest } = record;
      const name = `${this.oldName(callDigest)} ${callLabel}`;
      if (callKey) this.byKey.set(callKey, record);
      else if (!this.#old.get(name)?.push(record)) this.#old.set(name, [record]);
    }
    this.hasOld = this.#old.size > 0;
    this.hasSuperseded = standing.length < sorted.length;
    this.#highest = sorted.at(-1)?.call ?? 0;
    this.#taken = new Set(this.#records.keys());
  }

  get firstUnmatched(): RecordedCall | undefined {
    const [first] = this.unmatched.values();
    return first;
  }

  match(call: Call): RecordedCall | undefined {
    const known = this.byKey.get(call.key);
    const record = known && this.unmatched.has(known.call) ? known : undefined;
    if ((record && unpack(record.callDigest).looks) !== call.args.looks && this.isSwapped(call, record))
      throw new Swapped();
    return record ? this.take(record) : this.#matchOld(call);
  }

  take(record: RecordedCall): RecordedCall {
    this.unmatched.delete(record.call);
    return record;
  }

  /** The first with this label. */
  find(label: string): RecordedCall | undefined {
    return [...this.#records.values()].find((record) => record.callLabel === label);
  }

  /** Its position, if that is free. So a step that formats 1 and 2 had in flight gets its key again. */
  newNumber(call: Call): number {
    let number = call.position;
    while (this.#taken.has(number)) number++;
    this.#taken.add(number);
    return number;
  }

  /** Not if all calls now look as the last did, as with today's date. Replay has no effect meanwhile. */
  protected isSwapped({ args, label }: Call, record?: RecordedCall): boolean {
    const now = looksOf(args, label);
    if (!record) return this.#oddRecords.has(now);
    const then = looksOf(unpack(record.callDigest), label);
    this.#oddCalls.add(now);
    this.#oddRecords.add(then);
    return this.#oddRecords.has(now) || this.#oddCalls.has(then);
  }

  /** What must agree of a digest from format 2. */
  protected oldName(digest: Uint8Array): string {
    return whole(digest);
  }

  #matchOld(call: Call): RecordedCall | undefined {
    if (!this.hasOld || !call.old) return undefined;
    const inPlace = this.unmatched.get(call.position);
    // Format 1 knows a call only by its place.
    if (inPlace && !inPlace.callDigest.length && inPlace.callLabel === call.label) return this.take(inPlace);
    const record = this.#first(this.oldName(call.old.hash), call.label);
    // A gap is a step that was in flight, which must not take the record of a later one like it.
    const isGap = call.position < this.#highest && !this.#records.has(call.position);
    return record && !isGap ? this.take(record) : undefined;
  }

  #first(digest: string, label: string): RecordedCall | undefined {
    const records = this.#old.get(`${digest} ${label}`) ?? [];
    while (records.length && !this.unmatched.has(records.at(-1)!.call)) records.pop();
    return records.at(-1);
  }
}

/** A fork makes its calls in the order that the original saw their outcomes, so that races end alike. */
export class Originals extends History {
  readonly #turns: Map<RecordedCall | undefined, number>;
  readonly #byLooks = new Map<string, RecordedCall[]>();
  readonly #lastSuccess = new Map<string, number>(); // Of opaque steps, by their branch and looks.
  // The looks of model requests' records that went to an agent with other looks, by their parts and label.
  readonly #lent = new Map<string, string>();

  constructor(recorded: RecordedCall[]) {
    super(recorded);
    this.#turns = new Map(recorded.filter((each) => each.answered).map((record, n) => [record, n]));
    for (const record of this.byKey.values()) {
      const digest = unpack(record.callDigest);
      const looks = looksOf(digest, record.callLabel);
      if (!this.#byLooks.get(looks)?.push(record)) this.#byLooks.set(looks, [record]);
      if (!digest.turn || !record.answered) continue;
      const alike = digest.turn.branch + looks;
      this.#lastSuccess.set(alike, Math.max(record.call, this.#lastSuccess.get(alike) ?? 0));
    }
  }

  get hasMoreToReuse(): boolean {
    for (const record of this.unmatched.values()) if (record.answered) return true;
    return false;
  }

  /** Whether the original did more from here on, without this patch. */
  hasPassed(patch: string): boolean {
    return this.hasMoreToReuse && !this.find(patch);
  }

  /** Whether an opaque step failed, and its branch then had success with one that may be the same work. */
  mayBeMadeGood({ answered, call, callDigest, callKey, callLabel }: RecordedCall): boolean {
    const digest = unpack(callDigest);
    // A call that has rivals gives its name to the branch that follows from it.
    const isLater = (branch = "") => this.#lastSuccess.get(branch + looksOf(digest, callLabel))! > call;
    return !answered && [digest.turn?.branch, short(callKey)].some(isLater);
  }

  /** The record with this key, if no other call has taken it. */
  takeByKey(key: string): RecordedCall | undefined {
    const record = this.byKey.get(key);
    return record && this.unmatched.has(record.call) ? this.take(record) : undefined;
  }

  /** The one record that has a call's looks and parts, if no other call has taken it. */
  takeLike({ args, label }: Call): RecordedCall | undefined {
    const [record, other] = this.#byLooks.get(looksOf(args, label)) ?? [];
    return record && !other && this.unmatched.has(record.call) ? this.take(record) : undefined;
  }

  /** The first, and those of its sort that followed it at once. None if none of them can be reused. */
  whoseTurn(calls: Call[]): Call[] {
    const reusable = calls.filter((call) => this.#turns.has(call.twin));
    const turns = new Map(reusable.map((call) => [this.#turns.get(call.twin)!, call]));
    const found: Call[] = [];
    let turn = [...turns.keys()].reduce((a, b) => Math.min(a, b), Infinity);
    for (let call; (call = turns.get(turn)) && !call.step === !(found[0] ?? call).step; turn++)
      found.push(call);
    return found;
  }

  /** A fork acts on what it reuses, so it cannot wait to see who takes the call's own record. */
  protected override isSwapped({ args, label }: Call, record?: RecordedCall): boolean {
    const alike = (record && this.#byLooks.get(looksOf(args, label))) ?? [];
    if (args.ofAgent && record) this.#lent.set(partsOf(args, label), unpack(record.callDigest).looks);
    else if (args.ofAgent) return this.#mayOwnLentRecord(args, label);
    return alike.some((each) => this.unmatched.has(each.call));
  }

  /** For a request with no record: the agent looks like the one that was lent, or two agents have changed. */
  #mayOwnLentRecord(args: Arguments, label: string): boolean {
    const lent = this.#lent.get(partsOf(args, label));
    const isRival = ({ callDigest, callLabel }: RecordedCall) => {
      const digest = unpack(callDigest);
      return digest.looks !== lent && partsOf(digest, callLabel) === partsOf(args, label);
    };
    return lent !== undefined && (lent === args.looks || [...this.unmatched.values()].some(isRival));
  }

  protected override oldName(digest: Uint8Array): string {
    return Buffer.from(digest).toString("hex");
  }
}

function looksOf(digest: { looks: string; parts: string[] }, label: string): string {
  return `${digest.looks} ${partsOf(digest, label)}`;
}

function partsOf({ parts }: { parts: string[] }, label: string): string {
  return `${parts.join()} ${label}`;
}
