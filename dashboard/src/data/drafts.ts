// What was typed and not yet sent. It outlasts a reload, in the tab's session storage, and belongs to one user.

import { redraw } from "./redraw";

// Two servers may be mounted on one origin.
const PREFIX = `draft ${location.pathname} `;
const OWNER = `drafts of ${location.pathname}`;

const drafts = new Map<string, unknown>();
const unsaved = new Set<string>();

export function readDraft(name: string) {
  if (!drafts.has(name)) drafts.set(name, JSON.parse(sessionStorage.getItem(PREFIX + name) ?? "null"));
  return drafts.get(name);
}

/** `value` must be JSON, or undefined to drop the draft. A secret stays in memory. */
export function writeDraft(name: string, value: unknown, isSecret = false) {
  drafts.set(name, value);
  unsaved.delete(name);
  sessionStorage.removeItem(PREFIX + name);
  try {
    if (value !== undefined && !isSecret) sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch {
    unsaved.add(name); // The storage is full.
  }
  redraw();
}

/** Drops all drafts, unless they are this user's. Without a user, it drops them in any case. */
export function keepDraftsOf(...user: string[]) {
  const owner = JSON.stringify(user);
  if (user.length && sessionStorage.getItem(OWNER) === owner) return;
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(PREFIX)) sessionStorage.removeItem(key);
  drafts.clear();
  unsaved.clear();
  sessionStorage.setItem(OWNER, owner);
}

addEventListener("beforeunload", (event) => void (unsaved.size && event.preventDefault()));
