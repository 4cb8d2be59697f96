// What a question is about, as each kind needs it told.

import { type Question, QuestionKind } from "v1/talk_pb";
import { may } from "../data/session";
import { count } from "./format";
import { Facts } from "./parts";
import { FilesIn } from "./value";

export function Subject({ question, mayApprove }: { question: Question; mayApprove: boolean }) {
  const { kind, text, tool, secret, user, tasks, runId, argumentsPayload } = question;
  if (kind === QuestionKind.MISMATCH) return <Parked question={question} />;
  if (secret) {
    return mayApprove ? (
      <p>It is stored encrypted, as your own. The run goes on, and your later runs have it too.</p>
    ) : (
      <p>
        The run goes on when {user} stores the secret <code>{secret}</code>, or an admin stores one for the tenant.
      </p>
    );
  }
  const untold = Number(question.arguments?.children ?? 0) - tasks.length;
  return (
    <>
      <p class="text">{kind === QuestionKind.TOOL ? text.split(`Call ${tool} with `)[0] : text}</p>
      <FilesIn runId={may("read", "read-tenant") ? runId : undefined} text={argumentsPayload?.json ?? ""} />
      {tasks.length > 0 && (
        <ol aria-label="Children" tabIndex={0}>
          {tasks.map((task) => (
            <li>{task}</li>
          ))}
          {untold > 0 && <p class="dim">And {count(untold)} more.</p>}
        </ol>
      )}
    </>
  );
}

function Parked({ question: { change, hasOutcome } }: { question: Question }) {
  const words = (change.charAt(0).toUpperCase() + change.slice(1)).split("`");
  return (
    <>
      <p class="text change">{words.map((part, n) => (n % 2 ? <code>{part}</code> : part))}.</p>
      <Facts
        of={{
          "Keep the outcome":
            hasOutcome &&
            "The run goes on with what that call gave before. If the call was cut off, it runs again with its old key.",
          "Fail the run": "It ends with the error REPLAY_MISMATCH, as it does if nobody answers in time.",
          "Or deploy": `The run goes on by itself on code that matches.${hasOutcome ? "" : " No one recorded outcome can be kept for this change."}`,
        }}
      />
    </>
  );
}
