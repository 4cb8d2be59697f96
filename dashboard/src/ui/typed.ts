// What people type, as values. Whatever could mean two things is refused.

import { exactly } from "../data/values";

/** The message is for whoever typed. */
export class Mistake extends Error {}

/** Gives a mistake's message in place of the value. */
export function tried<T>(read: () => T): { value?: T; mistake?: string } {
  try {
    return { value: read() };
  } catch (error) {
    if (error instanceof Mistake) return { mistake: error.message };
    throw error;
  }
}

export function toNumber(text: string, name: string, whole = false) {
  if (!/^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text.trim())) {
    throw new Mistake(`${name} must be a number such as ${whole ? "1200" : "1200.5"}, without commas.`);
  }
  const value = Number(text);
  if (whole && !Number.isInteger(value)) throw new Mistake(`${name} must be a whole number.`);
  if (Math.abs(value) > Number.MAX_SAFE_INTEGER) throw new Mistake(`${name} is too large to send exactly.`);
  return value;
}

/** Zero if it is empty. A limit of zero would mean none, so that is refused. */
export function toLimit(text: string, name: string, unit: "dollars" | "tokens") {
  if (!text.trim()) return 0n;
  const value = unit === "dollars" ? toMicros(text, name) : toNumber(text, name, true);
  if (value < 1) throw new Mistake(`${name} must be above zero. Leave it empty for none.`);
  return BigInt(value);
}

export function toMicros(text: string, name: string) {
  const micros = Math.round(toNumber(text.replace(/^\s*\$/, ""), name) * 1e6);
  if (micros > Number.MAX_SAFE_INTEGER) throw new Mistake(`${name} is too large.`);
  return micros;
}

const DAY = String.raw`(\d{4}-\d\d-\d\d)`;
const CLOCK = String.raw`((?:[01]\d|2[0-3]):[0-5]\d)(:[0-5]\d(?:\.\d+)?)?\s*(Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)?`;

function isDay(day: string) {
  const time = Date.parse(day);
  return !Number.isNaN(time) && new Date(time).toISOString().startsWith(day);
}

/** Such as "+01:00". */
function ownZone(local: string) {
  const minutes = -new Date(local).getTimezoneOffset();
  return `${minutes < 0 ? "-" : "+"}${new Date(Math.abs(minutes) * 60_000).toISOString().slice(11, 16)}`;
}

/** JSON Schema's formats, which the server does not check. `read` gives nothing for text that is not of the format. */
export const FORMATS = new Map<string, { what: string; example: string; read: (text: string) => string | undefined }>(
  Object.entries({
    date: {
      what: "a date",
      example: "2030-12-31",
      read: (text: string) => (new RegExp(`^${DAY}$`).test(text) && isDay(text) ? text : undefined),
    },
    "date-time": {
      what: "a date and time in your zone",
      example: "2030-12-31 18:30",
      read(text: string) {
        const [, day, clock, seconds = ":00", zone] = new RegExp(`^${DAY}[T ]${CLOCK}$`).exec(text) ?? [];
        return day && isDay(day) ? `${day}T${clock}${seconds}${zone ?? ownZone(`${day}T${clock}`)}` : undefined;
      },
    },
    time: {
      what: "a time of day",
      example: "18:30",
      read(text: string) {
        const [, clock, seconds = ":00", zone = ""] = new RegExp(`^${CLOCK}$`).exec(text) ?? [];
        return clock && `${clock}${seconds}${zone}`;
      },
    },
    uuid: {
      what: "a UUID",
      example: "3f9c1b7e-52d4-4a86-9e0b-7c1d2a6f4e58",
      read: (text: string) => /^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$/i.exec(text)?.[0],
    },
  }),
);

export function toJson(text: string, name: string) {
  try {
    return exactly(text.trim());
  } catch (error) {
    if (error instanceof SyntaxError) throw new Mistake(`${name} is not JSON: ${error.message}`);
    throw error;
  }
}

export type Label = [name: string, value: string];

const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
// A bare value runs to a comma, or to the space before the next name.
const LABEL = new RegExp(
  String.raw`[\s,;]*(${QUOTED}|[^\s,;="]+)\s*=\s*(${QUOTED}|[^,;"]*?)(?=\s*([,;]|$)|\s+(${QUOTED}|[^\s,;="]+)\s*=)`,
  "gy",
);

/** `team=web, env=prod`. Quotes are as in JSON. */
export function toLabels(text: string): Label[] {
  const found = [...text.matchAll(LABEL)];
  const rest = text.slice(found.map(([whole]) => whole).join("").length).replace(/^[\s,;]+/, "");
  if (rest) throw new Mistake(`Write “${rest}” as name=value. Put quotes around a value that has commas or quotes.`);
  const unquoted = (word = "") => (word.startsWith('"') ? (toJson(word, word) as string) : word);
  const labels = found.map(([, name, value]): Label => [unquoted(name), unquoted(value)]);
  const values = new Map(labels);
  const twice = labels.find(([name, value]) => values.get(name) !== value);
  if (twice) throw new Mistake(`A run has only one value for the label “${twice[0]}”.`);
  return labels;
}

export function fromLabels(labels: Label[]) {
  const word = (text: string) => (/^[^\s,;="]+$/.test(text) ? text : JSON.stringify(text));
  return labels.map((label) => label.map(word).join("=")).join(", ");
}
