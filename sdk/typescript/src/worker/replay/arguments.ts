/** What counts of a call's arguments: their plain data, written as text that is the same in every process. */

import { createHash } from "node:crypto";
import { File } from "../../file.js";
import type { Action } from "../../gen/runtree/v1/action_pb.js";
import type { KnownSecrets } from "../../known-secrets.js";
import { fromPayload } from "../../values.js";
import { SecretStr } from "../secret.js";

const [PART_DIGITS, MAX_PARTS] = [8, 16];
export const NO_LOOKS = "0".repeat(PART_DIGITS);

/** `digest` goes into the call's key. The rest tells what has changed. All hashes are in hex. */
export interface Arguments {
  digest: string;
  names: string[];
  /** A short hash for each name. */
  parts: string[];
  /** Of what does not count: instances, and the order of keys. */
  looks: string;
  /** The call depends on more than the digest covers. */
  opaque: boolean;
  /** It is a model request of a framework's agent. */
  ofAgent?: boolean;
}

/** Which run of a framework's agent a request is in, and what tells that agent from others with its input. */
export interface AgentPlace {
  section: string;
  looks: string;
}

/** The section is in the key and in no part, so that the looks show when two sections have changed places. */
export function inAgent(args: Arguments, { section, looks }: AgentPlace): Arguments {
  return { ...args, digest: args.digest + hash(section), looks: short(looks), ofAgent: true };
}

/** When an opaque step was issued, as short hashes. Code that came the same way has the same data. */
export interface Turn {
  branch: string;
  /** Of the outcomes of steps that the code had had. */
  seen: string;
  /** Of its other outcomes, which a fork may get at other moments. */
  heard: string;
}

export const NO_ARGUMENTS: Arguments = { digest: "", names: [], parts: [], looks: NO_LOOKS, opaque: false };
/** Those of a step without `dependsOn`. */
export const UNKNOWN: Arguments = { ...NO_ARGUMENTS, opaque: true };

export function short(data: string | Uint8Array): string {
  return hash(data).slice(0, PART_DIGITS);
}

/** As the log keeps them. An odd byte at the end shows that there is a turn. */
export function pack({ looks, parts }: Arguments, turn?: Turn): Uint8Array {
  const tail = turn ? [turn.branch, turn.seen, turn.heard, "00"] : [];
  return Buffer.from([looks, ...parts, ...tail].join(""), "hex");
}

export function unpack(digest: Uint8Array): { looks: string; parts: string[]; turn?: Turn } {
  const [looks = NO_LOOKS, ...parts] = Buffer.from(digest).toString("hex").match(/.{8}/g) ?? [];
  if (digest.length % 2 === 0) return { looks, parts };
  const [branch = "", seen = "", heard = ""] = parts.splice(-3);
  return { looks, parts, turn: { branch, seen, heard } };
}

/** One run's. Run ids count without the id of their tree, or of the trees that it is a fork of. */
export class Digester {
  readonly #firstLooks = new WeakMap<object, string>();

  /** A secret counts by its name. So the log has no hash of it, and it may be replaced. */
  constructor(
    private readonly treeIds: string[],
    private readonly secrets?: KnownSecrets,
  ) {}

  ofStep(dependsOn?: readonly unknown[]): Arguments {
    if (!dependsOn) return UNKNOWN;
    return this.#of(Object.fromEntries(Array.from(dependsOn, (value, n) => [`dependsOn[${n}]`, value])));
  }

  /** What makes it the call that it is. Timeouts, lengths of sleeps, budgets and labels do not. */
  ofAction({ kind }: Action): Arguments {
    switch (kind.case) {
      case "spawn": {
        const { children } = kind.value;
        const options = children.map(({ spec, idempotencyKey }) => {
          const { agent, model, conversation, tools, outputSchemaPayload } = spec!;
          return [agent, model, conversation, tools, fromPayload(outputSchemaPayload), idempotencyKey];
        });
        const params = children.map(({ spec }) => fromPayload(spec!.paramsPayload));
        const files = children.map(({ spec }) => spec!.files.map((f) => [f.fileId, f.name, f.mediaType]));
        const given = files.some(({ length }) => length) && { files }; // Older records have no such part.
        const instructions = children.map(({ spec }) => spec!.instructions);
        const prompt = children.map(({ spec }) => spec!.prompt);
        return this.#of({ prompt, params, options, ...given, ...(instructions.some(Boolean) && { instructions }) });
      }
      case "cancelChildren":
      case "poll":
        return this.#of({ children: [kind.value.childRunIds, kind.value.returnWhen] });
      case "send": {
        const { runId, text, dataPayload, topic } = kind.value;
        return this.#of({ runId, text, data: fromPayload(dataPayload), topic });
      }
      case "receive":
        return this.#of({ topic: kind.value.topic });
      case "ask": {
        const { text, schemaPayload, tool, toolArguments } = kind.value;
        return this.#of(tool ? { tool, arguments: toolArguments } : { text, schema: fromPayload(schemaPayload) });
      }
      default:
        return NO_ARGUMENTS;
    }
  }

