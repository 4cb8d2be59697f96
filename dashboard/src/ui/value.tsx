// A run's values: text or JSON, with the files that it names. A large one is loaded when it is asked for.

import type { ComponentChildren } from "preact";
import { useMemo, useState } from "preact/hooks";
import type { RunEnd } from "v1/event_pb";
import type { Blob as Large, Payload } from "v1/payload_pb";
import { filesIn, readFile, save, type Stored } from "../data/files";
import { useAction } from "./action";
import { bytes, indented, visible } from "./format";
import { usePolled } from "./hooks";
import { Markdown } from "./markdown";
import { Alert } from "./parts";
import { Clipped, useMore } from "./text";

interface Given {
  /** A run whose tree has the value, or "" if it is the reader's own. Without either, nothing can be loaded. */
  runId?: string;
  text: string;
  /** If it is set, `text` is not the value. */
  blob?: Large;
}

export const PlainText = (given: Given) => <Whole {...given} show={(text) => <Clipped text={text} class="text" />} />;

export const AnswerText = ({ streaming, ...given }: Given & { streaming?: boolean }) => (
  <Whole {...given} show={(text) => <Markdown text={text} streaming={streaming} />} />
);

export function Value({ runId, of: { json, blob } }: { runId?: string; of: Pick<Payload, "json" | "blob"> }) {
  const show = (text: string) => (
    <>
      <FilesIn runId={runId} text={text} />
      <Clipped text={text} format={/^\s*[[{"]/.test(text) ? indented : undefined} />
    </>
  );
  return <Whole {...{ runId, blob, show }} text={json} name="value.json" />;
}

type Showing = Given & { show: (text: string) => ComponentChildren; name?: string };

const Whole = (props: Showing) =>
  props.blob ? <OnDemand key={props.blob.fileId} {...props} blob={props.blob} /> : <>{props.show(props.text)}</>;

function OnDemand({ runId, blob, show, name = "text.txt" }: Showing & { blob: Large }) {
  const [text, setText] = useState<string>();
  const action = useAction();
  if (text !== undefined) return <>{show(text)}</>;
  if (runId === undefined) return <pre class="dim">{blob.beginning}…</pre>;
  const load = () => action.run("load it", async () => setText(await (await readFile(runId, blob.fileId)).text()));
  return (
    <div class="large">
      <pre class="dim">{blob.beginning}…</pre>
      <div class="offers">
        <button class="link" aria-busy={action.busy} onClick={load}>
          Show all {bytes(blob.size)}
        </button>
        <Download name={name} read={() => readFile(runId, blob.fileId)} />
      </div>
      <Alert>{action.error}</Alert>
    </div>
  );
}

/** Whether a run's answer is the text that it streamed. A large one that may be is loaded, to be sure. */
export function useIsStreamed(runId: string, text: string, end?: RunEnd) {
  const blob = end?.finalTextBlob;
  const isAlike = useMemo(
    () => blob !== undefined && text.startsWith(blob.beginning) && new Blob([text]).size === Number(blob.size),
    [blob, text],
  );
  const compare = async ({ signal }: { signal: AbortSignal }) =>
    isAlike && (await (await readFile(runId, blob!.fileId, signal)).text()) === text;
  const { value, link } = usePolled([runId, isAlike], compare, undefined, () => true);
  return blob ? isAlike && !link.error && value !== false : end?.finalText === text;
}

export function FilesIn({ runId, text }: Given) {
  return <Files runId={runId} files={useMemo(() => filesIn(text), [text])} />;
}

export function Files({ runId, files }: { runId?: string; files: Stored[] }) {
  const [shown, more] = useMore(files.length, 20, "files");
  if (!files.length) return null;
  return (
    <ul class="files">
      {files.slice(0, shown).map(({ fileId, name, size }) => (
        <li key={fileId + name}>
          <bdi>{visible(name) || "No name"}</bdi>
          <span class="dim">{bytes(size)}</span>
          {runId !== undefined && <Download name={name || fileId} read={() => readFile(runId, fileId)} />}
        </li>
      ))}
      {more && <li>{more}</li>}
    </ul>
  );
}

export function Download({ name, read }: { name: string; read: () => Promise<Blob> }) {
  const action = useAction();
  const download = () => action.run("download it", async () => save(name, await read()));
  return (
    <>
      <button class="link" aria-label={`Download ${visible(name)}`} aria-busy={action.busy} onClick={download}>
        Download
      </button>
      <Alert>{action.error}</Alert>
    </>
  );
}
