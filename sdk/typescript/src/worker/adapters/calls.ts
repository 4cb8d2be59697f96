/** A framework's work as steps, and its approvals as questions. */

import { refusal, RuntreeError } from "../../errors.js";
import type { Action } from "../../gen/runtree/v1/action_pb.js";
import { Verdict } from "../../gen/runtree/v1/talk_pb.js";
import { fromPayload, objectPayload } from "../../values.js";
import { answer, refusalInWords, shortName, unlessRefused } from "../outcomes.js";
import type { AgentPlace } from "../replay/arguments.js";
import { action, QUESTION } from "../replay/call.js";
import type { Journal } from "../replay/journal.js";
import { Callers } from "../replay/unwinding.js";
import { type Attempt, scope } from "../scope.js";
import { type About, StepCall, type StepOptions } from "../steps.js";

/** A reply broke off or was cut short. Its text is taken back, and it is asked for again. */
export class Unfinished extends Error {}

type Work<T> = (signal: AbortSignal) => Promise<T>;

/** An approval with other `edited` arguments, or a refusal with a `message` for the model. */
export type Approval = { approved: true; edited?: unknown } | { approved: false; message: string };

export function argumentsAsJson(input: unknown): string {
  return JSON.stringify(input ?? {}, (_, value: unknown) =>
    typeof value === "bigint" ? String(value) : value,
  );
}

/** Makes calls for the place where it was made: a framework's streams do not carry that along. */
export class Calls {
  constructor(private readonly place: { journal: Journal; attempt?: Attempt }) {}

  /** There, calls are a part of that step, and nobody can be asked. */
  get inStep(): boolean {
    return Boolean(this.place.attempt);
  }

  within<T>(code: () => T): T {
    return scope.run(this.place, code);
  }

  /** `send` makes the request under a `Meter`, and gives the whole reply as JSON data. */
  async model<T>(name: string, send: Work<T>, options: StepOptions, agent?: AgentPlace): Promise<T> {
    try {
      return await this.#step(name, send, options, { modelCall: true }, agent);
    } catch (error) {
      // So that the run fails with this reason, and not with STEP_ERROR.
      throw error instanceof RuntreeError
        ? Object.assign(refusal(error.reason, error.message), { cause: error })
        : error;
    }
  }

  tool<T>(tool: string, toolCallId: string, input: unknown, run: Work<T>, options: StepOptions): Promise<T> {
    const toolArguments = this.place.journal.secrets.masked(argumentsAsJson(input));
    // Inside a step it has no step of its own, at which a rehearsal would stop it.
    if (this.inStep && this.place.journal.assignment.rehearsal && !options.readOnly) {
      const why = `it would have run the tool ${tool} with ${toolArguments}, which is not read_only`;
      return Promise.reject(this.place.journal.diverge(why));
    }
    return this.#step(tool, run, options, { tool, toolCallId, toolArguments });
  }

  /** Not for inside a step. Other arguments have to match `schema`. */
  async approve(tool: string, input: unknown, schema: object, signal?: AbortSignal): Promise<Approval> {
    const value = {
      tool,
      toolArguments: argumentsAsJson(input),
      schemaPayload: objectPayload(schema, "schema"),
    };
    const said = answer(await this.#call(QUESTION, action({ case: "ask", value }), { signal }), "answer");
    if (said.verdict === Verdict.APPROVED)
      return { approved: true, edited: fromPayload(said.valuePayload, Number) };
    return { approved: false, message: `The call was not made: ${refusalInWords(said)}` };
  }

  async #step<T>(name: string, work: Work<T>, options: StepOptions, about: About, agent?: AgentPlace) {
    const { journal, attempt } = this.place;
    if (attempt)
      return this.within(() => work(AbortSignal.any([attempt.signal, options.signal ?? attempt.signal])));
    name = shortName(name, "name");
    const step = new StepCall(journal, name, ({ signal }) => work(signal), options, new Callers(), about);
    return step.result(await this.#call(`the step '${name}'`, step, options, agent)) as T;
  }

  async #call(label: string, what: Action | StepCall, options: StepOptions, agent?: AgentPlace) {
    return unlessRefused(await this.within(() => this.place.journal.call(label, what, options, agent)));
  }
}
