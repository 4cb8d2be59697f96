// Open questions, each as a card that answers it.

import { fromJson, type JsonValue } from "@bufbuild/protobuf";
import { ValueSchema } from "@bufbuild/protobuf/wkt";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { type Question, QuestionKind } from "v1/talk_pb";
import { inbox } from "../data/inbox";
import { redraw } from "../data/redraw";
import { runs } from "../data/server";
import { caller, may } from "../data/session";
import { ms } from "../data/values";
import { Trigger, useAction } from "./action";
import { useForm } from "./form";
import { place, when } from "./format";
import { useDraft } from "./hooks";
import { Alert } from "./parts";
import { href } from "./route";

const KINDS: Record<number, [label: string, wish: string]> = {
  [QuestionKind.ASK]: ["Question", "asks"],
  [QuestionKind.TOOL]: ["Tool approval", "wants to call"],
  [QuestionKind.FAN_OUT]: ["Held fan-out", "waits for approval to fan out"],
  [QuestionKind.BUDGET]: ["Budget", "has run out of budget"],
  [QuestionKind.MISMATCH]: ["Parked run", "no longer matches its history"],
  [QuestionKind.SECRET]: ["Secret", "needs a secret"],
};

interface Props {
  open: Question[];
  /** Why they cannot be answered now. */
  off?: string;
  more?: (question: Question) => ComponentChildren;
  empty?: ComponentChildren;
}

/** One that is closed goes, unless it has yet to tell why the reader's own answer was refused. */
export function Questions({ open, off, more, empty }: Props) {
  const [kept] = useState(() => new Map<string, [Question, number]>());
  const all = [...open];
  for (const [id, [question, index]] of kept)
    if (!open.some((q) => q.questionId === id)) all.splice(index, 0, question);
  if (!all.length) return <>{empty}</>;
  return (
    <>
      {all.map((question, index) => (
        <Card
          key={question.questionId}
          question={question}
          off={off}
          closed={!open.includes(question)}
          keep={(on) => void (on ? kept.set(question.questionId, [question, index]) : kept.delete(question.questionId))}
        >
          {more?.(question)}
        </Card>
      ))}
    </>
  );
}

interface CardProps {
  question: Question;
  off?: string;
  closed: boolean;
  keep: (on: boolean) => void;
  children: ComponentChildren;
}

function Card({ question, off, closed, keep, children }: CardProps) {
  const { questionId, kind, agent, runId, tool } = question;
  const [label, wish] = KINDS[kind] ?? ["Question", "asks"];
  const isAsk = kind === QuestionKind.ASK;
  const schema = question.schema ?? (isAsk ? { type: "string" } : { properties: {} });
  const form = useForm(`answer ${questionId}`, isAsk ? "Answer" : "Arguments", schema, question.arguments);
  const [comment, setComment] = useDraft(`comment ${questionId}`, "");
  const action = useAction();
  const answer = (approve: boolean, verb: string) =>
    action.run(verb, async () => {
      const value: JsonValue | undefined = approve && (isAsk || form.edited) ? form.value() : undefined;
      keep(true);
      await runs.answerQuestion({
        questionId,
        approve,
        comment,
        value: value === undefined ? value : fromJson(ValueSchema, value),
      });
      keep(false);
      inbox.link.again();
    });
  // An approval always takes its button. So does a comment, which may be the reason for a refusal.
  const onKeyDown = ({ key, repeat, isComposing, target }: KeyboardEvent) => {
    const inForm = (target as Element).matches(".form input");
    if (isAsk && inForm && key === "Enter" && !repeat && !isComposing) answer(true, "answer");
  };
  const dismiss = () => {
    keep(false);
    redraw();
  };
  const isOwn = question.needsOtherUser && caller?.authenticated && caller.user === question.user;
  const path = [...question.agentsAbove, agent].join(" › ");
  return (
    <section class="question" aria-label={label} data-question={questionId}>
      <header>
        <b>
          {agent}
          {place(runId)} {wish} {tool && <code>{tool}</code>}
        </b>
        <span class="dim">
          {may("read", "read-tenant") ? <a href={href("runs", runId)}>{path}</a> : path} · <code>{runId}</code>
          {caller?.authenticated && ` · for ${question.user}`} · until {when(ms(question.deadline))}
        </span>
      </header>
      <p class="text">{kind === QuestionKind.TOOL ? question.text.split(`Call ${tool} with `)[0] : question.text}</p>
      {question.secret && (
        <p>
          To store it, run <code>runtree secret put {question.secret}</code> as {question.user}.
        </p>
      )}
      {children}
      <fieldset disabled={Boolean(off)} onKeyDown={onKeyDown}>
        {kind !== QuestionKind.FAN_OUT && kind !== QuestionKind.MISMATCH && !question.secret && form.view}
        <div class="send">
          <input
            aria-label="Comment"
            placeholder={question.secret ? "Why you refuse (never the secret)" : "A comment for the agent"}
            value={comment}
            onInput={(event) => setComment(event.currentTarget.value)}
          />
          {closed && !action.busy ? (
            <button onClick={dismiss}>Dismiss</button>
          ) : (
            <div class="buttons">
              {!question.secret && (
                <Trigger
                  action={action}
                  off={off}
                  kind="primary"
                  press={() => answer(true, isAsk ? "answer" : "approve")}
                >
                  {isAsk ? "Answer" : form.edited ? "Approve with edits" : "Approve"}
                </Trigger>
              )}
              <Trigger action={action} off={off} kind="danger" press={() => answer(false, "refuse")}>
                Refuse
              </Trigger>
            </div>
          )}
        </div>
      </fieldset>
      {isOwn && <p class="dim">This is your own run, so someone else must approve.</p>}
      <Alert>{action.error}</Alert>
    </section>
  );
}
