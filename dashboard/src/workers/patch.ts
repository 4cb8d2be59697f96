// A patch in git's format, as files and their numbered lines.

import { parsePatch, type StructuredPatchHunk } from "diff";
import { serve } from "./serve";

export interface Line {
  kind: "added" | "removed" | "kept" | "note";
  before?: number;
  after?: number;
  text: string;
}

export function read(patch: string) {
  return patch.split(/(?<=\n)(?=diff --git )/).flatMap((part) => {
    const [text, binary] = part.split("\nGIT binary patch\n");
    return parsePatch(text!).map(({ newFileName, oldFileName, isCreate, isDelete, oldMode, newMode, hunks }) => {
      const lines = hunks.flatMap(numbered);
      const notes = [
        isCreate && "new",
        isDelete && "deleted",
        binary !== undefined && "binary",
        oldMode && newMode && `mode ${oldMode} → ${newMode}`,
      ];
      return {
        name: (isDelete ? oldFileName : newFileName)!.slice("a/".length),
        notes: notes.filter(Boolean) as string[],
        added: lines.filter((line) => line.kind === "added").length,
        removed: lines.filter((line) => line.kind === "removed").length,
        lines,
      };
    });
  });
}

function numbered({ oldStart, newStart, lines }: StructuredPatchHunk, position: number): Line[] {
  let [before, after] = [oldStart, newStart];
  const shown = lines.map((text): Line => {
    if (text.startsWith("+")) return { kind: "added", after: after++, text };
    if (text.startsWith("-")) return { kind: "removed", before: before++, text };
    return text.startsWith("\\") ? { kind: "note", text } : { kind: "kept", before: before++, after: after++, text };
  });
  return position ? [{ kind: "note", text: "⋯" }, ...shown] : shown;
}

serve(read);
