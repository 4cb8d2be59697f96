/** Serves the twins of the Python agents in the folder above, and takes the options of `runtree worker`. */

import { readFileSync } from "node:fs";
import { parseArgs } from "node:util";
import { serve } from "runtree/worker";
import "./basics.js";
import "./blaming.js";
import "./continuing.js";
import "./deciding.js";
import "./exact.js";
import "./files.js";
import "./guarded.js";
import { agents } from "./helpers.js";
import "./interpreter.js";
import "./keeping_back.js";
import "./keeping.js";
import "./labelling.js";
import "./lingering.js";
import { loadAgents } from "./load.js";
import "./own.js";
import "./passing.js";
import "./racing.js";
import "./raising.js";
import "./repairing.js";
import "./replaying.js";
import "./retried.js";
import "./shaped.js";
import "./spending.js";
import "./talking.js";
import "./unseen.js";

const text = { type: "string" } as const;
const { values } = parseArgs({ options: { server: text, capacity: text, "max-concurrent-steps": text } });
const { AGENT_SUFFIX, RUNTREE_DRAIN_SECONDS, RUNTREE_TOKEN, RUNTREE_TLS } = process.env;

await serve({
  agents: AGENT_SUFFIX ? loadAgents(AGENT_SUFFIX) : agents,
  server: values.server,
  capacity: Number(values.capacity),
  maxConcurrentSteps: Number(values["max-concurrent-steps"] ?? 10_000),
  drainSeconds: Number(RUNTREE_DRAIN_SECONDS),
  token: RUNTREE_TOKEN,
  tls: RUNTREE_TLS ? { ca: readFileSync(RUNTREE_TLS) } : false,
});
