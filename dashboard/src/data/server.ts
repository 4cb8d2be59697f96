// The server's Connect door, and the token that opens it.

import type { DescService } from "@bufbuild/protobuf";
import { Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";
import { AgentService } from "v1/agent_service_pb";
import { RunService } from "v1/run_service_pb";
import { ScheduleService } from "v1/schedule_service_pb";
import { redraw } from "./redraw";

const CALL_MS = 30_000;

// An app that mounts the dashboard shares its storage, and may have a token of its own there.
export const TOKEN_KEY = `runtree token ${location.pathname}`;

/** `refusal` is set while the server wants another token. */
export const access: { token: string; refusal?: string } = { token: sessionStorage.getItem(TOKEN_KEY) ?? "" };

const signed: Interceptor = (next) => async (request) => {
  const { token } = access;
  if (token) request.header.set("Authorization", `Bearer ${token}`);
  return next(request).catch((error: unknown) => {
    if (error instanceof ConnectError && error.code === Code.Unauthenticated && token === access.token) {
      access.refusal = token && error.rawMessage;
      redraw();
    }
    throw error;
  });
};

export const baseUrl = new URL(".", location.href).href;

function client<S extends DescService>(service: S, defaultTimeoutMs?: number) {
  const options = { baseUrl, useBinaryFormat: true, interceptors: [signed], defaultTimeoutMs };
  return createClient(service, createConnectTransport(options));
}

export const runs = client(RunService, CALL_MS);
export const watches = client(RunService);
export const agents = client(AgentService, CALL_MS);
export const schedules = client(ScheduleService, CALL_MS);

export interface Refusal {
  reason: string;
  message: string;
  /** No answer came, or one that says to try again. */
  passing: boolean;
}

export function toRefusal(error: unknown): Refusal {
  if (!(error instanceof ConnectError)) throw error;
  const details = error.details as { debug?: { reason?: string } }[];
  const reason = details[0]?.debug?.reason;
  if (reason) return { reason, message: error.rawMessage, passing: error.code === Code.Unavailable };
  // The door's own refusals have a code and no reason.
  if ([Code.PermissionDenied, Code.ResourceExhausted].includes(error.code)) {
    return { reason: "", message: error.rawMessage, passing: false };
  }
  return { reason: "UNAVAILABLE", message: "The server did not answer.", passing: true };
}
