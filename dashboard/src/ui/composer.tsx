// A box for words to an agent.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";

interface Props {
  label: string;
  text: string;
  set: (text: string) => void;
  send: () => void;
  /** It takes the focus when it appears. */
  focused?: boolean;
  children: ComponentChildren;
}

/** Enter sends, and Shift+Enter begins a line. After a button, the box has the focus again. */
export function Composer({ label, text, set, send, focused, children }: Props) {
  const box = useRef<HTMLTextAreaElement>(null);
  useLayoutEffect(() => void (focused && box.current!.focus()), []);
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat && text.trim()) send();
  };
  return (
    <div class="send">
      <textarea
        ref={box}
        aria-label={label}
        placeholder={label}
        rows={1}
        value={text}
        onInput={(event) => set(event.currentTarget.value)}
        onKeyDown={onKeyDown}
      />
      <div class="buttons" onClick={({ target }) => target instanceof HTMLButtonElement && box.current!.focus()}>
        {children}
      </div>
    </div>
  );
}
