/** Calls to the gRPC port of a replica, or of a load balancer. */

import { BinaryReader } from "@bufbuild/protobuf/wire";
import { type Client, Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { refusal, RuntreeError } from "../errors.js";
import { HEARTBEAT } from "../exchange.js";
import { RunService } from "../gen/runtree/v1/run_service_pb.js";
import { WorkerService } from "../gen/runtree/v1/worker_service_pb.js";
import { Sessions } from "./sessions.js";
import type { WorkerToken } from "./token.js";

const MAX_REFUSALS = 10;

export type Tls = boolean | { ca: string | Buffer };

export interface Channel {
  rpc: Client<typeof WorkerService>;
  /** For files. */
  runs: Client<typeof RunService>;
  close(): void;
}

/** Its streams also give empty messages, which are heartbeats. */
export function openChannel(address: string, token: WorkerToken, tls?: Tls): Channel {
  const baseUrl = `${tls ? "https" : "http"}://${address}`;
  const sessionManager = new Sessions(baseUrl, typeof tls === "object" ? tls.ca : undefined);
  const addHeaders: Interceptor = (next) => async (request) => {
    const bearer = await token.get();
    if (bearer) request.header.set("authorization", `Bearer ${bearer}`);
    if (request.stream) request.header.set(HEARTBEAT, "on");
    return next(request);
  };
  const transport = createGrpcTransport({ baseUrl, sessionManager, interceptors: [addHeaders] });
  const [rpc, runs] = [createClient(WorkerService, transport), createClient(RunService, transport)];
  return { rpc, runs, close: () => sessionManager.close() };
}

/** A load balancer that is retiring a connection turns new calls away unread, so those are safe to repeat. */
export async function untilRead<T>(call: () => Promise<T>): Promise<T> {
  for (let left = MAX_REFUSALS; ; left--) {
    try {
      return await call();
    } catch (error) {
      if (!left || !ConnectError.from(error).rawMessage.includes("REFUSED_STREAM")) throw error;
    }
  }
}

/** Whatever is not the server's own refusal is `Unavailable`. */
export function typed(thrown: unknown): RuntreeError {
  const { cause, details, code, rawMessage } = ConnectError.from(thrown);
  if (cause instanceof RuntreeError) return cause;
  for (const detail of details) {
    if (!("type" in detail) || detail.type !== "google.rpc.ErrorInfo") continue;
    const reader = new BinaryReader(detail.value);
    if (reader.tag()[0] === 1) return refusal(reader.string(), rawMessage); // That field is its reason.
  }
  return refusal(code === Code.Unauthenticated ? "UNAUTHENTICATED" : "UNAVAILABLE", rawMessage);
}
