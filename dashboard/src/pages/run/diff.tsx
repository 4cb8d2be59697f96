// What a tree has changed in its sandbox.

import { useState } from "preact/hooks";
import { gather } from "../../data/files";
import { watches } from "../../data/server";
import type { Tree } from "../../data/tree";
import { bytes, count, plural, visible } from "../../ui/format";
import { usePolled } from "../../ui/hooks";
import { useOffloaded } from "../../ui/offloaded";
import { Details, Dialog, Notice, Section, Waiting } from "../../ui/parts";
import { useMore } from "../../ui/text";
import { Download } from "../../ui/value";
import type { Line, read } from "../../workers/patch";

const MAX_SHOWN_BYTES = 2 * 2 ** 20;
const MAX_LINE_CHARS = 500;
const OPEN_FILES = 5;

export function Changes({ tree }: { tree: Tree }) {
  const [at, setAt] = useState<number>();
  if (!tree.hasSandbox) return null;
  return (
    <Section title="Sandbox">
      <button onClick={() => setAt(tree.sequence)}>Show the tree's changes</button>
      {at && <Diff runId={tree.root!.id} at={at} close={() => setAt(undefined)} />}
    </Section>
  );
}

/** `text` has the files that fit, each whole. */
async function load(runId: string, at: number, signal: AbortSignal) {
  const pieces = watches.getDiff({ runId, asOfSequence: BigInt(at) }, { signal });
  const patch = await gather(pieces, (piece) => piece.patch);
  const [text, isCut] = [await patch.slice(0, MAX_SHOWN_BYTES).text(), patch.size > MAX_SHOWN_BYTES];
  return { patch, isCut, text: isCut ? text.slice(0, text.lastIndexOf("\ndiff --git ") + 1) : text };
}

function Diff({ runId, at, close }: { runId: string; at: number; close: () => void }) {
  const { value, link } = usePolled(
    [],
    ({ signal }) => load(runId, at, signal),
    undefined,
    () => true,
  );
  const files = useOffloaded("patch", value?.text || undefined)?.output;
  return (
    <Dialog title={`The tree's changes, as of event ${count(at)}`} close={close} wide>
      <div class="patch" tabIndex={0}>
        {!value || (value.text && files === undefined) ? (
          <Waiting link={link} />
        ) : !value.patch.size ? (
          <Notice title="No file has changed" />
        ) : (
          <>
            <p class="offers">
              <span>{`A patch of ${bytes(value.patch.size)}`}</span>
              <Download name={`${runId}.patch`} read={() => Promise.resolve(value.patch)} />
            </p>
            {(value.isCut || !files) && (
              <p class="error">Not all of its files can be shown here. The download has them.</p>
            )}
            {files && <ChangedFiles files={files} />}
          </>
        )}
      </div>
      <div class="buttons">
        <button onClick={close}>Close</button>
      </div>
    </Dialog>
  );
}

function ChangedFiles({ files }: { files: ReturnType<typeof read> }) {
  const [shown, more] = useMore(files.length, 100, "files");
  const listed = files.slice(0, shown).map(({ name, notes, added, removed, lines }, n) => {
    const summary = (
      <>
        <bdi>{visible(name)}</bdi>
        {notes.map((note) => (
          <span class="chip">{note}</span>
        ))}
        {lines.length > 0 && (
          <span class="dim" title={`${plural(added, "line")} added, ${count(removed)} removed`}>
            {` +${count(added)} -${count(removed)}`}
          </span>
        )}
      </>
    );
    if (!lines.length) return <p class="changed">{summary}</p>;
    return <Details class="changed" summary={summary} open={n < OPEN_FILES} body={() => <Lines lines={lines} />} />;
  });
  return <>{[listed, more]}</>;
}

function Lines({ lines }: { lines: Line[] }) {
  const [shown, more] = useMore(lines.length, 200, "lines");
  return (
    <>
      {lines.slice(0, shown).map(({ kind, before, after, text }) => (
        <div class={`patch-line ${kind}`}>
          <span>{before}</span>
          <span>{after}</span>
          <code>
            {text.slice(0, MAX_LINE_CHARS)}
            {text.length > MAX_LINE_CHARS && (
              <i class="dim"> and {count(text.length - MAX_LINE_CHARS)} more characters</i>
            )}
          </code>
        </div>
      ))}
      {more}
    </>
  );
}
