// The selected run: what it was asked, what it has said and done, and what that cost.

import { type RunEvent, Runner } from "v1/event_pb";
import type { Payload } from "v1/payload_pb";
import { SpawnMode } from "v1/run_pb";
import { QuestionKind, Verdict } from "v1/talk_pb";
import { toolsCalled } from "../../data/calls";
import type { Run } from "../../data/run";
import type { Asked, Tree } from "../../data/tree";
import { tokensOf, type Usage } from "../../data/values";
import { cost, count, dollars, duration, fault, reuse, savings, tally, when } from "../../ui/format";
import { Facts, Json, labelLinks, Meter, pairs, Section, Status } from "../../ui/parts";
import { href } from "../../ui/route";
import { AnswerText, Files, PlainText, useIsStreamed, Value } from "../../ui/value";
import { chatLink } from "../chats";
import { CallList } from "./calls";
import { Controls, Messages } from "./controls";
import { Decisions } from "./decisions";
import { Changes } from "./diff";
import { Ending } from "./ending";
import { eventJson } from "./log";
import { showTree } from "./shown";
import { Standing } from "./standing";
import { TeamGraph } from "./team";

const MAX_LISTED = 100;

export function Detail({
  tree,
  run,
  now,
  off,
  event,
}: {
  tree: Tree;
  run: Run;
  now: number;
  off?: string;
  event?: RunEvent;
}) {
  const { spec, end } = run;
  const isClosing = run.closing === "answered" && run.status === "failed";
  const answer = run.returned ?? (run.status === "completed" || isClosing ? end : undefined);
  const isStreamed = useIsStreamed(run.id, run.text, answer);
  const asked = [...tree.questions.values()].filter(({ question }) => question.runId === run.id);
  const answered = asked.filter((each) => each.answer).slice(-MAX_LISTED);
  const holds = asked.some(({ question, answer }) => !answer && question.kind === QuestionKind.FAN_OUT);
  return (
    <>
      <header>
        <button class="link to-tree" onClick={showTree}>
          ↑ Tree
        </button>
        <h2>{spec.agent}</h2>
        <Status of={run.status} />
        <Controls {...{ run, off, holds }} />
      </header>
      <Ending {...{ tree, run, now }} />
      <Standing run={run} />
      <TeamGraph run={run} />
      <Decisions run={run} />
      <Spent run={run} />
      <Changes tree={tree} />
      {spec.prompt && (
        <Section title="Prompt">
          <PlainText runId={run.id} text={spec.prompt} blob={spec.promptBlob} />
        </Section>
      )}
      {spec.files.length > 0 && (
        <Section title="Files">
          <Files runId={run.id} files={spec.files} />
        </Section>
      )}
      {run.text && !(isClosing && isStreamed) && (
        <Section title="Output">
          <AnswerText runId={run.id} text={run.text} streaming={run.status === "running" && !run.awaitingInput} />
        </Section>
      )}
      {answer?.finalText && (isClosing || !isStreamed) && (
        <Section title={isClosing ? "Closing answer" : "Answer"}>
          <AnswerText runId={run.id} text={answer.finalText} blob={answer.finalTextBlob} />
        </Section>
      )}
      <Data title="Result" run={run} of={answer?.structuredPayload} />
      <Messages run={run} off={off} />
      {run.refused.length > 0 && (
        <Section title="Refused children">
          {run.refused.slice(-MAX_LISTED).map(({ agent, title, error }) => (
            <p class="text">
              <b>{agent}</b> {title} <span class="error">{fault(error)}</span>
            </p>
          ))}
        </Section>
      )}
      {answered.length > 0 && <Section title="Answered questions">{answered.map(closed)}</Section>}
      {(["model", "tool", "step"] as const).map((kind) => (
        <CallList key={kind} {...{ run, kind, now }} />
      ))}
      {event && (
        <Section title={`Event ${event.sequence}`}>
          <Json of={event} as={eventJson} />
        </Section>
      )}
      <Data title="State" run={run} of={run.state} />
      <Data title="Params" run={run} of={spec.paramsPayload} />
      <About run={run} now={now} />
    </>
  );
}

