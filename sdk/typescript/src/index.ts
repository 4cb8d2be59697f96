export { Client, type SecretOptions, type StartOptions } from "./client.js";
export type { CallOptions, ClientOptions } from "./connection.js";
export {
  AccessDenied,
  Conflict,
  Declined,
  InvalidRequest,
  LimitExceeded,
  NotFound,
  RuntreeError,
  Unavailable,
  WrongState,
} from "./errors.js";
export { File } from "./file.js";
export type { RunHandle } from "./handle.js";
export type { Result, Status, Usage } from "./results.js";
export type { Budget, Options, Spec } from "./specs.js";
export type { Token } from "./tokens.js";
export { type Data, type DataObject, fromPayload } from "./values.js";
