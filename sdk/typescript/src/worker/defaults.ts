/** Fills in an input's defaults once, so that a replay or a retry gets the same ones. */

import { File, withFiles } from "../file.js";
import { type Data, type DataObject, plain, write } from "../values.js";
import { PATCH } from "./replay/call.js";
import type { Journal } from "./replay/journal.js";
import { load, type Schema } from "./schemas.js";
import { StepCall } from "./steps.js";

// As with any patch, a run that was under way before it does without.
const LABEL = `${PATCH}that fills in the input's defaults`;
const FIELD = "spec.params";

export async function loadInput(input: Schema, params: DataObject, journal: Journal): Promise<unknown> {
  const parse = (data: Data) => load(input, withFiles(data, write(data), journal.host.files.source), FIELD);
  const loaded = parse(structuredClone(params));
  const today = leftOut(params, loaded);
  if (!journal.history.find(LABEL) && (isEmpty(today) || journal.hasHistoryLeft)) return loaded;
  const step = new StepCall(journal, "defaults", () => today, { readOnly: true });
  const outcome = await journal.patch(LABEL, step);
  const first = outcome.kind.case === "step" ? (plain(step.result(outcome), FIELD) as DataObject) : today;
  return write(first) === write(today) ? loaded : parse(restored(params, first, today));
}

/** What `whole` has and `given` lacks, nested as it is there. An array's items go by their index. */
function leftOut(given: unknown, whole: unknown): DataObject {
  if (!isNested(given) || !isNested(whole) || Array.isArray(given) !== Array.isArray(whole)) return {};
  if (Array.isArray(given) && given.length !== whole.length) return {};
  const found = Object.entries(whole).flatMap(([key, item]): [string, Data][] => {
    if (!Object.hasOwn(given, key)) return storable(item).map((data) => [key, data]);
    const inner = leftOut(given[key], item);
    return isEmpty(inner) ? [] : [[key, inner]];
  });
  return Object.fromEntries(found);
}

/** A default that has not changed is left out again, since a schema need not accept its own. */
function restored(given: Data, first: DataObject, today: DataObject): Data {
  const entries = new Map(Object.entries(given as DataObject));
  for (const [key, item] of Object.entries(first)) {
    const now = Object.hasOwn(today, key) ? today[key] : undefined;
    if (now !== undefined && write(now) === write(item)) continue;
    const inner = entries.has(key) && restored(entries.get(key)!, item as DataObject, (now ?? {}) as DataObject);
    entries.set(key, inner || item);
  }
  return Array.isArray(given) ? [...entries.values()] : Object.fromEntries(entries);
}

/** Nothing, for what no caller could have given either. */
function storable(item: unknown): Data[] {
  try {
    return item === undefined ? [] : [plain(item, FIELD)];
  } catch {
    return [];
  }
}

function isNested(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !(value instanceof File);
}

function isEmpty(object: DataObject): boolean {
  return !Object.keys(object).length;
}
