// Open questions, each as a card that answers it. No card takes the place of another by itself.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { type Answer, type Question, QuestionKind, Verdict } from "v1/talk_pb";
import { inbox } from "../data/inbox";
import { runs } from "../data/server";
import { caller, may } from "../data/session";
import { ms, objectIn } from "../data/values";
import { randomName, Trigger, useAction } from "./action";
import { useForm } from "./form";
import { place, when } from "./format";
import { useDraft, usePolled } from "./hooks";
import { outcomeOf } from "./outcome";
import { Alert } from "./parts";
import { href } from "./route";
import { useHeight, useStillList } from "./still";
import { Subject } from "./subject";
import { Mistake } from "./typed";

const KINDS: Record<number, [label: string, wish: string, yes: string, no: string]> = {
  [QuestionKind.ASK]: ["Question", "asks", "Answer", "Refuse"],
  [QuestionKind.TOOL]: ["Tool approval", "wants to call", "Approve", "Refuse"],
  [QuestionKind.FAN_OUT]: ["Held fan-out", "waits for approval to fan out", "Approve", "Refuse"],
  [QuestionKind.BUDGET]: ["Budget", "has run out of budget", "Approve", "Refuse"],
  [QuestionKind.MISMATCH]: ["Parked run", "no longer matches its history", "Keep the outcome", "Fail the run"],
  [QuestionKind.SECRET]: ["Secret", "needs a secret", "Store the secret", "Refuse"],
};
const WITH_FORM = [QuestionKind.ASK, QuestionKind.TOOL, QuestionKind.BUDGET];
const BUDGET_FIELDS = {
  max_cost_micros: { label: "Cost budget in dollars", kind: "dollars" },
  max_tokens: { label: "Token budget" },
} as const;

interface Props {
  open: Question[];
  /** Why they cannot be answered now. */
  off?: string;
  more?: (question: Question) => ComponentChildren;
  empty?: ComponentChildren;
}

/** A closed one stays until it is dismissed. The reader's own answers go once no card is below them. */
export function Questions({ open, off, more, empty }: Props) {
  const [cards, drop] = useStillList(open, (question) => question.questionId);
  const [mine] = useState(() => new Set<string>());
  for (let last; (last = cards.at(-1))?.gone && mine.has(last.key); cards.pop()) drop(last.key);
  if (!cards.length) return <>{empty}</>;
  const closed = cards.filter((card) => card.gone);
  return (
    <>
      {cards.map(({ key, item, gone }) => (
        <Card key={key} question={item} off={off} gone={gone} answered={() => mine.add(key)} dismiss={() => drop(key)}>
          {more?.(item)}
        </Card>
      ))}
      {closed.length > 1 && (
        <button class="link" onClick={() => closed.forEach((card) => drop(card.key))}>
          Dismiss all that are closed
        </button>
      )}
    </>
  );
}

interface CardProps {
  question: Question;
  off?: string;
  gone: boolean;
  answered: () => void;
  dismiss: () => void;
  children: ComponentChildren;
}

/** Asked of the server once the question is no longer listed. Null means that the server knows of none. */
function useVerdict(questionId: string, gone: boolean) {
  const ask = async (options: { signal: AbortSignal }) =>
    gone ? ((await runs.listQuestions({ questionIds: [questionId] }, options)).answers[0] ?? null) : undefined;
  return usePolled([gone], ask, 1000, (answer) => answer?.verdict !== Verdict.UNSPECIFIED).value;
}

