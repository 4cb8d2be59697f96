// Turns a JSON Schema into fields, and what was typed in them into a value. The server checks the rest.

import type { JsonObject, JsonValue } from "@bufbuild/protobuf";
import { exactly, numberIn } from "../data/values";
import { json } from "./format";
import { FORMATS, Mistake, toJson, toMicros, toNumber } from "./typed";

const MAX_DEPTH = 4;

export interface Input {
  /** Its path, as JSON. */
  key: string;
  path: string[];
  label: string;
  kind: "string" | "formatted" | "password" | "number" | "integer" | "dollars" | "choice" | "file" | "files" | "json";
  schema: JsonObject;
  choices: JsonValue[];
  required: boolean;
  description: string;
  given?: JsonValue;
}

/** What was typed, by an input's key. */
export type Edits = Record<string, string>;

export const isObject = (value: unknown): value is JsonObject =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON(value);

const text = (value: unknown) => (typeof value === "string" ? value : "");
const own = (object: unknown, name: string) =>
  isObject(object) && Object.hasOwn(object, name) ? object[name] : undefined;

/** Whatever `given` has gets an input, whether or not the schema knows of it. `name` is for a lone value. */
export function inputsOf(root: JsonObject, given: JsonValue | undefined, name: string): Input[] {
  function walk(node: JsonValue | undefined, given: JsonValue | undefined, path: string[], required: boolean): Input[] {
    const schema = resolved(node, root);
    const needed = Array.isArray(schema.required) ? schema.required.map(text) : [];
    const others = [schema.properties, given].flatMap((each) => (isObject(each) ? Object.keys(each) : [])).sort();
    const names = [...new Set([...needed, ...others])];
    const hasFields = Boolean(schema.properties ?? schema.required) && !isFile(schema);
    const isForm = hasFields && (given === undefined ? required : isObject(given));
    if (isForm && path.length < MAX_DEPTH && (names.length || !path.length)) {
      return names.flatMap((n) => walk(own(schema.properties, n), own(given, n), [...path, n], needed.includes(n)));
    }
    const choices = Array.isArray(schema.enum) ? schema.enum : schema.type === "boolean" ? [true, false] : [];
    const kind = kindOf(schema, resolved(schema.items, root), choices, given ?? undefined);
    const [label, description] = [path.join(" › ") || name, text(schema.description).replace("A stored file.", "")];
    return [{ key: JSON.stringify(path), path, label, kind, schema, choices, required, description, given }];
  }
  return walk(root, given, [], true);
}

export const wholeInput = (label: string, given?: JsonValue): Input => ({
  ...inputsOf({}, given, label)[0]!,
  kind: "json",
});

const isFile = (schema: JsonObject) => own(schema.properties, "@file") !== undefined;

function kindOf(schema: JsonObject, items: JsonObject, choices: JsonValue[], given?: JsonValue): Input["kind"] {
  const { type, format } = schema;
  const fits = (kind: string) => given === undefined || typeof (numberIn(given) ?? given) === kind;
  const areFiles = (values: unknown) => Array.isArray(values) && values.every((value) => own(value, "@file"));
  if (choices.length) return given === undefined || choices.map(json).includes(json(given)) ? "choice" : "json";
  if (isFile(schema) && areFiles(given === undefined ? [] : [given])) return "file";
  if (isFile(items) && areFiles(given ?? [])) return "files";
  if (type === "string" && fits("string")) {
    return format === "password" ? format : FORMATS.has(text(format)) ? "formatted" : type;
  }
  return (type === "number" || type === "integer") && fits("number") ? type : "json";
}

/** Follows local references, and makes `nullable` of "or null", as pydantic writes an optional field. */
function resolved(node: JsonValue | undefined, root: JsonObject, hops = 8): JsonObject {
  if (!isObject(node) || !hops) return {};
  const { $ref, anyOf, oneOf, allOf, ...rest } = node;
  const all = [anyOf ?? oneOf ?? allOf ?? []].flat();
  const options = all.filter((option) => own(option, "type") !== "null");
  const target = text($ref).startsWith("#")
    ? text($ref).split("/").slice(1).reduce<JsonValue | undefined>(own, root)
    : options.length === 1 && options[0];
  const types = [rest.type ?? []].flat().filter((type) => type !== "null");
  if (options.length < all.length || [rest.type].flat().includes("null")) rest.nullable = true;
  return { ...resolved(target, root, hops - 1), ...rest, ...(types.length === 1 && { type: types[0] }) };
}

/** A text's default is in its box, so that emptying the box can mean no text. */
export function shown({ kind, given, schema }: Input) {
  if (given === undefined) return kind === "string" ? text(schema.default) : "";
  if (kind === "json") return json(given);
  if (given === null) return "";
  if (kind === "dollars") return `${numberIn(given)! / 1e6}`;
  return kind === "string" || kind === "formatted" || kind === "password" ? (given as string) : json(given);
}

export const isEdited = (inputs: Input[], edits: Edits) =>
  inputs.some((input) => (edits[input.key] ?? shown(input)) !== shown(input));

export function valueOf(inputs: Input[], edits: Edits): JsonValue {
  const holder: JsonObject = { value: {} };
  for (const input of inputs) {
    const typed = edits[input.key] ?? shown(input);
    const isAsGiven = typed === shown(input) && (input.given !== undefined || !input.required || !typed);
    const value = isAsGiven ? input.given : read(input, typed);
    if (value === undefined && input.required) throw new Mistake(`${input.label} is required.`);
    const path = ["value", ...input.path];
    const name = path.pop()!;
    const parent = path.reduce((object, step) => (own(object, step) ?? put(object, step, {})) as JsonObject, holder);
    if (value !== undefined) put(parent, name, value);
  }
  return holder.value!;
}

// Not by assignment, which would lose a field named __proto__.
function put(object: JsonObject, name: string, value: JsonValue) {
  Object.defineProperty(object, name, { value, enumerable: true, writable: true });
  return value;
}

function read(input: Input, typed: string): JsonValue | undefined {
  const { kind, label, schema, given } = input;
  if (kind === "string" || kind === "password") return typed;
  if (!typed.trim()) return given !== undefined && schema.nullable ? null : undefined;
  if (kind === "dollars") return bounded(input, toMicros(typed, label));
  if (kind === "number" || kind === "integer") {
    const isDigits = /^-?[1-9]\d*$/.test(typed.trim());
    return bounded(input, isDigits ? exactly(typed.trim()) : toNumber(typed, label, kind === "integer"));
  }
  if (kind !== "formatted") return toJson(typed, label);
  const { what, example, read } = FORMATS.get(text(schema.format))!;
  const value = read(typed.trim());
  if (!value) throw new Mistake(`${label} must be ${what}, such as ${example}.`);
  return value;
}

const BOUNDS: [keyword: string, words: string, holds: (value: number, bound: number) => boolean][] = [
  ["minimum", "at least", (value, bound) => value >= bound],
  ["exclusiveMinimum", "more than", (value, bound) => value > bound],
  ["maximum", "at most", (value, bound) => value <= bound],
  ["exclusiveMaximum", "less than", (value, bound) => value < bound],
];

function bounded({ kind, label, schema }: Input, value: JsonValue) {
  for (const [keyword, words, holds] of BOUNDS) {
    const bound = numberIn(schema[keyword]);
    if (bound === undefined || holds(numberIn(value)!, bound)) continue;
    throw new Mistake(`${label} must be ${words} ${kind === "dollars" ? `$${bound / 1e6}` : bound}.`);
  }
  return value;
}
