/** Serves a TypeScript file of the suite's agents, or runs its `outside`. The bundler says which file. */

import { parseArgs } from "node:util";
import { serve } from "runtree/worker";
import { agents, outside } from "suite-agents";

const text = { type: "string" } as const;
const { values } = parseArgs({ options: { server: text, capacity: text, prompt: text, params: text } });

if (values.server) await serve({ agents, server: values.server, drainSeconds: 0.2 });
else console.log(await outside(values.prompt!, JSON.parse(values.params!) as never));
