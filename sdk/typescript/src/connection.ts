/** Calls to one or more replicas, with retries. */

import type { Client as Stub } from "@connectrpc/connect";

import { refusal, Unavailable } from "./errors.js";
import { Exchange } from "./exchange.js";
import { AgentService } from "./gen/runtree/v1/agent_service_pb.js";
import { RunService } from "./gen/runtree/v1/run_service_pb.js";
import { bearerOf, type Token } from "./tokens.js";

export interface ClientOptions {
  /** A function is asked before every request, so it can renew a JWT. */
  token?: Token;
  /** After this long without an answer, `Unavailable` is thrown. The default is 30. */
  retrySeconds?: number;
  /** A connection that brings nothing for this long is replaced. The default is 15. */
  silenceSeconds?: number;
}

export interface CallOptions {
  /** Stops the waiting. The run goes on. */
  signal?: AbortSignal;
}

// A stream that is accepted and then fails sooner than this is no sign of a sound server.
const SOUND_MS = 1000;

/** When a call's troubles began, if it has any. */
interface Trouble {
  since?: number;
}

export class Connection {
  readonly #urls: string[];
  readonly #options: ClientOptions;
  #current = 0;

  constructor(urls: string[], options: ClientOptions) {
    if (!urls.length || !urls.every((url) => /^https?:\/\/./.test(url))) {
      throw refusal(
        "INVALID_FIELD",
        "give the server's HTTP port, as http://HOST:PORT or https://HOST",
        "url",
      );
    }
    this.#urls = urls;
    this.#options = options;
  }

  /** A unary call. It is retried, so the request must be safe to repeat. */
  call<T>(send: (runs: Stub<typeof RunService>) => Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.#unary((exchange) => send(exchange.stub(RunService)), signal);
  }

  async agents(signal?: AbortSignal) {
    return (await this.#unary((exchange) => exchange.stub(AgentService).listAgents({}), signal)).agents;
  }

  upload(query: URLSearchParams, body?: Blob | Uint8Array<ArrayBuffer>, signal?: AbortSignal) {
    return this.#unary((exchange) => exchange.upload(query, body), signal);
  }

  /**
   * A stream that outlives broken connections. `resume` opens it where the reader has come to.
   * Its empty messages are heartbeats.
   */
  async *stream<T>(resume: (runs: Stub<typeof RunService>) => AsyncIterable<T>, signal?: AbortSignal) {
    const trouble: Trouble = {};
    for (;;) {
      const [exchange, began] = [await this.#exchange(signal), performance.now()];
      try {
        for await (const message of resume(exchange.stub(RunService))) {
          signal?.throwIfAborted();
          trouble.since = undefined;
          yield message;
        }
        return;
      } catch (error) {
        signal?.throwIfAborted();
        if (exchange.opened && (exchange.silent || performance.now() - began > SOUND_MS))
          trouble.since = undefined;
        // Heartbeats may be too rare to tell a quiet run from a dead connection. Opening it anew does.
        if (!(exchange.opened && exchange.silent)) await this.#backOff(exchange, error, trouble, signal);
      } finally {
        exchange.close();
      }
    }
  }

  async #unary<T>(send: (exchange: Exchange) => Promise<T>, signal?: AbortSignal): Promise<T> {
    const trouble: Trouble = {};
    for (;;) {
      const exchange = await this.#exchange(signal);
      try {
        return await send(exchange);
      } catch (error) {
        signal?.throwIfAborted();
        await this.#backOff(exchange, error, trouble, signal);
      } finally {
        exchange.close();
      }
    }
  }

  async #exchange(signal?: AbortSignal): Promise<Exchange> {
    const { token, silenceSeconds = 15 } = this.#options;
    const bearer = await bearerOf(token);
    signal?.throwIfAborted();
    return new Exchange(this.#urls[this.#current]!, bearer, silenceSeconds * 1000, signal);
  }

  async #backOff(exchange: Exchange, error: unknown, trouble: Trouble, signal?: AbortSignal): Promise<void> {
    const typed = exchange.explain(error);
    if (!(typed instanceof Unavailable)) throw typed;
    trouble.since ??= performance.now();
    const waited = performance.now() - trouble.since;
    if (waited >= (this.#options.retrySeconds ?? 30) * 1000) {
      if (typed.retryAfter) throw typed;
      throw refusal("UNAVAILABLE", `no answer from ${this.#urls.join(", ")}: ${typed.message}`);
    }
    this.#current = (this.#urls.indexOf(exchange.url) + 1) % this.#urls.length;
    const asked = typed.retryAfter * 1000 * (1 + Math.random() / 5);
    await sleep(asked || Math.min(50 + waited / 4, 1000) * (0.5 + Math.random() / 2), signal);
  }
}

function sleep(ms: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, ms);
    signal?.addEventListener("abort", wake);
  });
}
