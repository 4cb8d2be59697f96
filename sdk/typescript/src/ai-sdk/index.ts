/** Makes `generateText` and `streamText` of Vercel's AI SDK durable, and holds them to the tree's budgets. */

import type {
  generateText,
  ModelMessage,
  OutputInterface,
  PrepareStepFunction,
  StepResult,
  streamText,
  ToolSet,
} from "ai";
import { RuntreeError } from "../errors.js";
import { Calls } from "../worker/adapters/calls.js";
import { type Memory, remember } from "../worker/adapters/memory.js";
import type { Context } from "../worker/context.js";
import { checkNames } from "../worker/options.js";
import { sha256 } from "../worker/replay/arguments.js";
import type { Journal } from "../worker/replay/journal.js";
import { Keys } from "../worker/replay/keys.js";
import { scope } from "../worker/scope.js";
import { dialect, gist, recalled, toJson, toRemember } from "./messages.js";
import { recorded, type Said } from "./model.js";
import { type Instance, instanceOf } from "./requests.js";
import { delegation, Tools } from "./tools.js";

// Each lets something happen that no step records.
const UNRECORDED = ["experimental_steering", "experimental_toolCallers"];
const DEFAULT_RETRIES = 2; // As the AI SDK has it.

type Data = Record<string, unknown>;
type Options<T extends ToolSet, C extends Data, O extends OutputInterface> = Parameters<
  typeof generateText<T, C, O>
>[0] &
  Parameters<typeof streamText<T, C, O>>[0];
type AnyOptions = Options<ToolSet, Data, OutputInterface>;

export interface DurableOptions {
  /** Names the steps of its model calls, and its messages in a conversation. The default is `agent`. */
  name?: string;
  /** False for an agent that is to begin each turn of a conversation afresh. */
  remember?: boolean;
  /** Tools that are no steps, so that they can use `ctx` or run a durable agent. Replay runs them again. */
  delegates?: readonly string[];
}

const runs = new WeakMap<Journal, Keys>();

/**
 * Goes around the options of one call of `generateText` or `streamText`. Each model request is then a step under
 * the tree's budgets, and each tool call a step. Outside a run it gives the options back as they are.
 */
export function durable<
  T extends ToolSet,
  C extends Data = Data,
  O extends OutputInterface = OutputInterface<string, string, never>,
>(ctx: Context | undefined, options: Options<T, C, O>, own: DurableOptions = {}): Options<T, C, O> {
  checkNames(own, "name remember delegates");
  const place = scope.getStore();
  if (!place) return options;
  if (!ctx) throw new TypeError("in a run, durable() needs that run's ctx");
  const unrecorded = UNRECORDED.find((name) => (options as Data)[name] != null);
  if (unrecorded) throw new TypeError(`Runtree cannot record what ${unrecorded} does`);
  const run = new AgentRun(ctx, place.journal, new Calls(place), options as unknown as AnyOptions, own);
  return { ...options, ...run.hooks() };
}

/** One call of `generateText` or `streamText`. */
class AgentRun {
  readonly #name: string;
  readonly #input: string;
  readonly #section: string;
  readonly #remembers: boolean;
  readonly #model: Instance;
  readonly #failed = new AbortController();
  readonly #signal: AbortSignal;
  readonly #tools: Tools;
  #memory?: Memory<ModelMessage>;
  #said: ModelMessage[] = [];

  constructor(
    private readonly ctx: Context,
    private readonly journal: Journal,
    private readonly calls: Calls,
    private readonly options: AnyOptions,
    private readonly own: DurableOptions,
  ) {
    this.#name = own.name ?? "agent";
    this.#model = instanceOf(options.model);
    const { prompt, messages } = options;
    this.#input = typeof prompt === "string" ? prompt : gist(prompt ?? messages ?? []);
    this.#section = calls.inStep ? "" : this.#identify();
    this.#remembers = own.remember !== false && !calls.inStep && !delegation.getStore();
    const stop = ctx.signal.aborted ? undefined : ctx.signal; // Code that cleans up may still call a model.
    this.#signal = AbortSignal.any([this.#failed.signal, stop, options.abortSignal].filter((each) => !!each));
    this.#tools = new Tools(calls, this.#signal);
  }

