/** Makes steps of the calls of tools, and questions of their approvals. */

import { AsyncLocalStorage } from "node:async_hooks";
import { asSchema, type GenericToolApprovalFunction, type ToolApprovalStatus, type ToolSet } from "ai";
import { argumentsAsJson, type Calls } from "../worker/adapters/calls.js";
import { fields } from "../worker/metered/rules.js";
import type { Said } from "./model.js";

type Decide = GenericToolApprovalFunction<ToolSet, never, never>;
type Execute = (input: unknown, options: { toolCallId: string; abortSignal?: AbortSignal }) => unknown;

/** The call of the delegating tool that the code runs in. */
export const delegation = new AsyncLocalStorage<string>();

/** For one run of an agent. */
export class Tools {
  #reply: unknown[] = [];
  readonly #written = new Map<string, string>(); // Arguments as the model wrote them, without any defaults.
  readonly #edited = new Map<string, unknown>();

  constructor(
    private readonly calls: Calls,
    private readonly signal: AbortSignal,
  ) {}

  /** Later calls are those of this reply. Not every provider's ids are unique beyond that. */
  follow(reply: unknown[], parts: Said[]): void {
    this.#reply = reply;
    this.#edited.clear();
    for (const part of parts) if (part.type === "tool-call") this.#written.set(part.toolCallId, part.input);
  }

  recorded(tools: ToolSet, delegates: readonly string[]): ToolSet {
    const unknown = delegates.find((name) => !Object.hasOwn(tools, name));
    if (unknown) throw new TypeError(`delegates names ${unknown}, which is not among the tools`);
    const entries = Object.entries(tools).map(([name, tool]) => {
      if (fields(tool).isProviderExecuted)
        throw new TypeError(`the provider runs the tool ${name}, so Runtree cannot record its calls`);
      const execute = (tool.execute as Execute | undefined)?.bind(tool);
      const readOnly = fields(tool).readOnly === true;
      return [
        name,
        execute
          ? { ...tool, execute: this.#recorded(name, execute, delegates.includes(name), readOnly) }
          : tool,
      ];
    });
    return Object.fromEntries(entries) as ToolSet;
  }

  /** Stands in for `toolApproval`. Where that or `needsApproval` would end the loop, it asks a person. */
  asking(configured: unknown): Decide {
    return async (asked) => {
      const { toolName, toolCallId, input } = asked.toolCall as {
        toolName: string;
        toolCallId: string;
        input: unknown;
      };
      const [status, tool] = [await statusOf(configured, asked), asked.tools![toolName]!];
      if ((typeof status === "object" ? status.type : status) !== "user-approval" || !tool.execute)
        return status;
      if (this.calls.inStep)
        throw new Error(
          `${toolName} needs approval, which a step cannot ask for: name the tool that runs this agent in delegates`,
        );
      const schema = asSchema<unknown>(tool.inputSchema);
      const said = await this.calls.approve(toolName, input, await schema.jsonSchema, this.signal);
      if (!said.approved) return { type: "denied", reason: said.message };
      if (said.edited === undefined) return "approved";
      const checked = (await schema.validate?.(said.edited)) ?? { success: true, value: said.edited };
      if (!checked.success)
        return { type: "denied", reason: `The call was not made: ${checked.error.message}` };
      this.#edited.set(toolCallId, checked.value);
      this.#written.set(toolCallId, JSON.stringify(said.edited));
      return "approved";
    };
  }

  #recorded(name: string, execute: Execute, isDelegate: boolean, readOnly: boolean): Execute {
    return (given, options) => {
      const { toolCallId: id, abortSignal: signal } = options;
      const input = this.#edited.get(id) ?? given;
      const dependsOn = [this.#reply, name, id, this.#written.get(id) ?? argumentsAsJson(input)];
      if (isDelegate) {
        const run = () => lastOf(execute(input, options));
        return this.calls.within(() => delegation.run(JSON.stringify(dependsOn), run));
      }
      const run = (abortSignal: AbortSignal) => lastOf(execute(input, { ...options, abortSignal }));
      return this.calls.tool(name, id, input, run, { dependsOn, signal, readOnly });
    };
  }
}

/** As the AI SDK decides: `toolApproval` comes before the tool's own `needsApproval`. */
async function statusOf(configured: unknown, asked: Parameters<Decide>[0]): Promise<ToolApprovalStatus> {
  if (typeof configured === "function") return (configured as Decide)(asked);
  const { toolName, toolCallId, input } = asked.toolCall as {
    toolName: string;
    toolCallId: string;
    input: unknown;
  };
  const { messages, runtimeContext } = asked;
  const context = fields(asked.toolsContext)[toolName];
  const options = { toolCallId, messages, runtimeContext, context, toolContext: context };
  const decided = (rule: unknown) => (typeof rule === "function" ? (rule as Execute)(input, options) : rule);
  const own = Object.hasOwn(fields(configured), toolName) ? fields(configured)[toolName] : undefined;
  if (own != null) return (await decided(own)) as ToolApprovalStatus;
  return (await decided(fields(asked.tools![toolName]).needsApproval)) ? "user-approval" : undefined;
}

/** A tool may yield results, of which the last one counts. */
async function lastOf(result: unknown): Promise<unknown> {
  if (!(Symbol.asyncIterator in Object(result))) return result;
  let last: unknown;
  for await (last of result as AsyncIterable<unknown>);
  return last;
}
