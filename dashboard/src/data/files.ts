// Stored bytes: files, large values and patches. They come over Connect, since a link cannot carry a token.

import { watches } from "./server";

export interface Stored {
  fileId: string;
  name: string;
  size: number | bigint;
}

/** Whole, or not at all. The browser keeps a large blob on its disk. */
export async function gather<M>(stream: AsyncIterable<M>, bytesOf: (message: M) => Uint8Array) {
  const pieces: Blob[] = [];
  for await (const message of stream) pieces.push(new Blob([bytesOf(message) as Uint8Array<ArrayBuffer>]));
  return new Blob(pieces);
}

/** `runId` is a run whose tree names the file. */
export const readFile = (runId: string, fileId: string, signal?: AbortSignal) =>
  gather(watches.readFile({ runId, fileId }, { signal }), (piece) => piece.data);

/** With a type that no browser shows, since the address has the page's own origin. */
export function save(name: string, content: Blob | string) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Those that a JSON text names, at any depth. Any other text has none. */
export function filesIn(text: string) {
  const found = new Map<string, Stored>();
  const note = (_: string, value: unknown) => {
    const { "@file": fileId, name, size } = (value ?? {}) as Record<string, unknown>;
    if (typeof fileId === "string" && typeof name === "string" && typeof size === "number") {
      found.set(fileId + name, { fileId, name, size });
    }
    return value;
  };
  try {
    if (text.includes('"@file"')) JSON.parse(text, note);
  } catch {
    return [];
  }
  return [...found.values()];
}
