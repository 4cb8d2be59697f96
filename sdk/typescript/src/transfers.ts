/** Moves a client's files to and from a server. */

import type { Connection } from "./connection.js";
import { NotFound } from "./errors.js";
import { type File, type Source, storing } from "./file.js";

/** Sends no bytes if it was stored before, and the user still has it. */
export async function upload(connection: Connection, file: File, temporary: boolean, signal?: AbortSignal) {
  const query = new URLSearchParams({ file_id: file.fileId, temporary: String(temporary) });
  const send = (body?: Blob | Uint8Array<ArrayBuffer>) => connection.upload(query, body, signal);
  try {
    if (file.fileId) return void (await send());
  } catch (error) {
    if (!(error instanceof NotFound && file.local)) throw error;
  }
  file.fileId = await send(file.local);
}

/** The request that `build` gives, once the files in it are uploaded. They go with their runs. */
export function uploading<T>(connection: Connection, signal: AbortSignal | undefined, build: () => T) {
  return storing(build, (file) => upload(connection, file, true, signal));
}

/** For the files of a run's tree or, with no `runId`, the caller's own. */
export function sourceOf(connection: Connection, runId = "", signal?: AbortSignal): Source {
  return async function* (fileId) {
    const request = { fileId, runId, offset: 0n };
    for await (const { data } of connection.stream((runs) => runs.readFile(request), signal)) {
      request.offset += BigInt(data.length);
      if (data.length) yield data;
    }
  };
}
