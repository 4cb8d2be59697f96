// One conversation. Each turn is a tree of its own.

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Run as Summary } from "v1/run_pb";
import { awaitedTopic, type Line, linesOf } from "../data/dialogue";
import { Feed } from "../data/feed";
import { History } from "../data/history";
import { caller, may } from "../data/session";
import { ms, parsed, statusOf } from "../data/values";
import { costIfAny, fault, when } from "../ui/format";
import { useSource, useTitle } from "../ui/hooks";
import { outcomeOf } from "../ui/outcome";
import { Notice, Status, Waiting } from "../ui/parts";
import { Questions } from "../ui/questions";
import { href, param } from "../ui/route";
import { inputsOf } from "../ui/schema";
import { AnswerText, Files, FilesIn, PlainText, useIsStreamed, Value } from "../ui/value";
import { Reply } from "./reply";

export function ChatPage({ name }: { name: string }) {
  useTitle(name);
  const user = param("user") || caller!.user;
  const feed = useSource(() => new Feed({ conversation: name, user, rootsOnly: true }, 20).open(), []);
  const scroller = useRef<HTMLDivElement>(null);
  const [topic, setTopic] = useState<string>();
  // A retry that is in the conversation has taken its turn's place.
  const ids = new Set(feed.runs?.map((turn) => turn.runId));
  const turns = feed.runs?.filter((turn) => !ids.has(turn.retriedBy)).reverse();
  const current = turns?.find((turn) => !turn.endTime);
  // Turns that are on the page stay there.
  useLayoutEffect(() => void (feed.kept = turns?.[0]));
  if (feed.link.error || !turns) return <Waiting link={feed.link} />;
  return (
    <main class="page chat">
      <h1>{name}</h1>
      <div class="card turns" ref={scroller} role="log" aria-label="Conversation" tabIndex={0}>
        <div>
          {feed.more && <button onClick={() => feed.loadMore()}>Earlier turns</button>}
          {!turns.length && <Notice title="Nothing has been said yet" />}
          {turns.map((turn) =>
            // A watch for each queued turn would use up the browser's connections.
            turn.endTime || turn === current ? (
              <Turn key={turn.runId} turn={turn} awaits={turn === current ? setTopic : undefined} />
            ) : (
              <Queued key={turn.runId} turn={turn} />
            ),
          )}
        </div>
      </div>
      {user === caller?.user && may("write") ? (
        <Reply
          name={name}
          last={turns.at(-1)}
          current={current}
          topic={current && topic}
          sent={() => scroller.current?.scrollTo(0, 0)}
        />
      ) : (
        <p class="dim">
          {user === caller?.user
            ? "Writing here needs the scope write."
            : `Only ${user} can continue this conversation.`}
        </p>
      )}
    </main>
  );
}

const About = ({ turn, status, topic }: { turn: Summary; status: string; topic?: string }) => (
  <p class="about dim">
    {topic !== undefined && <b class="waits">Waits for your message{topic && `, on the topic “${topic}”`}</b>}
    {status !== "completed" && (topic === undefined || status === "paused") && <Status of={status} />}
    <a href={href("runs", turn.runId)}>{turn.agent}</a>
    {turn.retriedBy && <a href={href("runs", turn.retriedBy)}>Its retry</a>}
    <span>{when(ms(turn.spawnTime))}</span>
    <span>{costIfAny(turn.totalUsage)}</span>
  </p>
);

const Queued = ({ turn }: { turn: Summary }) => (
  <article>
    <p class="said text">{turn.title.length < 80 ? turn.title : `${turn.title}…`}</p>
    <About turn={turn} status={statusOf(turn.status)} />
  </article>
);

/** `awaits` is told the topic on which the turn waits for a message. */
function Turn({ turn, awaits }: { turn: Summary; awaits?: (topic?: string) => void }) {
  const { latest, events, link } = useSource(() => new History(turn.runId, false), []);
  const run = latest.root;
  const answer = run?.returned ?? run?.end;
  const isStreamed = useIsStreamed(turn.runId, run?.text ?? "", answer);
  const [lines, topic] = useMemo(
    () => (run ? [linesOf(run, latest, events, isStreamed), awaitedTopic(run)] : [[], undefined]),
    [latest.last, isStreamed],
  );
  useLayoutEffect(() => awaits?.(topic), [awaits, topic]);
  if (!run) return link.error ? <Waiting link={link} /> : <Queued turn={turn} />;
  const isStreaming = !answer && !run.awaitingInput;
  return (
    <article>
      {run.spec.prompt && (
        <div class="said">
          <PlainText runId={run.id} text={run.spec.prompt} blob={run.spec.promptBlob} />
        </div>
      )}
      {run.spec.files.length > 0 && (
        <div class="said">
          <Files runId={run.id} files={run.spec.files} />
        </div>
      )}
      {run.spec.params && Object.keys(run.spec.params).length > 0 && (
        <div class="said">
          <Value runId={run.id} of={run.spec.paramsPayload!} />
        </div>
      )}
      {lines.map((line) => (
        <Said key={line.key} runId={run.id} line={line} streaming={isStreaming && line === lines.at(-1)} />
      ))}
      {answer?.structuredPayload &&
        (answer.finalText ? (
          <FilesIn runId={run.id} text={answer.structuredPayload.json} />
        ) : (
          <Value runId={run.id} of={answer.structuredPayload} />
        ))}
      {run.end?.error && <p class="error text">{fault(run.end.error)}</p>}
      <Questions
        open={latest.open.map((asked) => asked.question)}
        off={may("write", "approve") ? undefined : "Answering needs the scope write or approve."}
      />
      <About turn={turn} status={run.status} topic={topic} />
    </article>
  );
}

function Said({ runId, line, streaming }: { runId: string; line: Line; streaming: boolean }) {
  const { kind, text, blob, asked } = line;
  if (kind === "user")
    return (
      <div class="said">
        <PlainText {...{ runId, text, blob }} />
      </div>
    );
  if (kind === "tools") return <p class="dim">Tools: {text}</p>;
  if (!asked?.answer)
    return (
      <div class="answer">
        <AnswerText {...{ runId, text, blob, streaming }} />
      </div>
    );
  const { valuePayload, comment } = asked.answer;
  const hasPassword = inputsOf(asked.question.schema ?? {}, undefined, "").some(({ kind }) => kind === "password");
  const given = valuePayload && !hasPassword ? parsed(valuePayload.json) : undefined;
  return (
    <div class="exchange">
      <p class="text">{text}</p>
      {typeof given === "string" && !valuePayload!.blob ? (
        <p class="text given">{given}</p>
      ) : (
        given !== undefined && <Value runId={runId} of={valuePayload!} />
      )}
      <p class="dim text">{[outcomeOf(asked.question, asked.answer), comment].filter(Boolean).join(": ")}</p>
    </div>
  );
}
