/** Whom the meter charges. */

import { createHash, randomBytes } from "node:crypto";
import { refusal, RuntreeError } from "../../errors.js";
import type { Grant, Reserve } from "../../gen/runtree/v1/action_pb.js";
import type { RequestPart } from "../../gen/runtree/v1/adapter_pb.js";
import { withoutKeys } from "../../masking.js";
import { action } from "../replay/call.js";
import type { Journal } from "../replay/journal.js";
import type { Attempt } from "../scope.js";
import { type Bill, FREE } from "./replies.js";
import { RULES } from "./rules.js";

/** Stands between the meter and the budgets, for one caller's request. */
export interface Account {
  /** The provider's own counts of the run's earlier requests. */
  readonly counts: Map<string, number>;
  /** With one, the request may wait for another of that tree to warm the cache. */
  readonly runId?: string;
  /** It wants each request and reply, for the run's transcript. */
  readonly keepsRecord?: boolean;
  /** Waits for room, or throws a refusal. */
  reserve(request: Reserve, signal: AbortSignal): Promise<Grant>;
  settle(id: string, bill: Bill): void;
}

/** Of a run's earlier requests: the provider's counts, and the digests of their parts. */
const earlier = new WeakMap<Journal, { counts: Map<string, number>; parts: Set<string> }>();

/** Charges the run whose step is at work. What is open when its attempt ends is charged in full. */
export class StepAccount implements Account {
  readonly counts: Map<string, number>;
  readonly runId: string;
  readonly keepsRecord = true;
  readonly #onRecord: Set<string>;

  constructor(
    private readonly journal: Journal,
    private readonly attempt: Attempt,
  ) {
    this.runId = journal.assignment.runId;
    if (!earlier.has(journal)) earlier.set(journal, { counts: new Map(), parts: new Set() });
    ({ counts: this.counts, parts: this.#onRecord } = earlier.get(journal)!);
  }

  /** It waits without the step's permit. If there can never be room, the run fails. */
  async reserve(request: Reserve, signal: AbortSignal): Promise<Grant> {
    const { journal, attempt } = this;
    const [id, until] = [randomBytes(8).toString("hex"), AbortSignal.any([signal, journal.stopping])];
    if (attempt.over) throw notInStep();
    until.throwIfAborted();
    journal.putOnRecord(attempt.call);
    const parts = request.parts.map((part) => this.#unlessOnRecord(part));
    const value = { ...request, id, parts, limit: attempt.call.step?.limit ?? "" };
    const asking = { ...action({ case: "reserve", value }), during: attempt.call.number };
    const grant = await journal.host.reserve(asking, attempt.permit, until).catch(() => {
      this.settle(id, FREE); // It may have been granted meanwhile, but nothing was sent.
      throw until.reason;
    });
    if (grant.error) throw refusal(grant.error.reason, grant.error.message, grant.error.field);
    for (const { digest } of parts) this.#onRecord.add(digest.join());
    return grant;
  }

  settle(id: string, bill: Bill): void {
    const reply = recordable(this.journal.secrets.masked(bill.reply ?? ""));
    this.journal.send(action({ case: "settle", value: { id, ...bill, reply } }));
  }

  #unlessOnRecord(part: RequestPart): RequestPart {
    const json = this.journal.secrets.masked(part.json);
    const digest = createHash("sha256").update(json).digest().subarray(0, 12);
    return { ...part, digest, json: this.#onRecord.has(digest.join()) ? "" : recordable(json) };
  }
}

function recordable(json: string): string {
  return Buffer.byteLength(json) > RULES.record.max_part_bytes ? "" : withoutKeys(json);
}

export function notInStep(): RuntreeError {
  return new RuntreeError("NOT_IN_STEP", "call a model inside ctx.step: replay would make the call again");
}
