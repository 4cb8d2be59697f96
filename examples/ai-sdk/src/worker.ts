import { serve } from "runtree/worker";
import { support } from "./durable.js";

await serve({ agents: [support], server: process.env.RUNTREE_SERVER });