  #of(values: Record<string, unknown>): Arguments {
    const describer = new Describer(this.secrets);
    const hashes = Object.values(values).map((value) => this.#hash(describer.describe(value)));
    const looks = [...describer.instances.map((each) => this.#looksOf(each)), ...describer.orders];
    return {
      digest: hashes.join(""),
      names: Object.keys(values),
      parts: hashes.slice(0, MAX_PARTS).map((each) => each.slice(0, PART_DIGITS)),
      looks: looks.length ? this.#hash(looks.join()).slice(0, PART_DIGITS) : NO_LOOKS,
      opaque: describer.opaque,
    };
  }

  /** A shared object changes as steps use it, and replay skips those, so it is looked at only once. */
  #looksOf(instance: object): string {
    if (!this.#firstLooks.has(instance)) {
      const own = Object.entries(Object.getOwnPropertyDescriptors(instance));
      const scalars = own.filter(([, { value }]) => Object(value) !== value);
      const looks = scalars.map(([name, { value }]) => `${name}=${String(value)}`);
      this.#firstLooks.set(instance, looks.join());
    }
    return this.#firstLooks.get(instance)!;
  }

  #hash(text: string): string {
    return hash(this.treeIds.reduce((left, id) => left.replaceAll(id, ""), this.secrets?.named(text) ?? text));
  }
}

function hash(data: string | Uint8Array): string {
  return sha256(data).slice(0, 24);
}

export function sha256(data: string | Uint8Array): string {
  return createHash("sha256").update(data).digest("hex");
}

/** For one call. The keys of stored calls, and the digests of format 2, are made of this text. */
export class Describer {
  opaque = false;
  readonly instances: object[] = [];
  /** Of the items of objects, sets and maps, where they were not sorted. */
  readonly orders: string[] = [];

  constructor(private readonly secrets?: KnownSecrets) {}

  describe(value: unknown): string {
    try {
      return this.#text(value);
    } catch {
      this.opaque = true; // It is circular, or a getter threw.
      return "?";
    }
  }

  #text(value: unknown): string {
    if (typeof value === "string") return JSON.stringify(this.secrets?.named(value) ?? value);
    if (value instanceof SecretStr) return `<secret ${value.name}>`;
    if (typeof value === "bigint") return `${value}n`;
    if (typeof value === "number" || typeof value === "boolean" || value == null) return String(value);
    if (Array.isArray(value)) return `[${value.map((item) => this.#text(item)).join()}]`;
    if (value instanceof Date || value instanceof URL) return `<${value.toJSON()}>`;
    if (value instanceof Uint8Array) return `b${hash(value)}`;
    if (value instanceof File) {
      const content = value.local instanceof Uint8Array ? sha256(value.local) : value.fileId.slice(-64);
      if (!(value.local instanceof Blob)) return `f${this.#text([content, value.name, value.mediaType])}`;
    }
    if (value instanceof Set || value instanceof Map) return this.#unordered([...value]);
    const prototype: unknown = Object.getPrototypeOf(value);
    // An instance may have private fields, and those that show may hold anything, such as a socket.
    if (prototype === null || prototype === Object.prototype) return this.#unordered(Object.entries(value));
    this.opaque = true;
    this.instances.push(Object(value) as object);
    return "?";
  }

  #unordered(items: unknown[]): string {
    const texts = items.map((item) => this.#text(item));
    const sorted = texts.toSorted();
    if (sorted.some((text, n) => text !== texts[n])) this.orders.push(hash(texts.join()));
    return `{${sorted.join()}}`;
  }
}
