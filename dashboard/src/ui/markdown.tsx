// An answer, drawn as Markdown. It is plain text until that is ready, and stays so if it is too much to draw.

import { type ComponentChild, h } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Drawn } from "../workers/markdown";
import { useOffloaded } from "./offloaded";
import { CHARS_AT_ONCE, Clipped } from "./text";

const element = (drawn: Drawn): ComponentChild =>
  typeof drawn === "string" ? drawn : h(drawn.tag, drawn.props, drawn.children.map(element));

/** While it is `streaming` it follows the text down, unless the reader has scrolled up. */
export function Markdown({ text, streaming }: { text: string; streaming?: boolean }) {
  const [isPlain, setPlain] = useState(false);
  const tooMuch = useRef<string>(undefined);
  const isDrawable = text.length <= CHARS_AT_ONCE && !(tooMuch.current && text.startsWith(tooMuch.current));
  const done = useOffloaded("markdown", isDrawable ? text : undefined);
  if (done && !done.output) tooMuch.current = done.input;
  const elements = useMemo(() => done?.output?.map(element) ?? [], [done]);
  const hasMarkup = isDrawable && elements.length > 0 && text.startsWith(done!.input);

  const box = useRef<HTMLDivElement>(null);
  const height = useRef(0);
  useLayoutEffect(() => {
    if (!streaming) return;
    const { scrollTop, clientHeight, scrollHeight } = box.current!;
    if (height.current - scrollTop - clientHeight < 20) box.current!.scrollTop = scrollHeight;
    height.current = scrollHeight;
  }, [text, done]);

  const cursor = streaming ? "streaming" : "";
  return (
    <div class="written">
      {hasMarkup && (
        <button class="link" aria-pressed={isPlain} onClick={() => setPlain(!isPlain)}>
          Plain text
        </button>
      )}
      <div ref={box}>
        {hasMarkup && !isPlain ? (
          <div class={`markdown ${cursor}`}>{elements}</div>
        ) : (
          <Clipped text={text} class={`text ${cursor}`} />
        )}
      </div>
    </div>
  );
}
