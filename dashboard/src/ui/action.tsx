// Controls that change something. None acts twice, or on what the user had no time to see.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { readDraft, writeDraft } from "../data/drafts";
import { redraw } from "../data/redraw";
import { toRefusal } from "../data/server";
import { heartbeat, recoveries } from "../data/session";
import type { Parent } from "./parts";
import { explain } from "./refusals";
import { isUnderAnotherAim } from "./still";
import { Mistake } from "./typed";

const SETTLE_MS = 400;
const MOVED = "Nothing was done, as that button had moved under the pointer. Look again, and press it if you meant it.";

export class Action {
  busy = false;
  about: unknown;
  #failure?: { words: string; about: unknown; recoveries?: number };

  /** Why the last try failed, for as long as that is true. */
  get error() {
    const failure = this.#failure;
    const isStale = failure?.about !== this.about || (failure?.recoveries ?? recoveries) !== recoveries;
    if (isStale) this.#failure = undefined;
    return this.#failure?.words ?? "";
  }

  fail(words: string, passing = false) {
    this.#failure = { words, about: this.about, recoveries: passing ? recoveries : undefined };
    if (passing) heartbeat.again();
    redraw();
  }

  /** `what` goes after "Could not". */
  run(what: string, act: () => Promise<unknown>) {
    if (this.busy) return;
    [this.busy, this.#failure] = [true, undefined];
    redraw();
    void act()
      .catch((error: unknown) => {
        if (error instanceof Mistake) this.fail(error.message);
        else this.fail(explain(what, error), toRefusal(error).passing);
      })
      .finally(() => {
        this.busy = false;
        redraw();
      });
  }
}

/** Its error goes when `about`, such as a run's status, changes. That of a lost connection also goes when it is back. */
export function useAction(about?: string | number | boolean) {
  const [action] = useState(() => new Action());
  action.about = about;
  return action;
}

// randomUUID is missing on plain HTTP.
export const randomName = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

/** Gives a request the same key until it has succeeded, so that repeating it does nothing twice, even after a reload. */
export async function once<Q extends object, A>(
  send: (request: Q & { idempotencyKey: string }) => Promise<A>,
  request: Q,
) {
  const text = JSON.stringify(request, (_, value: unknown) => (typeof value === "bigint" ? `${value}` : value));
  // Not the request itself, which may be large or have a password.
  let hash = 0;
  for (const character of text) hash = Math.imul(hash ^ character.codePointAt(0)!, 16777619);
  const draft = `key ${text.length} ${hash}`;
  const idempotencyKey = (readDraft(draft) as string | undefined) ?? randomName();
  writeDraft(draft, idempotencyKey);
  const answer = await send({ ...request, idempotencyKey });
  writeDraft(draft, undefined);
  return answer;
}

interface TriggerProps extends Parent {
  action: Action;
  press: () => void;
  kind?: "primary" | "danger";
  /** Why it is off, if it is. */
  off?: string;
}

/**
 * A button that takes no press for a moment after it has appeared, moved or changed its name.
 * If it has come under a mouse that was aimed elsewhere, the first click only says so.
 */
export function Trigger({ action, press, kind, off, children }: TriggerProps) {
  const button = useRef<HTMLButtonElement>(null);
  const [look, setLook] = useState("");
  const [settled, setSettled] = useState<string>();
  const place = useRef<{ top?: number; slid?: boolean }>({}).current;
  useLayoutEffect(() => {
    const top = offset(button.current);
    if (top !== place.top) place.slid ||= isUnderAnotherAim(button.current!, place.top === undefined);
    place.top = top;
    setLook(`${top} ${button.current!.textContent} ${off}`);
  });
  useLayoutEffect(() => {
    setSettled(undefined);
    const timer = setTimeout(setSettled, SETTLE_MS, look);
    return () => clearTimeout(timer);
  }, [look]);
  const ready = settled === look && !action.busy;
  const onClick = ({ detail: clicks }: MouseEvent) => {
    if (!ready || clicks > 1) return;
    if (clicks && place.slid) action.fail(MOVED);
    else press();
    place.slid = false;
  };
  return (
    <button
      ref={button}
      type="button"
      class={kind}
      disabled={Boolean(off)}
      title={off}
      aria-disabled={!ready}
      aria-busy={action.busy}
      onKeyDown={(event) => event.repeat && event.key === "Enter" && event.preventDefault()}
      onPointerLeave={() => (place.slid = false)}
      onClick={onClick}
    >
      {children}
    </button>
  );
}

/** From the top of the page, however that is scrolled. */
const offset = (element: HTMLElement | null): number =>
  element ? element.offsetTop + offset(element.offsetParent as HTMLElement | null) : 0;
