// Starts a run, from a form made from its agent's input schema.

import { useMemo } from "preact/hooks";
import type { Agent } from "v1/agent_service_pb";
import { agents, runs } from "../data/server";
import { objectIn } from "../data/values";
import { once, Trigger, useAction } from "../ui/action";
import { useForm } from "../ui/form";
import { useDraft, usePolled, useTitle } from "../ui/hooks";
import { Alert, Check, Details, Field, Notice, Select, Waiting } from "../ui/parts";
import { amend, go, href, route } from "../ui/route";
import { isObject } from "../ui/schema";
import { Mistake, toLabels, toLimit } from "../ui/typed";

export const useAgents = () => usePolled([], async (options) => (await agents.listAgents({}, options)).agents, 5000);

export function AgentChoice({ all, name, set }: { all: Agent[]; name: string; set: (name: string) => void }) {
  const names = new Set([...all.map((agent) => agent.name), name].filter(Boolean));
  return (
    <Select
      label="Agent"
      value={name}
      options={[["", "Choose an agent"], ...[...names].map((each) => [each])]}
      set={set}
    />
  );
}

/** Without a schema, params are optional JSON. */
export function useParams(draft: string, agent?: Agent) {
  const schema = useMemo(() => objectIn(agent?.inputSchemaPayload), [agent?.inputSchemaPayload?.json]);
  const form = useForm(draft, "Params", schema ?? {});
  const value = () => {
    const params = form.edited || schema?.properties || schema?.required ? form.value() : undefined;
    if (params === undefined) return undefined;
    if (isObject(params)) return { json: JSON.stringify(params) };
    throw new Mistake("Params must be a JSON object.");
  };
  return { ...form, value };
}

export function StartPage() {
  useTitle("New run");
  const { value: all, link } = useAgents();
  if (link.error || !all) return <Waiting link={link} />;
  const agent = all.find(({ name }) => name === route.id);
  return (
    <main class="page">
      <h1>New run</h1>
      <div class="card stack form">
        <AgentChoice all={all} name={route.id} set={(name) => amend({}, name)} />
        {agent ? (
          <Start key={agent.name} agent={agent} />
        ) : (
          route.id && <Notice title="No such agent">Its worker may be away.</Notice>
        )}
      </div>
    </main>
  );
}

const EMPTY = { prompt: "", conversation: "", labels: "", model: "", cost: "", tokens: "", ask: false };

function Start({ agent }: { agent: Agent }) {
  const [typed, set] = useDraft("start", EMPTY);
  const params = useParams(`params ${agent.name}`, agent);
  const action = useAction(JSON.stringify(typed) + params.version);
  const field = (name: Exclude<keyof typeof EMPTY, "ask">) => ({
    value: typed[name],
    set: (value: string) => set({ ...typed, [name]: value }),
  });
  const start = () =>
    action.run(`start ${agent.name}`, async () => {
      const maxCostMicros = toLimit(typed.cost, "The cost budget", "dollars");
      const maxTokens = toLimit(typed.tokens, "The token budget", "tokens");
      const conversation = typed.conversation.trim();
      const spec = {
        agent: agent.name,
        prompt: typed.prompt,
        paramsPayload: params.value(),
        conversation,
        model: typed.model.trim(),
        labels: Object.fromEntries(toLabels(typed.labels)),
        budget: maxCostMicros || maxTokens || typed.ask ? { maxCostMicros, maxTokens, ask: typed.ask } : undefined,
      };
      const { runId } = await once(runs.createRun, { spec });
      go(conversation ? href("chats", conversation) : href("runs", runId));
    });
  const clear = () => {
    set(undefined);
    params.clear();
  };
  const options = () => (
    <div class="form">
      {!agent.inputSchema && params.view}
      <Field label="Conversation" {...field("conversation")} />
      <Field label="Labels" placeholder="team=web, env=prod" {...field("labels")} />
      <Field label="Model" placeholder="The agent's own" {...field("model")} />
      <Field label="Cost budget, in dollars" {...field("cost")} />
      <Field label="Token budget" {...field("tokens")} />
      <Check on={typed.ask} set={(ask) => set({ ...typed, ask })}>
        Ask for more when the budget runs out
      </Check>
    </div>
  );
  // No draft is sent unseen.
  const hasOptions =
    (params.edited && !agent.inputSchema) || Object.entries(typed).some(([name, value]) => name !== "prompt" && value);
  return (
    <>
      <p class="dim text">{agent.description}</p>
      <Field label="Prompt" lines {...field("prompt")} />
      {agent.inputSchema && params.view}
      <Details summary="More options" open={hasOptions} body={options} />
      <div class="buttons">
        {(typed !== EMPTY || params.edited) && <button onClick={clear}>Clear</button>}
        <Trigger action={action} kind="primary" press={start}>
          Start
        </Trigger>
      </div>
      <Alert>{action.error}</Alert>
    </>
  );
}
