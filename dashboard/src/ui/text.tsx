// Texts and lists of any length, a part at a time.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { save } from "../data/files";
import { count } from "./format";

export const CHARS_AT_ONCE = 100_000;

/** How many to show, and a button for more if there are any. */
export function useMore(total: number, step: number, what: string) {
  const [shown, setShown] = useState(step);
  const button = total > shown && (
    <button class="link" onClick={() => setShown(shown + step)}>
      Show more: {count(total - shown)} {what} are left
    </button>
  );
  return [shown, button] as const;
}

interface Props {
  text: string;
  class?: string;
  /** Applied to the part that is shown. */
  format?: (text: string) => string;
}

/** Text that grows is appended, so that a selection in it survives. */
export function Clipped({ text, class: kind, format }: Props) {
  const [length, more] = useMore(text.length, CHARS_AT_ONCE, "characters");
  const box = useRef<HTMLPreElement>(null);
  useLayoutEffect(() => {
    const part = text.slice(0, length);
    const [node, wanted] = [box.current!.firstChild as Text | null, format ? format(part) : part];
    if (node && wanted.startsWith(node.data)) node.appendData(wanted.slice(node.length));
    else box.current!.textContent = wanted;
  }, [text, length]);
  return (
    <>
      <pre ref={box} class={kind} />
      {more && (
        <p class="offers">
          {more}
          <button class="link" onClick={() => save("text.txt", text)}>
            Download all of it
          </button>
        </p>
      )}
    </>
  );
}
