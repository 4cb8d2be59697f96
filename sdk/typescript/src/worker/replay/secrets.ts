/** A run's secrets. Getting one is no call, so it leaves no record, and replay gets today's value. */

import { toBinary } from "@bufbuild/protobuf";
import { type Action, ActionSchema } from "../../gen/runtree/v1/action_pb.js";
import { KnownSecrets, MaskedStream } from "../../known-secrets.js";
import type { Attempt } from "../scope.js";
import { action, type Wait } from "./call.js";
import { CautiousExchange } from "./impasses.js";
import { newMoment } from "./moments.js";

export class DiscreetExchange extends CautiousExchange {
  readonly secrets = new KnownSecrets();
  /** Those that calls are known by. Replay skips steps, so it would not know the ones that they got. */
  protected readonly outsideSteps = new KnownSecrets();
  readonly #streams = new Map<number, [MaskedStream, Action]>(); // By step or 0, with the latest piece.
  #turn?: Promise<unknown>;

  async secret(name: string, attempt?: Attempt): Promise<string> {
    const value = await (attempt ? this.#forStep(name, attempt) : this.#inTurn(name));
    this.secrets.add(name, value);
    if (!attempt) this.outsideSteps.add(name, value);
    return value;
  }

  override report(report: Action): void {
    if (this.secrets.names.size && report.kind.case === "text") return this.#write(report, report.kind.value);
    if (report.report) this.flushText(0); // Numbered reports have to stay in order.
    super.report(report);
  }

  /** Where replay does it too: at the code's next call or its end, or at the end of a step's attempt. */
  flushText(step: number): void {
    const [stream, latest] = this.#streams.get(step) ?? [];
    if (step) this.#streams.delete(step);
    if (stream) this.#passOnText(stream.take(true), latest!);
  }

  refuseSecretsIn(each: Action, what: string): void {
    if (this.secrets.names.size) this.secrets.refuseIn(Buffer.from(toBinary(ActionSchema, each)), what);
  }

  async #forStep(name: string, { call, permit, signal }: Attempt): Promise<string> {
    for (;;) {
      const found = await this.host.findSecret(name, call.number, signal);
      if (typeof found === "string") return found;
      await permit.stepAside(found, signal);
    }
  }

  /** Branches get theirs in the order asked, so they go on in the same order on replay. */
  #inTurn(name: string): Promise<string> {
    this.flushText(0);
    const get = () => this.#forBranch(name);
    return (this.#turn = (this.#turn ?? Promise.resolve()).then(get, get));
  }

  async #forBranch(name: string): Promise<string> {
    try {
      for (;;) {
        const found = await this.#fetch(name);
        if (typeof found === "string") return found;
        this.lacksSecret = true;
        await found(this.ended.aborted ? this.closed : AbortSignal.any([this.ended, this.closed]));
      }
    } finally {
      this.lacksSecret = false;
      newMoment();
      this.stir();
    }
  }

  /** No outcome is delivered meanwhile, so to the code it takes no time. */
  async #fetch(name: string): Promise<string | Wait> {
    // It never settles, so a retry loop cannot spin.
    if (this.closed.aborted) return new Promise<never>(() => {});
    return this.quiet.putOff(() => this.host.findSecret(name, 0, this.closed));
  }

  #write(piece: Action, text: string): void {
    const stream = this.#streams.get(piece.during)?.[0] ?? new MaskedStream(this.secrets);
    this.#streams.set(piece.during, [stream, piece]);
    stream.add(text);
    // Replay skips a numbered report whole, so such a one is kept back whole, and joins the next.
    if (!(piece.report && stream.isInDoubt)) this.#passOnText(stream.take(), piece);
  }

  #passOnText(text: string, { report, during }: Action): void {
    if (text) super.report({ ...action({ case: "text", value: text }), report, during });
  }
}
