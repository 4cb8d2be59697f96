// A form made from a JSON Schema, which can also be edited as JSON.

import type { JsonObject, JsonValue } from "@bufbuild/protobuf";
import { useId, useMemo } from "preact/hooks";
import { readDraft } from "../data/drafts";
import { useAction } from "./action";
import { json } from "./format";
import { useDraft } from "./hooks";
import { Alert } from "./parts";
import { type Edits, type Input, inputsOf, isEdited, shown, valueOf, wholeInput } from "./schema";
import { FORMATS, Mistake, tried } from "./typed";
import { FileField } from "./upload";

type Uploads = Map<string, AbortController>;

// An upload goes on while the reader looks at another page.
const uploadsByDraft = new Map<string, Uploads>();

/**
 * `draft` names what is typed, and must change whenever `given` does.
 * `fixed` has other labels and kinds for some fields. Such a form is not edited as JSON.
 */
export function useForm(
  draft: string,
  name: string,
  schema: JsonObject,
  given?: JsonValue,
  fixed?: Record<string, Partial<Input>>,
) {
  const [edits, setEdits] = useDraft<Edits>(`fields ${draft}`, {});
  const [passwords, setPasswords] = useDraft<Edits>(`passwords ${draft}`, {}, true);
  const [raw, setRaw] = useDraft<Edits | undefined>(`json ${draft}`, undefined);
  const uploads = uploadsByDraft.get(draft) ?? (new Map() as Uploads);
  uploadsByDraft.set(draft, uploads);
  const [fields, whole] = useMemo(
    () => [
      inputsOf(schema, given, name).map((field): Input => ({ ...field, ...fixed?.[field.label] })),
      wholeInput(name, given),
    ],
    [draft, schema],
  );
  const [inputs, typed] = raw ? [[whole], raw] : [fields, { ...edits, ...passwords }];
  const version = JSON.stringify(typed) + uploads.size;
  const switching = useAction(version);
  const type = ({ key, kind }: Input, text: string) => {
    if (raw) setRaw({ [key]: text });
    else if (kind === "password") setPasswords({ ...passwords, [key]: text });
    // Read anew, since an upload ends after other fields have changed.
    else setEdits({ ...(readDraft(`fields ${draft}`) as Edits | undefined), [key]: text });
  };
  const read = (inputs: Input[]) => {
    if (uploads.size) throw new Mistake("A file is still being uploaded.");
    return valueOf(inputs, typed);
  };
  const edited = isEdited(inputs, typed) || uploads.size > 0;
  const toJson = () => {
    const { value, mistake } = tried(() => read(fields.map((field) => ({ ...field, required: false }))));
    if (mistake) switching.fail(mistake);
    // The fields are in another order than `given`, and that alone is no edit.
    else setRaw({ [whole.key]: json(edited ? value : (given ?? value)) });
  };
  // As JSON, a password would be in plain view, and in a draft.
  const hasJson = !fixed && fields[0]?.path.length !== 0 && fields.every((field) => field.kind !== "password");
  return {
    edited,
    /** Changes with each edit. */
    version,
    value: () => read(inputs),
    clear: () => [setEdits, setPasswords, setRaw].forEach((set) => set(undefined)),
    view: (
      <div class="form">
        {inputs.map((input) => (
          <Entry
            key={`${draft} ${input.key}`}
            input={input}
            value={typed[input.key] ?? shown(input)}
            set={(text) => type(input, text)}
            uploads={uploads}
          />
        ))}
        {(hasJson || raw) && (
          <button type="button" class="link" onClick={raw ? () => setRaw(undefined) : toJson}>
            {raw ? "Discard the JSON, and use the form" : "Edit as JSON"}
          </button>
        )}
        <Alert>{switching.error}</Alert>
      </div>
    ),
  };
}

const nameOf = (choice: JsonValue) => (typeof choice === "string" ? choice : JSON.stringify(choice));

/** What an empty field stands for. */
function whenEmpty({ kind, schema, given }: Input) {
  if (kind === "string" || kind === "password") return given === null ? "none" : "";
  if (given !== undefined && schema.nullable) return "none";
  return schema.default === undefined || schema.default === null ? "" : `${nameOf(schema.default)}, by default`;
}

function Entry(props: { input: Input; value: string; set: (text: string) => void; uploads: Uploads }) {
  const { input, value, set, uploads } = props;
  const { kind, label, description, required } = input;
  const id = useId();
  const box = {
    id,
    value,
    "aria-required": required,
    onInput: ({ currentTarget }: { currentTarget: { value: string } }) => set(currentTarget.value),
  };
  const placeholder = whenEmpty(input);
  const format = kind === "formatted" && FORMATS.get(input.schema.format as string);
  const notes = [kind === "json" && "JSON", format && `${format.what}, such as ${format.example}`];
  // There, Enter adds no line that nobody would see. Shift+Enter does.
  const oneLine = kind !== "json" && !value.includes("\n");
  const onKeyDown = (event: KeyboardEvent) =>
    oneLine && event.key === "Enter" && !event.shiftKey && !event.isComposing && event.preventDefault();
  const text = { ...box, placeholder, onKeyDown, "data-one-line": oneLine || undefined };
  return (
    <div class="field">
      <span>
        <label for={id}>{label}</label>{" "}
        <span class="dim">{[...notes, !required && "optional", description].filter(Boolean).join(" · ")}</span>
      </span>
      {kind === "choice" ? (
        <select {...box}>
          <option value="">{placeholder}</option>
          {input.choices.map((choice) => (
            <option value={json(choice)}>{nameOf(choice)}</option>
          ))}
        </select>
      ) : kind === "file" || kind === "files" ? (
        <FileField {...{ id, value, set, uploads }} many={kind === "files"} />
      ) : kind === "string" || kind === "json" ? (
        <textarea {...text} class={kind} rows={kind === "json" ? 3 : 1} spellcheck={false} />
      ) : kind === "password" ? (
        <input {...text} type="password" autocomplete="off" />
      ) : (
        <input {...text} autocomplete="off" />
      )}
    </div>
  );
}
