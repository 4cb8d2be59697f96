// A form's field for files. Each is stored when it is chosen, so a draft keeps only its name and id.

import { access, baseUrl } from "../data/server";
import { useAction } from "./action";
import { count, json } from "./format";
import { Alert } from "./parts";
import { Mistake } from "./typed";

const MAX_BYTES = 2 ** 30;

/** A file, as a JSON value has it. */
interface Stored {
  "@file": string;
  name: string;
  media_type: string;
  size: number;
}

interface Uploaded {
  file?: { fileId: string; name?: string; mediaType: string; size?: string };
  error?: { message: string };
}

/** Over plain HTTP, since a browser cannot stream to Connect. */
async function upload(body: File, signal: AbortSignal): Promise<Stored> {
  const failure = (why: string) => new Mistake(`Could not upload ${body.name}: ${why}`);
  if (body.size > MAX_BYTES) throw failure("it is over the limit of 1 GiB.");
  const url = `${baseUrl}v1/files?${new URLSearchParams({ name: body.name, temporary: "true" })}`;
  const headers = access.token ? { Authorization: `Bearer ${access.token}` } : undefined;
  // Without the system's type for it, which for a CSV file can be Excel's. The server then goes by the name.
  const { file, error } = await fetch(url, { method: "POST", body: body.slice(), headers, signal })
    .then((response) => response.json() as Promise<Uploaded>)
    .catch((): Uploaded => ({}));
  if (!file) throw failure(error?.message ?? "it did not reach the server. Choose it again.");
  return { "@file": file.fileId, name: file.name ?? "", media_type: file.mediaType, size: Number(file.size ?? 0) };
}

interface Props {
  id: string;
  many: boolean;
  /** As JSON, or empty. */
  value: string;
  set: (value: string) => void;
  /** The form's uploads that are under way, by their fields' ids. */
  uploads: Map<string, AbortController>;
}

export function FileField({ id, many, value, set, uploads }: Props) {
  const action = useAction();
  const files = value ? [JSON.parse(value) as Stored | Stored[]].flat() : [];
  const keep = (kept: Stored[]) => set(many ? json(kept) : kept[0] ? json(kept[0]) : "");
  const cancel = () => uploads.get(id)?.abort();
  const onChange = ({ currentTarget: input }: { currentTarget: HTMLInputElement }) => {
    const chosen = [...input.files!];
    input.value = "";
    action.run("upload", async () => {
      const { signal } = uploads.set(id, new AbortController()).get(id)!;
      const kept = many ? [...files] : [];
      try {
        for (const file of chosen) {
          kept.push(await upload(file, signal));
          keep(kept);
        }
      } catch (error) {
        if (!signal.aborted) throw error;
      } finally {
        uploads.delete(id);
      }
    });
  };
  return (
    <>
      <div class="upload">
        <span class="button">
          {many ? "Add files" : "Choose a file"}
          <input id={id} type="file" multiple={many} disabled={action.busy} onChange={onChange} />
        </span>
        {files.map((file) => (
          <span class="chosen">
            {file.name} <span class="dim">{count(file.size ?? 0)} bytes</span>
            <button
              class="quiet"
              aria-label={`Remove ${file.name}`}
              disabled={action.busy}
              onClick={() => keep(files.filter((other) => other !== file))}
            >
              ×
            </button>
          </span>
        ))}
        {action.busy && (
          <span class="chosen">
            Uploading…
            <button class="quiet" aria-label="Cancel the upload" onClick={cancel}>
              ×
            </button>
          </span>
        )}
      </div>
      <Alert>{action.error}</Alert>
    </>
  );
}
