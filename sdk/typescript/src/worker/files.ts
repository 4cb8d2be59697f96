/** A run's files: those that its code makes are stored before an action names them. */

import { createHash } from "node:crypto";
import type { Client } from "@connectrpc/connect";
import { LimitExceeded, NotFound, refusal, Unavailable } from "../errors.js";
import { collect, type File, type Source, storing } from "../file.js";
import type { RunService } from "../gen/runtree/v1/run_service_pb.js";
import { typed } from "./channel.js";
import { sha256 } from "./replay/arguments.js";
import { action } from "./replay/call.js";
import { describe } from "./replay/exceptions.js";
import type { Journal } from "./replay/journal.js";
import { scope } from "./scope.js";
import { pause } from "./waits.js";

const RETRY_SECONDS = 1;

export class RunFiles {
  constructor(
    private readonly journal: Journal,
    private readonly rpc: Client<typeof RunService>,
    private readonly holder: { runId: string; workerId: string },
  ) {}

  /** A file never changes, so code may read one outside a step. It then gets no outcome meanwhile. */
  readonly source: Source = (fileId) => {
    const chunks = this.#chunks(fileId);
    const take = () => chunks.next();
    const next = () => (scope.getStore()?.attempt ? take() : this.journal.quiet.putOff(take));
    return { [Symbol.asyncIterator]: () => ({ next, return: () => chunks.return() }) };
  };

  /** For a step's value. */
  stored<T>(build: () => T): Promise<T> {
    return storing(build, (file) => this.#keep(file));
  }

  /** For what the code ends with. */
  storedAlone<T>(build: () => T): Promise<T> {
    return storing(build, (file) => this.journal.quiet.putOff(() => this.#keep(file)));
  }

  /** For a call or a report, which the journal holds back until its files are stored. */
  storedSoon<T>(build: () => T): T {
    const [built, files] = collect(build);
    for (const file of files.map(identified)) {
      const fail = (error: unknown) =>
        this.journal.close(action({ case: "finish", value: { error: describe(error) } }));
      void this.journal.quiet.putOff(() => this.#keep(file).catch(fail));
    }
    return files.length ? build() : built;
  }

  async *#chunks(fileId: string): AsyncGenerator<Uint8Array, void> {
    const [request, left] = [{ ...this.holder, fileId, offset: 0n }, new AbortController()];
    const close = () => left.abort();
    this.journal.closed.addEventListener("abort", close);
    try {
      for (;;) {
        try {
          for await (const { data } of this.rpc.readFile(request, { signal: left.signal })) {
            request.offset += BigInt(data.length);
            if (data.length) yield data;
          }
          return;
        } catch (error) {
          await this.#waitOut(error);
        }
      }
    } finally {
      this.journal.closed.removeEventListener("abort", close);
      close();
    }
  }

  /** Sends no bytes if the user has them already. */
  async #keep(file: File): Promise<void> {
    if (!file.fileId) {
      const hash = createHash("sha256");
      for await (const chunk of file.stream()) hash.update(chunk);
      file.fileId = `file_${hash.digest("hex")}`;
    }
    const first = { ...this.holder, fileId: file.fileId };
    let unreadable: Error | undefined;
    async function* pieces(withData: boolean) {
      yield first;
      try {
        if (withData) for await (const data of file.stream()) yield { data };
      } catch (error) {
        // The server refuses what is cut short.
        unreadable = refusal("INVALID_FIELD", `cannot read the file: ${String(error)}`, "data");
      }
    }
    for (let withData = false; ; ) {
      try {
        return void (await this.rpc.uploadFile(pieces(withData), { signal: this.journal.closed }));
      } catch (error) {
        if (unreadable) throw unreadable;
        if (!withData && typed(error) instanceof NotFound) withData = true;
        else await this.#waitOut(error);
      }
    }
  }

  /** A run waits for its files, as it does for a database that is away. */
  async #waitOut(thrown: unknown): Promise<void> {
    this.journal.closed.throwIfAborted();
    const error = typed(thrown);
    if (!(error instanceof Unavailable || error instanceof LimitExceeded)) throw error;
    await pause(RETRY_SECONDS, this.journal.closed);
  }
}

/** A call is known by its files' ids, so it needs them at once. */
function identified(file: File): File {
  if (file.fileId) return file;
  if (file.local instanceof Blob)
    throw new TypeError("a File of a Blob needs I/O: return it from a step first");
  file.fileId = `file_${sha256(file.local!)}`;
  return file;
}
