// What components share: sources of data, drafts, keys and the title.

import { useEffect, useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { readDraft, writeDraft } from "../data/drafts";
import { type Link, Polled } from "../data/link";

/** Made anew when `inputs` change, and closed when it is left. */
export function useSource<S extends { link: Link }>(make: () => S, inputs: unknown[]) {
  const source = useMemo(make, inputs);
  useLayoutEffect(() => {
    const { link } = source;
    return () => link.close();
  }, [source]);
  return source;
}

export function usePolled<T>(inputs: unknown[], ...how: ConstructorParameters<typeof Polled<T>>) {
  return useSource(() => new Polled(...how), inputs);
}

/** State that outlasts its component and a reload. It must be JSON. Setting it to undefined drops it. */
export function useDraft<T>(name: string, empty: T, isSecret = false) {
  const set = (value: T | undefined) => writeDraft(name, value, isSecret);
  return [(readDraft(name) ?? empty) as T, set] as const;
}

// Where people write, with the buttons beside it.
const WRITING = ".question, .send, .form";
const TYPING = `input:not([type=range], [type=checkbox]), textarea, select, dialog, ${WRITING}`;

/** What had the focus there. If that is taken away, the keys that follow are still meant for it. */
let writingIn: Element | undefined;

addEventListener("focusin", ({ target }) => {
  writingIn = target instanceof Element && target.closest(WRITING) && !target.closest("dialog") ? target : undefined;
});
for (const name of ["pointerdown", "hashchange"]) addEventListener(name, () => (writingIn = undefined));
addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing) return;
  (writingIn as HTMLElement | undefined)?.blur();
  writingIn = undefined;
});

export function useKeys(keys: Record<string, () => void>) {
  const latest = useRef(keys);
  latest.current = keys;
  useLayoutEffect(() => {
    const listen = (event: KeyboardEvent) => {
      const typing = writingIn ?? (event.target as Element).closest(TYPING);
      // Many layouts type brackets with AltGr, which some systems report as Ctrl and Alt.
      const chord = event.metaKey || (event.ctrlKey && !event.altKey) || (event.altKey && /^\w$/.test(event.key));
      const action = latest.current[event.key];
      if (!action || typing || chord) return;
      event.preventDefault();
      action();
    };
    addEventListener("keydown", listen);
    return () => removeEventListener("keydown", listen);
  }, []);
}

export function useTitle(title: string) {
  useEffect(() => void (document.title = `${title} · Runtree`), [title]);
}
