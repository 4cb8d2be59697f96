/** Holds a framework's request to the budgets. */

import { create } from "@bufbuild/protobuf";
import { RuntreeError } from "../../errors.js";
import { type Grant, type Reserve, ReserveSchema } from "../../gen/runtree/v1/action_pb.js";
import { StepAccount } from "../metered/account.js";
import { fetchMetered } from "../metered/fetch.js";
import { FREE } from "../metered/replies.js";
import { UNNAMED } from "../metered/requests.js";
import { scope } from "../scope.js";

// A shorter one is a placeholder, and would match ordinary words.
const MIN_KEY_CHARS = 8;

/** For one try at a request. Make it inside a step. */
export class Meter extends StepAccount {
  /** Runtree's own, which the framework may have wrapped. */
  refusal?: RuntreeError;
  hasSeen = false;
  readonly #place = scope.getStore()!;
  readonly #keys = new Set<string>();

  /** `capIsMadeUp` says that the framework, and not the user, chose Claude's `max_tokens`. */
  constructor(private readonly capIsMadeUp: boolean) {
    const { journal, attempt } = scope.getStore()!;
    super(journal, attempt!);
  }

  /** The `fetch` for the framework's provider, above the one that the user gave it. */
  above(own?: typeof fetch): typeof fetch {
    const below = own && withText(own);
    return async (input, init) => {
      this.hasSeen = true;
      for (const [name, value] of new Headers(init?.headers))
        if (/auth|key|token/.test(name)) this.#keys.add(value.split(" ").at(-1)!);
      try {
        return await scope.run(this.#place, () => fetchMetered(input, init, this, below));
      } catch (error) {
        if (error instanceof RuntreeError) this.refusal = error;
        throw error;
      }
    };
  }

  override reserve(request: Reserve, signal: AbortSignal): Promise<Grant> {
    // Claude needs a cap, so frameworks make one up: a high one, which would hold most of a budget.
    const isMadeUp = this.capIsMadeUp && request.api === "anthropic" && request.minOutputTokens === 1n;
    return super.reserve(isMadeUp ? { ...request, maxOutputTokens: 0n } : request, signal);
  }

  /** For a request that has no bound. Where no budget applies, it goes ahead at an unknown cost. */
  async refuseUnderBudget(model: string, unbounded: string, signal: AbortSignal): Promise<void> {
    const request = create(ReserveSchema, { api: UNNAMED, model, maxOutputTokens: 1n, unbounded });
    const { id } = await this.reserve(request, signal);
    this.settle(id, { usage: { ...FREE.usage, costIncomplete: true } });
  }

  /** A provider's error may quote what it was sent. */
  withoutKeys(text: string): string {
    const keys = [...this.#keys].filter((key) => key.length >= MIN_KEY_CHARS);
    return keys.reduce((left, key) => left.replaceAll(key, "[key]"), text);
  }
}

/** A user's own `fetch` expects what a framework gives it: an address, plain headers and a body as text. */
function withText(own: typeof fetch): typeof fetch {
  return async (input, init) => {
    const request = new Request(input, init);
    const [headers, body] = [Object.fromEntries(request.headers), (await request.text()) || undefined];
    return own(request.url, { ...init, method: request.method, headers, body });
  };
}
