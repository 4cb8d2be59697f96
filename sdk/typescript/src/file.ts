/** A file as a value. In JSON it is a small object with its id, and its bytes travel apart. */

import { refusal } from "./errors.js";

const KEY = "@file";
const ID = /^file_[0-9a-f]{64}$/;
const [MAX_BYTES, CHUNK_BYTES] = [2 ** 30, 2 ** 20];
const FIELDS = new Map(
  Object.entries({ [KEY]: "string", name: "string", media_type: "string", size: "number" }),
);
const MEDIA_TYPES = new Map(
  Object.entries({
    csv: "text/csv",
    gif: "image/gif",
    html: "text/html",
    jpeg: "image/jpeg",
    jpg: "image/jpeg",
    json: "application/json",
    md: "text/markdown",
    pdf: "application/pdf",
    png: "image/png",
    txt: "text/plain",
    webp: "image/webp",
    xml: "application/xml",
    zip: "application/zip",
  }),
);

/** Where stored files are read from, by their ids. */
export type Source = (fileId: string) => AsyncIterable<Uint8Array>;

interface Reference {
  fileId: string;
  name: string;
  mediaType: string;
  size: number | bigint;
}

let collected: Set<File> | undefined;

/** Bytes or a Blob, of up to 1 GiB. It is stored when a run first gets or records it. */
export class File {
  /** Empty until it has been stored. */
  fileId = "";
  readonly name: string;
  readonly mediaType: string;
  readonly size: number;
  #data: Uint8Array<ArrayBuffer> | Blob | Source;

  /** For a path in Node, give `await fs.openAsBlob(path)`. `mediaType` goes by the name's ending. */
  constructor(data: Uint8Array | Blob, options: { name?: string; mediaType?: string } = {}) {
    if (!(data instanceof Uint8Array || data instanceof Blob))
      throw new TypeError("a File takes a Uint8Array or a Blob: for text, use a TextEncoder");
    const own = data instanceof Blob ? (data as Blob & { name?: string }) : undefined;
    this.size = data instanceof Blob ? data.size : data.length;
    this.name = options.name ?? own?.name ?? "";
    this.mediaType = options.mediaType || own?.type || typeBy(this.name);
    if (this.size > MAX_BYTES) throw refusal("TOO_LARGE", "the file is over the limit of 1 GiB", "data");
    if (!/^[^\p{Cc}\p{Cs}]{0,255}$/u.test(this.name))
      throw refusal("INVALID_FIELD", "must be one line of up to 255 characters", "name");
    if (!/^[\w.+-]{1,100}\/[\w.+-]{1,100}(;[ -~]{1,100})?$/.test(this.mediaType))
      throw refusal("INVALID_FIELD", "must be like application/pdf", "mediaType");
    this.#data = data instanceof Blob ? data : new Uint8Array(data);
  }

  /** One that a server has. */
  static stored({ fileId, name, mediaType, size }: Reference, source: Source): File {
    const file = Object.assign(new File(new Uint8Array()), { fileId, name, mediaType, size: Number(size) });
    file.#data = source;
    return file;
  }

  /** Its data, if it was made here and did not come from a server. */
  get local(): Uint8Array<ArrayBuffer> | Blob | undefined {
    return typeof this.#data === "function" ? undefined : this.#data;
  }

  /** All of it, in memory. */
  async read(): Promise<Uint8Array> {
    const chunks = [];
    for await (const chunk of this.stream()) chunks.push(chunk);
    const whole = new Uint8Array(chunks.reduce((size, { length }) => size + length, 0));
    chunks.reduce((at, chunk) => (whole.set(chunk, at), at + chunk.length), 0);
    return whole;
  }

  /** A megabyte or two at a time. */
  async *stream(): AsyncGenerator<Uint8Array, void> {
    const data = this.#data;
    if (typeof data === "function") return void (yield* data(this.fileId));
    for (let at = 0; at < this.size; at += CHUNK_BYTES) {
      const chunk = data.slice(at, at + CHUNK_BYTES);
      yield chunk instanceof Blob ? new Uint8Array(await chunk.arrayBuffer()) : chunk;
    }
  }

  toJSON() {
    if (this.local) collected?.add(this);
    return { [KEY]: this.fileId, name: this.name, media_type: this.mediaType, size: this.size };
  }
}

/** What `build` gives, and the files made here that it has turned into JSON. */
export function collect<T>(build: () => T): [T, File[]] {
  const [outer, files] = [collected, (collected = new Set<File>())];
  try {
    return [build(), [...files]];
  } finally {
    collected = outer;
  }
}

/** What `build` gives once the files in it are stored, and so have their ids. */
export async function storing<T>(build: () => T, store: (file: File) => Promise<unknown>): Promise<T> {
  const [built, files] = collect(build);
  for (const file of files) await store(file);
  return files.length ? build() : built;
}

/** For `spec.files`. */
export function toReferences(files: readonly File[] = []) {
  if (!Array.isArray(files) || !files.every((file) => file instanceof File))
    throw new TypeError("files must be an array of Runtree's File");
  return files.map((file) => {
    const { [KEY]: fileId, name, media_type: mediaType, size } = file.toJSON();
    return { fileId, name, mediaType, size: BigInt(size) };
  });
}

/** Data that has just been parsed from `json`, with each file as a `File`. */
export function withFiles<T>(data: T, json: string | undefined, source: Source): T {
  return json?.includes(KEY) ? (revived(data, source) as T) : data;
}

function revived(data: unknown, source: Source): unknown {
  if (data === null || typeof data !== "object") return data;
  if (Array.isArray(data)) return data.map((item) => revived(item, source));
  const entries = Object.entries(data);
  const { [KEY]: fileId, name = "", media_type, size = 0 } = data as Partial<ReturnType<File["toJSON"]>>;
  if (entries.every(([key, item]) => typeof item === FIELDS.get(key)) && ID.test(fileId ?? ""))
    return File.stored({ fileId: fileId!, name, mediaType: media_type || typeBy(name), size }, source);
  return Object.fromEntries(entries.map(([key, item]) => [key, revived(item, source)]));
}

function typeBy(name: string): string {
  return MEDIA_TYPES.get(/\.([^.]*)$/.exec(name.toLowerCase())?.[1] ?? "") ?? "application/octet-stream";
}
