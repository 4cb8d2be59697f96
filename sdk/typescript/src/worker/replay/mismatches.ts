/** For code that is stuck, with calls that have no record and records that have no call. */

import { basename } from "node:path";
import { fileURLToPath } from "node:url";
import { RuntreeError } from "../../errors.js";
import type { Action } from "../../gen/runtree/v1/action_pb.js";
import type { RecordedCall } from "../../gen/runtree/v1/worker_service_pb.js";
import { unpack } from "./arguments.js";
import { action, type Call } from "./call.js";
import { toProto } from "./exceptions.js";
import type { History } from "./history.js";
import { agrees } from "./old-digests.js";

// Stands for the arguments that have changed, where they cannot be named.
const UNNAMED = "*";
const ADVICE = "give it `dependsOn`, with the plain data that tells its calls apart";

/** The calls whose records were made under another rule, or that an admin has said are the same. */
export function* sameAfterAll(history: History, calls: Call[]): Generator<[Call, RecordedCall]> {
  const answered = [...history.unmatched.values()].filter((each) => each.approvedArguments.length);
  for (const call of calls) {
    const approved = answered
      .filter((each) => history.unmatched.has(each.call) && closest(calls, each) === call)
      .filter((each) => changed(call, each).every((name) => each.approvedArguments.includes(name)))
      .sort((a, b) => shared(call, b) - shared(call, a));
    const { old } = call;
    const alike =
      old && namesakes(history, call).find((each) => !each.callKey && agrees(old, each.callDigest));
    const found = alike ?? approved[0];
    if (found) yield [call, history.take(found)];
  }
}

/** `calls` have no record, and the history has one without a call. */
export function explain(history: History, calls: Call[]): Action {
  for (const call of calls) {
    const records = namesakes(history, call);
    if (records.length) return ofChangedCall(call, records, calls);
  }
  const now = calls[0] ? `is now ${at(calls[0])}` : "the code no longer reaches it";
  return mismatch(`${was(history.firstUnmatched!)}, and ${now}`);
}

export function swapped(call: Call): Action {
  if (call.args.ofAgent) {
    const why = "agents with one name and one prompt may have changed places: give each its own `name`";
    return mismatch(`${at(call)} could get another's reply, as ${why}`);
  }
  const advice = call.step ? ADVICE : "draw it before the branches begin, or await only `ctx` calls in them";
  return mismatch(`${at(call)} is made several times, and these may now come in another order: ${advice}`);
}

export function redrawn(call: Call): Action {
  return mismatch(`${at(call)} is now in another branch, or follows another call, so it would give another value`);
}

/** An approval lets the step have the key of its occurrence. */
export function unsureKey(call: Call): Action {
  const why = "and in this retry it may repeat an effect under another key, or read the key of another effect";
  const where = `${at(call)} is made several times, ${why}: ${ADVICE}`;
  return mismatch(where, "", { call: call.number, arguments: [UNNAMED] });
}

export function mismatch(
  where: string,
  traceback = "",
  meant?: { call: number; arguments: string[] },
): Action {
  const message = `the code no longer matches this run's history: ${where}`;
  const error = toProto(new RuntreeError("REPLAY_MISMATCH", message), traceback);
  return action({ case: "mismatch", value: { error, ...meant } });
}

export function was(record: RecordedCall): string {
  return `call ${record.call} was ${record.callLabel}${record.unsettled ? ", which was cut off" : ""}`;
}

/** The line of the agent's code that makes the present call. */
export function siteOfCall(): string {
  const frames = new Error().stack?.matchAll(/^ +at (?:.*? \(|async )?(.+):(\d+):\d+\)?$/gm) ?? [];
  const places = [...frames].map(([, file, line]) => {
    return `${file!.startsWith("file:") ? fileURLToPath(file!) : file}:${line}`;
  });
  const own = places[0]?.replace(/replay.mismatches\.[jt]s:\d+$/, "") ?? ""; // The first frame is this one.
  const found = places.find((place) => !place.startsWith(own) && !place.startsWith("node:"));
  return found ? ` (at ${basename(found)})` : "";
}

function at(call: Call): string {
  return call.label + call.site;
}

function namesakes(history: History, call: Call): RecordedCall[] {
  return [...history.unmatched.values()].filter((record) => record.callLabel === call.label);
}

function ofChangedCall(call: Call, records: RecordedCall[], calls: Call[]): Action {
  const meant = onlyBest(records, (record) => shared(call, record));
  const record = meant ?? records[0]!;
  const names = changed(call, record);
  const listed = names.map((name) => `\`${name}\``).join(", ");
  const what = names[0] === UNNAMED ? "its arguments have" : `${listed} ${names[1] ? "have" : "has"}`;
  const isSure = meant && closest(calls, record) === call;
  const where = `${was(record)}, and ${what} changed${call.site}`;
  return mismatch(where, "", isSure ? { call: record.call, arguments: names } : undefined);
}

function changed({ args }: Call, record: RecordedCall): string[] {
  const then = unpack(record.callDigest).parts;
  const isSame = (part: string, n: number) =>
    then.length === args.parts.length ? then[n] === part : then.includes(part);
  const names = args.parts.flatMap((part, n) => (isSame(part, n) ? [] : [args.names[n]!]));
  return names.length && record.callKey ? names : [UNNAMED];
}

function closest(calls: Call[], record: RecordedCall): Call | undefined {
  const alike = calls.filter((call) => call.label === record.callLabel);
  return onlyBest(alike, (call) => shared(call, record));
}

function onlyBest<T>(candidates: T[], score: (candidate: T) => number): T | undefined {
  const [first, second] = candidates.map((each) => [score(each), each] as const).sort(([a], [b]) => b - a);
  return first?.[0] === second?.[0] ? undefined : first?.[1];
}

function shared({ args }: Call, record: RecordedCall): number {
  return unpack(record.callDigest).parts.filter((part, n) => part === args.parts[n]).length;
}
