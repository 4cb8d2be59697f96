// The open questions of a tree, on its page.

import { useState } from "preact/hooks";
import { type Question, QuestionKind } from "v1/talk_pb";
import type { Run } from "../../data/run";
import { runs } from "../../data/server";
import { may } from "../../data/session";
import type { Tree } from "../../data/tree";
import { count, estimate } from "../../ui/format";
import { usePolled } from "../../ui/hooks";
import { Questions } from "../../ui/questions";

const AT_ONCE = 10;

export function Asked({ tree, root, off }: { tree: Tree; root: Run; off?: string }) {
  const [wanted, setWanted] = useState(AT_ONCE);
  // A parked run's question is in no event, since only an admin may see it.
  const hasParked = !off && may("admin") && root.subtree().some((run) => run.parked);
  const listed = usePolled(
    [hasParked],
    async (options) => (hasParked ? (await runs.listQuestions({ runId: root.id }, options)).questions : []),
    1000,
    () => !hasParked,
  );
  const parked = listed.value?.filter(({ kind }) => kind === QuestionKind.MISMATCH) ?? [];
  const open = [...tree.open.map((asked) => asked.question), ...parked];
  const more = ({ kind, runId, questionId }: Question) => {
    const batch = tree.runs.get(runId)?.batches.get(tree.questions.get(questionId)?.call ?? 0);
    if (kind !== QuestionKind.FAN_OUT || !batch) return null;
    const pace = batch.maxConcurrency ? ` · ${batch.maxConcurrency} at a time` : "";
    return <p class="dim">{estimate(batch.estimate) + pace}</p>;
  };
  const cannot = off ?? (may("write", "approve", "admin") ? undefined : "Answering needs the scope write or approve.");
  return (
    <>
      {/* Each moment of the past has a list of its own. */}
      <Questions key={off ? tree.sequence : "now"} open={open.slice(0, wanted)} off={cannot} more={more} />
      {open.length > wanted && (
        <button onClick={() => setWanted(wanted + AT_ONCE)}>More questions: {count(open.length - wanted)}</button>
      )}
    </>
  );
}
