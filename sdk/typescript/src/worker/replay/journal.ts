/** What a run's code calls on: it makes calls, draws values and ends through its journal. */

import { refusal, type RuntreeError } from "../../errors.js";
import type { Action, Outcome } from "../../gen/runtree/v1/action_pb.js";
import { Deferred, MAX_TIMER_MS } from "../waits.js";
import { type AgentPlace, Digester, inAgent, NO_ARGUMENTS, short } from "./arguments.js";
import { Branches, type Mark, type Place } from "./branches.js";
import { action, Call, NOW, type Step } from "./call.js";
import { storedKey } from "./matcher.js";
import * as mismatches from "./mismatches.js";
import { OldDigests } from "./old-digests.js";
import { DiscreetExchange } from "./secrets.js";

const NOWHERE: Place = { branch: "", isRacing: false };

/** One for each time that a run's code starts from the top. */
export class Journal extends DiscreetExchange {
  readonly branches = new Branches();
  readonly #treeIds = [this.assignment.runId.split(".")[0]!, ...this.assignment.originalTreeIds];
  readonly #digester = new Digester(this.#treeIds, this.outsideSteps);
  readonly #oldDigests = this.matcher.hasOld ? new OldDigests(this.#treeIds) : undefined;

  /** Makes a call, unless the log has it. */
  async call(
    label: string,
    what: Action | Step,
    { dependsOn, signal }: { dependsOn?: readonly unknown[]; signal?: AbortSignal },
    agent?: AgentPlace,
  ): Promise<Outcome> {
    const isStep = "limit" in what;
    this.flushText(0);
    this.secrets.refuseIn(label, label);
    if (!isStep) this.refuseSecretsIn(what, label);
    const args = isStep ? this.#digester.ofStep(dependsOn) : this.#digester.ofAction(what);
    const call = new Call(label, agent ? inAgent(args, agent) : args, what);
    const { mark, ...place } = this.branches.call();
    call.old = isStep
      ? this.#oldDigests?.ofStep(label, dependsOn, mark.old)
      : this.#oldDigests?.ofAction(what);
    try {
      const outcome = this.issue(call, place, signal);
      this.#name(mark, call);
      return await outcome;
    } finally {
      mark.isSettled = true;
      this.#name(mark, call); // It may have got its record meanwhile.
    }
  }

  #name(mark: Mark, call: Call): void {
    [mark.key, mark.landmark] = [storedKey(call), call.landmark];
    mark.isDistinct = !call.args.opaque && call.occurrence === 1;
    if (call.twin || call.originalKey || this.#treeIds.length === 1) mark.formerLandmark = mark.landmark;
  }

  /** A step of Runtree's own, which leaves the code's branches as they are. */
  patch(label: string, step: Step): Promise<Outcome> {
    const call = new Call(label, NO_ARGUMENTS, step);
    call.old = this.#oldDigests?.ofAction(action({ case: undefined }));
    return this.issue(call, NOWHERE);
  }

  /** False if this run, or the one that it is a fork of, got beyond this point before the patch. */
  async isPatched(label: string, mark: Step): Promise<boolean> {
    const record = this.history.find(label);
    const hasPassed = !this.assignment.rehearsal && this.matcher.originals.hasPassed(label);
    if (!record && (this.history.unmatched.size || hasPassed)) return false;
    // Formats 1 and 2 have a step for it. A draw is on record before any later call, which a step may not be.
    if ((record ?? this.matcher.originals.find(label))?.drawn === "") await this.patch(label, mark);
    else this.#draw(new Call(label, NO_ARGUMENTS), NOWHERE, "true");
    return true;
  }

  /** Like a draw, but a fork records its own. */
  pin(label: string, text: string): string {
    return this.#draw(new Call(label, NO_ARGUMENTS), NOWHERE, text, "", false);
  }

  /** Ends a rehearsal's run here, even if a framework catches the error that this gives. */
  diverge(why: string): RuntreeError {
    const error = refusal("DIVERGED", why);
    this.close(action({ case: "mismatch", value: { error: { reason: error.reason, message: why } } }));
    return error;
  }

  /**
   * A call that needs no answer. It gives what the log or the original has, or else records `fresh`.
   * It is known by its branch and that branch's last call, so nothing that happens elsewhere moves its value.
   */
  draw(label: string, fresh: string): string {
    const { before, ...place } = this.branches.draw();
    const after = (landmark: string) => Buffer.from(`${place.branch}\n${landmark}`).toString("hex");
    const parts = before.isSettled && before.isDistinct ? [short(`${before.key} ${++before.draws}`)] : [];
    const call = new Call(label, { ...NO_ARGUMENTS, digest: after(before.landmark), parts });
    if (label !== NOW) return this.#draw(call, place, fresh, after(before.formerLandmark));
    // With no record amid recorded calls, a deploy has added it. The present would be the wrong time there.
    const time = (this.history.unmatched.size && before.time) || fresh;
    return (before.time = this.#draw(call, place, time, after(before.formerLandmark)));
  }

  #draw(call: Call, place: Place, fresh: string, formerDigest = "", inherits = true): string {
    const record = this.lookUp(call, place);
    const twin = call.twin ?? this.matcher.movedDraw(call, formerDigest);
    this.stir();
    if (record) return record.drawn;
    if (this.replaying) this.drawnAnew.set(call.label, call);
    const value = twin && inherits ? twin.drawn : fresh;
    call.number = this.history.newNumber(call);
    this.report({ ...action({ case: "draw", value: { value } }), ...call.identity });
    return value;
  }

  /** For a step that is at work, and reads its key. */
  stepKey(call: Call): string {
    const { keyPrefix, runId } = this.assignment;
    if (this.hasUnsureKey(call)) {
      this.close(mismatches.unsureKey(call));
      throw this.closed.reason;
    }
    this.putOnRecord(call);
    return call.stepKey || (keyPrefix ? `${keyPrefix}/${storedKey(call)}` : `${runId}/${call.number}`);
  }

  /** Ends the run's code with a `finish` or a `continueAsNew`. Its other branches may run last steps. */
  async finish(last: Action): Promise<void> {
    const error = last.kind.case === "finish" ? last.kind.value.error : undefined;
    this.flushText(0);
    if (!this.ended.aborted) {
      this.returning = true;
      await this.nextQuiet(); // Spawns that those are about to make still count.
      if (!this.replaying || !(this.hasHistoryLeft || error)) this.release();
      this.returning = false;
      this.end("the run has ended");
    }
    this.stir();
    const cleanedUp = (this.cleanedUp = new Deferred());
    const allowedMs = Math.min(this.assignment.cleanupSeconds * 1000, MAX_TIMER_MS);
    const late = setTimeout(cleanedUp.resolve, allowedMs).unref();
    await cleanedUp.promise;
    clearTimeout(late);
    this.returning = true;
    this.dropWhatMayBe();
    const first = this.history.firstUnmatched;
    const redrawn = this.drawnAnew.get(first?.callLabel ?? "");
    if (redrawn) return this.close(mismatches.redrawn(redrawn));
    if (first) {
      // It got further the last time, so this is no longer the same code.
      const now = error ? `raises ${error.message}` : "ends before it";
      const where = `${mismatches.was(first)}, and the code now ${now}`;
      return this.close(mismatches.mismatch(where, error?.traceback));
    }
    this.release();
    // Reports are skipped by their count, which an edit may have changed.
    if (this.lastState) this.send(this.lastState);
    if (this.lastLabels) this.send(this.lastLabels);
    this.close(last);
  }
}
