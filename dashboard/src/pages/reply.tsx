// What follows in a conversation: its next turn, a message to the turn that is running, or a stop.

import type { Run as Summary } from "v1/run_pb";
import { termsOf } from "../data/dialogue";
import { readDraft } from "../data/drafts";
import { runs } from "../data/server";
import { once, Trigger, useAction } from "../ui/action";
import { Composer } from "../ui/composer";
import { count, dollars, duration } from "../ui/format";
import { useDraft, usePolled } from "../ui/hooks";
import { Alert, pairs } from "../ui/parts";
import { Mistake } from "../ui/typed";
import { AgentChoice, useAgents, useParams } from "./start";

interface Props {
  name: string;
  last?: Summary;
  current?: Summary;
  /** If `current` waits for a message, on what topic. */
  topic?: string;
  sent: () => void;
}

export function Reply({ name, last, current, topic, sent }: Props) {
  const draft = `chat text ${name}`;
  const [text, setText] = useDraft(draft, "");
  const [agent, setAgent] = useDraft(`chat agent ${name}`, last?.agent ?? "");
  const all = useAgents().value ?? [];
  const chosen = all.find((each) => each.name === agent);
  const params = useParams(`chat params ${name} ${agent}`, chosen);
  const action = useAction(`${agent} ${params.version} ${!text.trim()}`);
  const stopping = useAction(current?.runId);
  const send = (to?: Summary) =>
    action.run("send", async () => {
      if (!to && !agent) throw new Mistake("Choose an agent first.");
      if (!text.trim() && (to || !chosen?.inputSchema)) throw new Mistake("Write something first.");
      if (to) await once(runs.sendMessage, { runId: to.runId, text, topic });
      else {
        const spec = { agent, prompt: text, paramsPayload: params.value(), conversation: name };
        await once(runs.createRun, { spec: { ...(last && (await termsOf(last.runId))), ...spec } });
      }
      // What was typed meanwhile stays.
      setText((readDraft(draft) as string | undefined)?.replace(text, "") || undefined);
      sent();
    });
  const waits = topic !== undefined;
  const enter = () => send(waits ? current : undefined);
  const stop = () => stopping.run("stop the turn", () => runs.cancelRun({ runId: current!.runId }));
  return (
    <div class="stack">
      <Alert>{action.error || stopping.error}</Alert>
      {chosen?.inputSchema && !waits && params.view}
      <Composer label="Message" text={text} set={setText} send={enter} focused={!last}>
        {current && (
          <Trigger key={`stop ${current.runId}`} action={stopping} kind="danger" press={stop}>
            Stop
          </Trigger>
        )}
        {current && !waits && (
          <Trigger key={current.runId} action={action} press={() => send(current)}>
            Tell this turn
          </Trigger>
        )}
        <AgentChoice all={all} name={agent} set={setAgent} />
        <Trigger action={action} kind="primary" press={enter}>
          {waits ? "Reply" : "Send"}
        </Trigger>
      </Composer>
      <Terms runId={last?.runId} />
    </div>
  );
}

function Terms({ runId }: { runId?: string }) {
  const ask = async () => (runId ? termsOf(runId) : undefined);
  const { budget, model, labels, maxWallSeconds, tools } = usePolled([runId], ask, undefined, () => true).value ?? {};
  const facts = [
    budget?.maxCostMicros && `a budget of ${dollars(budget.maxCostMicros)}`,
    budget?.maxTokens && `a budget of ${count(budget.maxTokens)} tokens`,
    maxWallSeconds && `a wall limit of ${duration(1000 * maxWallSeconds)}`,
    model && `the model ${model}`,
    tools?.length && `only the tools ${tools.join(", ")}`,
    ...pairs(labels ?? {}),
  ].filter(Boolean);
  const words = facts.length ? `Each turn has ${facts.join(" · ")}` : "";
  return (
    <p class="terms dim line" title={words}>
      {words}
    </p>
  );
}
