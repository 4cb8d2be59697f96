/** Runs an agent's code for one run. */

import { create } from "@bufbuild/protobuf";
import { causeOf } from "../causes.js";
import { withFiles } from "../file.js";
import { PayloadSchema } from "../gen/runtree/v1/payload_pb.js";
import type { RunSpec } from "../gen/runtree/v1/run_pb.js";
import { FinishRunRequestSchema } from "../gen/runtree/v1/run_service_pb.js";
import { withSecrets } from "../masking.js";
import { fromObjectPayload, fromPayload, toPayload } from "../values.js";
import type { Agent } from "./agent.js";
import { Context } from "./context.js";
import { CAUGHT, ContinueAsNew, newInput } from "./continuing.js";
import { loadInput } from "./defaults.js";
import { action } from "./replay/call.js";
import { describe } from "./replay/exceptions.js";
import { stops } from "./replay/exchange.js";
import type { Journal } from "./replay/journal.js";
import { load } from "./schemas.js";
import { scope } from "./scope.js";

/** Ends by sending the run's finish, unless the run has left this worker. Never rejects. */
export async function invoke(
  agents: Map<string, Agent>,
  journal: Journal,
  log: (line: string) => void,
): Promise<void> {
  const spec = journal.assignment.kind.value as RunSpec;
  const finish = create(FinishRunRequestSchema);
  try {
    const { run, input, output } = agents.get(spec.agent)!;
    const ctx = new Context(journal);
    const { files } = journal.host;
    const given = (
      input ? await loadInput(input, fromObjectPayload(spec.paramsPayload), journal) : spec.prompt
    ) as never;
    let returned: unknown;
    try {
      returned = await scope.run({ journal }, () => journal.branches.inFirst(() => run(ctx, given)));
    } catch (thrown) {
      if (!(thrown instanceof ContinueAsNew) || journal.closed.aborted) throw thrown;
      const anew = action(await files.storedAlone(() => newInput(thrown, Boolean(input))));
      journal.refuseSecretsIn(anew, "what the agent returns");
      return await journal.finish(anew);
    }
    if (ctx.isContinuing) throw new Error(CAUGHT);
    const payload = await files.storedAlone(() => toPayload(returned, "structured"));
    journal.secrets.refuseIn(payload?.json ?? "", "what the agent returns");
    const answer = withFiles(fromPayload(payload), payload?.json, files.source);
    if (output) load(output, answer, "structured");
    // Under a schema, empty text is data, or it could not be told from no answer.
    if (typeof answer === "string" && (answer || !output)) finish.finalText = answer;
    else if (payload) finish.structuredPayload = create(PayloadSchema, payload);
  } catch (thrown) {
    if (journal.closed.aborted) return;
    const { traceback, message } = (finish.error = withSecrets(journal.secrets, () => describe(thrown)));
    finish.cause = causeOf(thrown);
    const { runId } = journal.assignment;
    if (!stops.has(thrown as object))
      log(`agent ${spec.agent} threw in run ${runId}:\n${traceback || message}`);
  }
  await journal.finish(action({ case: "finish", value: finish }));
}