const Data = ({ title, run, of }: { title: string; run: Run; of?: Payload }) =>
  of ? (
    <Section title={title}>
      <Value runId={run.id} of={of} />
    </Section>
  ) : null;

function closed({ question, answer }: Asked) {
  const verdict = [Verdict[answer!.verdict]?.toLowerCase(), answer!.user].filter(Boolean).join(" by ");
  return (
    <div key={question.questionId} class="message">
      <p class="text">{question.text}</p>
      <span class="dim text">{[verdict, answer!.comment].filter(Boolean).join(": ")}</span>
      {answer!.valuePayload && <Value runId={question.runId} of={answer!.valuePayload} />}
    </div>
  );
}

function Spent({ run }: { run: Run }) {
  const line = (name: string, used: Usage) => (
    <tr>
      <th scope="row">{name}</th>
      {[count(used.inputTokens), count(used.outputTokens), cost(used)].map((cell) => (
        <td>{cell}</td>
      ))}
    </tr>
  );
  // Every budget above a run binds it too.
  const meters = run.lineage().flatMap(({ budget, total, spec }, above) => {
    const whose = above ? ` of ${spec.agent}` : "";
    return [
      budget?.maxCostMicros ? (
        <Meter name={`Cost budget${whose}`} used={total.costMicros} limit={budget.maxCostMicros} show={dollars} />
      ) : null,
      budget?.maxTokens ? (
        <Meter name={`Token budget${whose}`} used={tokensOf(total)} limit={budget.maxTokens} show={count} />
      ) : null,
    ];
  });
  return (
    <Section title="Usage">
      <table class="usage">
        <tbody>
          <tr>
            {["", "Tokens in", "Tokens out", "Cost"].map((name) => (
              <th scope="col">{name}</th>
            ))}
          </tr>
          {line("Own", run.usage)}
          {line("Subtree", run.total)}
        </tbody>
      </table>
      {savings(run.total) && <p class="savings">{savings(run.total)}</p>}
      {run.total.estimated && <p class="dim">A call of unknown outcome is counted at its upper bound.</p>}
      {run.total.costIncomplete && <p class="dim">A model has no known price, so the cost is too low.</p>}
      {meters}
    </Section>
  );
}

function About({ run, now }: { run: Run; now: number }) {
  const { spec, terms } = run;
  const { runs, calls, saved } = run.reuse;
  const labelled = run.events
    .filter(({ kind }) => kind.case === "labelled")
    .slice(-MAX_LISTED)
    .map(
      ({ kind, sequence }) =>
        kind.case === "labelled" && (
          <p>
            {pairs(kind.value.labels).join(", ")}{" "}
            <a href={href("runs", run.id, { at: `${sequence}` })}>at event {count(sequence)}</a>
          </p>
        ),
    );
  const [time, original] = [run.elapsed(now), terms.originalRunIds[0]];
  return (
    <Section title="About">
      <Facts
        of={{
          Id: <code>{run.id}</code>,
          Spawned: when(run.spawnTime),
          Time: time !== undefined && duration(time),
          "Wall limit": spec.maxWallSeconds && duration(1000 * spec.maxWallSeconds),
          "Stop reason": run.end?.stopReason,
          "Clean-up": run.end && (run.endTime ? run.end.cleanupSkipped && "skipped" : "under way"),
          Mode: terms.mode && SpawnMode[terms.mode]?.toLowerCase(),
          Runner: Runner[terms.runner]?.toLowerCase(),
          Model: run.model,
          "Tools called": tally(toolsCalled(run.calls).map(({ name }) => name)),
          User: terms.user,
          Schedule: terms.schedule && <a href={href("schedules", terms.schedule)}>{terms.schedule}</a>,
          Conversation:
            spec.conversation &&
            (run.parent ? (
              spec.conversation
            ) : (
              <a href={chatLink(spec.conversation, terms.user)}>{spec.conversation}</a>
            )),
          Original: original && <a href={href("runs", original)}>{original}</a>,
          Reused: Boolean(runs || calls || tokensOf(saved) || saved.costMicros) && reuse(run.reuse),
          Labels: labelLinks(spec.labels),
          "Set midway": labelled.length > 0 && labelled,
        }}
      />
    </Section>
  );
}
