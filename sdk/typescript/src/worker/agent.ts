/** What an agent is. */

import { create } from "@bufbuild/protobuf";
import { type WorkerAgent, WorkerAgentSchema } from "../gen/runtree/v1/worker_service_pb.js";
import { toInt64 } from "../specs.js";
import type { Context } from "./context.js";
import { checkText, objectPayload } from "../values.js";
import type { Json } from "./json.js";
import { checkNames } from "./options.js";
import { type Schema, toJsonSchema } from "./schemas.js";

/** Rules for an agent's descendants: the fields of runtree.v1.SpawnPolicy. */
export interface SpawnPolicy {
  forbidNesting?: boolean;
  requireTools?: boolean;
  minPromptChars?: number;
  defaultWallSeconds?: number;
  maxWallSeconds?: number;
  maxChildren?: number;
  holdAboveChildren?: number;
  holdAboveCostMicros?: number;
}

export interface AgentOptions {
  name: string;
  description?: string;
  /** A JSON Schema that the server checks `params` against. By default, that of `input`. */
  inputSchema?: object;
  spawnPolicy?: SpawnPolicy;
  /** The name of a `[limits.NAME]` table in the server's settings, which then queues its runs. */
  limit?: string;
}

/** It is spawned with an `In`, and its result's value is an `Out`. */
export interface Agent<In = never, Out = unknown> extends Readonly<AgentOptions> {
  readonly input?: Schema;
  readonly output?: Schema;
  readonly run: (ctx: Context, input: never) => unknown;
  /** Only for the compiler. */
  readonly types?: (input: In) => Out;
}

type Code<In, Out> = (ctx: Context, input: In) => Out | Promise<Out>;

/**
 * Defines an agent. Its code gets the prompt or, with `input`, the params as that schema parses them.
 * Text that it returns is the run's `finalText`, and other data is its `structured` result.
 */
export function agent<Given, In, Out>(
  options: AgentOptions & { input: Schema<In, Given>; output: Schema<Out> },
  run: Code<In, NoInfer<Out>>,
): Agent<Given, Out>;
export function agent<Given, In, Out>(
  options: AgentOptions & { input: Schema<In, Given>; output?: undefined },
  run: Code<In, Out>,
): Agent<Given, Json<Out>>;
export function agent<Out>(
  options: AgentOptions & { input?: undefined; output: Schema<Out> },
  run: Code<string, NoInfer<Out>>,
): Agent<string, Out>;
export function agent<Out>(
  options: AgentOptions & { input?: undefined; output?: undefined },
  run: Code<string, Out>,
): Agent<string, Json<Out>>;
export function agent(options: AgentOptions & Pick<Agent, "input" | "output">, run: Agent["run"]): Agent {
  checkNames(options, "name description input output inputSchema spawnPolicy limit");
  if (typeof run !== "function") throw new TypeError("agent() needs a function: async (ctx, prompt) => ...");
  const defined = { ...options, run };
  describe(defined); // So that a mistake shows where the agent is defined.
  return defined;
}

export function describe({ name, description, input, inputSchema, spawnPolicy = {}, limit = "" }: Agent): WorkerAgent {
  checkNames(
    spawnPolicy,
    "forbidNesting requireTools minPromptChars defaultWallSeconds maxWallSeconds maxChildren " +
      "holdAboveChildren holdAboveCostMicros",
  );
  const holdAboveCostMicros = toInt64(spawnPolicy.holdAboveCostMicros ?? 0, "holdAboveCostMicros");
  return create(WorkerAgentSchema, {
    name: checkText(name, "name"),
    description,
    limit: checkText(limit, "limit"),
    inputSchemaPayload: objectPayload(toJsonSchema(inputSchema ?? input ?? {}) ?? {}, "inputSchema"),
    spawnPolicy: { ...spawnPolicy, holdAboveCostMicros },
  });
}