  hooks() {
    const { tools, toolApproval, onStepFinish, onStepEnd = onStepFinish } = this.options;
    return {
      model: this.#model,
      maxRetries: 0, // The steps try again, as they can take back the text of a failed attempt.
      abortSignal: this.#signal,
      tools: tools && this.#tools.recorded(tools, this.own.delegates ?? []),
      toolApproval: this.#tools.asking(toolApproval),
      prepareStep: this.#prepare,
      onStepEnd: (step: StepResult<ToolSet, Data>) => {
        this.#save(step.response.messages);
        return onStepEnd?.(step);
      },
    };
  }

  /** Runs with the same input are known by their order. Later ones also by their agent, so that a swap shows. */
  #identify(): string {
    const { instructions, system } = this.options;
    const known = toJson([delegation.getStore(), this.#name, this.#input]);
    runs.set(this.journal, runs.get(this.journal) ?? new Keys());
    const occurrence = runs.get(this.journal)!.count("", sha256(known));
    const agent = occurrence > 1 ? [this.#model.modelId, instructions ?? system] : [];
    return toJson([delegation.getStore(), occurrence, ...agent]);
  }

  readonly #prepare: PrepareStepFunction<ToolSet, Data> = async (step) => {
    const isFirst = step.stepNumber === 0;
    if (isFirst && this.#remembers) await this.#recall(step.initialMessages);
    this.#said = [...step.initialMessages, ...step.responseMessages];
    this.#save([]);
    // The AI SDK carries a step's messages on to the next.
    const all = isFirst ? [...recalled(this.#memory?.earlier ?? []), ...step.messages] : step.messages;
    const ordered = isFirst && this.#memory?.earlier.length ? instructionsFirst(all) : all;
    const prepared = await this.options.prepareStep?.({ ...step, messages: ordered });
    const messages = prepared?.messages ?? ordered;
    const reply = [this.#name, this.#input, step.stepNumber];
    const chosen = prepared?.model && prepared.model !== step.model ? instanceOf(prepared.model) : this.#model;
    const model = recorded(this.calls, chosen, {
      name: this.#name,
      dependsOn: [...reply, gist(messages)],
      section: this.#section,
      retries: this.options.maxRetries ?? DEFAULT_RETRIES,
      write: (text) => void (text && !this.calls.inStep && this.ctx.emit(Buffer.from(text).toString())),
      replied: (parts) => {
        this.#tools.follow([...reply, this.#section], parts);
        this.#save(callsIn(parts));
      },
      failed: (error) => {
        this.#memory?.failed(error);
        this.#memory = undefined;
        // Or `streamText` would only log it, and pass off the reply before it as the answer.
        if (error instanceof RuntreeError || !this.options.onError) this.#failed.abort(error);
      },
    });
    return { ...prepared, messages, model };
  };

  async #recall(given: ModelMessage[]): Promise<void> {
    const complete = async (instructions: string, text: string) => {
      const recording = {
        name: "summary",
        dependsOn: [this.#name, text],
        retries: DEFAULT_RETRIES,
        write() {},
      };
      const { content } = await recorded(this.calls, this.#model, recording).doGenerate({
        prompt: [
          { role: "system", content: instructions },
          { role: "user", content: [{ type: "text", text }] },
        ],
        headers: this.options.headers,
        abortSignal: this.#signal,
      });
      return content.map((part) => (part.type === "text" ? part.text : "")).join("");
    };
    const hasHistory = given.some(({ role }) => role === "assistant");
    const { system, instructions = system, tools = {} } = this.options;
    const agent = { name: this.#name, looks: toJson([instructions, Object.keys(tools)]), hasHistory };
    this.#memory = await remember(this.journal, agent, { ...dialect, complete });
  }

  /** After a stop, the AI SDK makes errors of the open calls, though they may have had their effect. */
  #save(latest: ModelMessage[]): void {
    if (!this.#signal.aborted) this.#memory?.save(toRemember([...this.#said, ...latest]));
  }
}

function instructionsFirst(messages: ModelMessage[]): ModelMessage[] {
  return messages.toSorted((a, b) => Number(b.role === "system") - Number(a.role === "system"));
}

/** Until their results are in, this stands for the reply. */
function callsIn(parts: Said[]): ModelMessage[] {
  const calls = parts.filter((part) => part.type === "tool-call");
  const content = calls.map(({ type, toolCallId, toolName, input }) => ({
    type,
    toolCallId,
    toolName,
    input: parsed(input),
  }));
  return [{ role: "assistant", content }];
}

function parsed(input: string): unknown {
  try {
    return JSON.parse(input);
  } catch {
    return {};
  }
}
