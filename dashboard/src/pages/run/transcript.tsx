// One attempt at a model call, as the model saw it.

import type { ModelMessage } from "v1/model_call_pb";
import { runs } from "../../data/server";
import { count, json } from "../../ui/format";
import { usePolled } from "../../ui/hooks";
import { Details, Dialog, Waiting } from "../../ui/parts";
import { Clipped } from "../../ui/text";

export function Transcript({ runId, sequence, close }: { runId: string; sequence: bigint; close: () => void }) {
  const { value: call, link } = usePolled(
    [],
    (options) => runs.getModelCall({ runId, sequence }, options),
    5000,
    ({ reply }) => Boolean(reply), // The call may still be in flight.
  );
  const tools = () => <pre>{json(JSON.parse(call?.setup?.tools ?? "[]"))}</pre>;
  return (
    <Dialog title={`The model call at event ${count(sequence)}`} close={close} wide>
      {call ? (
        <div class="transcript" tabIndex={0}>
          {call.incomplete && <p class="error">This is incomplete: {call.incomplete}.</p>}
          <Block title="Instructions" text={call.setup?.instructions} />
          {call.setup?.tools !== "[]" && <Details summary="Tools on offer" body={tools} />}
          {call.messages.map((message) => (
            <Said title={`${message.role} ${message.toolCallId}`} message={message} />
          ))}
          {call.reply ? <Said title="Its answer" message={call.reply} /> : <p class="dim">It has no answer.</p>}
        </div>
      ) : (
        <Waiting link={link} />
      )}
      <div class="buttons">
        <button onClick={close}>Close</button>
      </div>
    </Dialog>
  );
}

const Said = ({ title, message }: { title: string; message: ModelMessage }) => (
  <>
    <Block title={`${title}: thinking`} text={message.thinking} />
    <Block title={title} text={message.content || (message.toolCalls.length ? "" : " ")} />
    {message.toolCalls.map((call) => (
      <Block title={`${title}: calls ${call.name} as ${call.id}`} text={call.arguments} />
    ))}
  </>
);

const Block = ({ title, text }: { title: string; text?: string }) =>
  text ? (
    <div>
      <p class="dim">{title}</p>
      <Clipped text={text} />
    </div>
  ) : null;
