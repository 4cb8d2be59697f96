// Who is signed in. Asking that is also the heartbeat, which finds a server that has frozen.

import type { GetCallerResponse } from "v1/caller_pb";
import { keepDraftsOf } from "./drafts";
import { Link, links, reconnect } from "./link";
import { redraw } from "./redraw";
import { access, runs, TOKEN_KEY } from "./server";

const BEAT_MS = 2000;
const PATIENCE_MS = 4000;

export let caller: GetCallerResponse | undefined;
/** How often the server has come back. */
export let recoveries = 0;

export const heartbeat: Link = new Link(async (signal) => {
  const now = await runs.getCaller({}, { signal, timeoutMs: PATIENCE_MS }).catch((error: unknown) => {
    if (!signal.aborted && !heartbeat.failures) reconnect(heartbeat);
    throw error;
  });
  if (heartbeat.failures) recoveries += 1;
  // Nothing that one user saw or typed is left for the next.
  keepDraftsOf(now.tenant, now.user);
  if (caller && (caller.tenant !== now.tenant || caller.user !== now.user)) location.reload();
  else caller = now;
  redraw();
}, BEAT_MS);

export function connection() {
  if ([...links].some((link) => link.failures)) return "reconnecting";
  return heartbeat.error ? "failed" : caller ? "live" : "connecting";
}

export const may = (...scopes: string[]) => scopes.some((scope) => caller?.scopes.includes(scope));

/** Whether the token's scopes are any use on a page. */
export function mayOpen(section: string) {
  const reads = may("read", "read-tenant");
  if (section === "inbox") return may("approve", "admin") || (reads && may("write"));
  if (section === "secrets") return reads || may("write", "admin");
  return reads && (section !== "start" || may("write"));
}

export function signIn(token: string) {
  sessionStorage.setItem(TOKEN_KEY, token);
  Object.assign(access, { token, refusal: undefined });
  reconnect();
  redraw();
}

export function signOut() {
  sessionStorage.removeItem(TOKEN_KEY);
  keepDraftsOf();
  location.reload();
}