function Card({ question, off, gone, answered, dismiss, children }: CardProps) {
  const { questionId, kind, secret } = question;
  const [label, wish, yes, no] = KINDS[kind] ?? KINDS[QuestionKind.ASK]!;
  const isAsk = kind === QuestionKind.ASK;
  const [schema, proposed] = useMemo(
    () => [question.schemaPayload, question.argumentsPayload].map(objectIn),
    [question.schemaPayload?.json, question.argumentsPayload?.json],
  );
  const shape = schema ?? (isAsk ? { type: "string" } : { properties: {} });
  const fixed = kind === QuestionKind.BUDGET ? BUDGET_FIELDS : undefined;
  const form = useForm(`answer ${questionId}`, isAsk ? "Answer" : "Arguments", shape, proposed, fixed);
  // A secret may be pasted into the wrong box.
  const [comment, setComment] = useDraft(`comment ${questionId}`, "", Boolean(secret));
  const password = useRef<HTMLInputElement>(null);
  const [keystrokes, setKeystrokes] = useState(0);
  const [requestId] = useState(randomName);
  const [given, setGiven] = useState<Pick<Answer, "verdict" | "user" | "requestId">>();
  const told = useVerdict(questionId, gone);
  const answer = given ?? told;
  const closed = Boolean(given) || (gone && told?.verdict !== Verdict.UNSPECIFIED);
  const card = useHeight<HTMLElement>(closed);
  const action = useAction(form.version + keystrokes);
  // What was sent is shown for as long as the card is, and is no draft after that.
  useLayoutEffect(() => () => void (given && [form.clear(), setComment(undefined)]), [given]);

  const send = (approve: boolean) =>
    action.run((approve ? yes : no).toLowerCase(), async () => {
      const value = approve && (isAsk || form.edited) ? { json: JSON.stringify(form.value()) } : undefined;
      const { answer } = await runs.answerQuestion({ questionId, approve, comment, valuePayload: value, requestId });
      // The same answer from someone else is no refusal, but it was theirs.
      if (answer?.requestId === requestId) answered();
      setGiven(answer);
      inbox.link.again();
    });
  const store = () =>
    action.run(yes.toLowerCase(), async () => {
      const value = password.current!.value.trim();
      if (!value) throw new Mistake("Enter the secret first.");
      await runs.putSecret({ name: secret, value });
      if (password.current) password.current.value = "";
      answered();
      setGiven({ verdict: Verdict.APPROVED, user: "", requestId });
      inbox.link.again();
    });
  // A secret is stored as its sender's own, so nobody else's would reach the run.
  const mayApprove = secret
    ? question.user === caller?.user && may("write")
    : kind !== QuestionKind.MISMATCH || question.hasOutcome;
  const approve = secret ? store : () => send(true);
  // An approval always takes its button. So does a comment, which may be the reason for a refusal.
  const enter = (isAsk || secret) && !closed ? approve : undefined;
  const onKeyDown = (event: KeyboardEvent) => {
    const isEnter = event.key === "Enter" && !event.shiftKey && !event.repeat && !event.isComposing;
    if (isEnter && (event.target as Element).matches("[data-one-line]")) enter?.();
  };
  const who = answer?.requestId === requestId ? "you" : "someone else";
  const outcome = answer?.verdict
    ? outcomeOf(question, answer, who)
    : told === null
      ? "Its run is no longer there"
      : "No longer open";
  const isOwn = question.needsOtherUser && caller?.authenticated && caller.user === question.user;
  return (
    <section ref={card} class={`question ${closed ? "closed" : ""}`} aria-label={label} data-question={questionId}>
      <Heading question={question} wish={wish} />
      {closed && (
        <button class="quiet dismiss" aria-label="Dismiss" title="Dismiss" onClick={dismiss} disabled={!gone}>
          ×
        </button>
      )}
      <Subject question={question} mayApprove={mayApprove} />
      {children}
      <fieldset disabled={Boolean(off)} onKeyDown={onKeyDown}>
        {WITH_FORM.includes(kind) && form.view}
        {secret && mayApprove && (
          <label class="field">
            <span>{secret}</span>
            <input
              ref={password}
              type="password"
              autocomplete="off"
              onInput={() => setKeystrokes(keystrokes + 1)}
              data-one-line
            />
          </label>
        )}
        <div class="send">
          <input
            aria-label="Comment"
            placeholder={secret ? "Why you refuse (never the secret)" : "A comment, if you like"}
            value={comment}
            onInput={(event) => setComment(event.currentTarget.value)}
          />
          <div class="buttons answers">
            {mayApprove && (
              <Trigger action={action} off={closed ? outcome : off} kind="primary" press={approve}>
                {!isAsk && form.edited ? "Approve with edits" : yes}
              </Trigger>
            )}
            <Trigger action={action} off={closed ? outcome : off} kind="danger" press={() => send(false)}>
              {no}
            </Trigger>
            <b class="outcome" role="status">
              {closed && outcome}
            </b>
          </div>
        </div>
      </fieldset>
      {isOwn && <p class="dim">This is your own run, so someone else must approve.</p>}
      <Alert>{!closed && action.error}</Alert>
    </section>
  );
}

function Heading({ question, wish }: { question: Question; wish: string }) {
  const { agent, runId, tool } = question;
  const path = [...question.agentsAbove, agent].join(" › ");
  return (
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
  );
}
