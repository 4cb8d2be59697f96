/** What JSON makes of an agent's own data. */

import type { File } from "../file.js";
import { MAX_NESTING } from "../values.js";

/** What a `T` is once it has been through JSON. */
export type Json<T> = T extends File
  ? File
  : T extends { toJSON(): infer J }
    ? J
    : T extends object
      ? { [K in keyof T]: Json<T[K]> }
      : T;

/** Whether JSON can hold it with no conversion. */
export function isPlain(data: unknown, depth = 0): boolean {
  if (data === null || typeof data !== "object")
    return /^(string|boolean|object|undefined)$/.test(typeof data) || Number.isFinite(data);
  const prototype: unknown = Object.getPrototypeOf(data);
  const isBare = Array.isArray(data) || prototype === null || prototype === Object.prototype;
  return isBare && depth < MAX_NESTING && Object.values(data).every((item) => isPlain(item, depth + 1));
}
