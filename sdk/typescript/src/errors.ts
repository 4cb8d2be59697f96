/** Errors, and the table that ties each stable reason to a class. */

/** A refusal or failure, with a stable `reason` and, if one is at fault, the request's `field`. */
export class RuntreeError extends Error {
  override name = "RuntreeError";

  constructor(
    readonly reason: string,
    message: string,
    readonly field = "",
    /** For a run whose code threw. */
    readonly traceback = "",
  ) {
    super(field ? `${field}: ${message}` : message);
  }
}

/** The request is wrong in itself. */
export class InvalidRequest extends RuntreeError {
  override name = "InvalidRequest";
}

/** What the request names is not there. */
export class NotFound extends RuntreeError {
  override name = "NotFound";
}

/** The key or name is taken. */
export class Conflict extends RuntreeError {
  override name = "Conflict";
}

/** The run, or the server's set-up, does not allow this now. */
export class WrongState extends RuntreeError {
  override name = "WrongState";
}

/** A cap is reached. */
export class LimitExceeded extends RuntreeError {
  override name = "LimitExceeded";
}

/** The caller may not do this. */
export class AccessDenied extends RuntreeError {
  override name = "AccessDenied";
}

/** A person refused a question, or nobody answered it in time. */
export class Declined extends RuntreeError {
  override name = "Declined";
}

/** The server or its database is away, or it has too much to do. Retry with the same key. */
export class Unavailable extends RuntreeError {
  override name = "Unavailable";
  /** In seconds, if the server has said. */
  retryAfter = 0;
}

const REASONS: [typeof RuntreeError, string][] = [
  [InvalidRequest, "INVALID_FIELD TOO_LARGE UNKNOWN_TOOL UNKNOWN_MODEL SCHEMA_MISMATCH NOT_A_CHILD"],
  [InvalidRequest, "SPAWN_POLICY UNKNOWN_LIMIT SECRET_IN_VALUE FILE_UNREADABLE"],
  [NotFound, "UNKNOWN_AGENT RUN_NOT_FOUND SCHEDULE_NOT_FOUND QUESTION_NOT_FOUND FILE_NOT_FOUND"],
  [Conflict, "KEY_REUSED SCHEDULE_EXISTS ALREADY_ANSWERED"],
  [WrongState, "RUN_ENDED RUN_PAUSED NOT_EXTERNAL NOTHING_TO_REJOIN NO_MODEL UNPRICED_MODEL CLAIM_LOST"],
  [WrongState, "QUESTION_CLOSED TREE_LIVE BATCH_HELD UNMETERED NOT_COMPLETED NOT_A_ROOT EVENTS_PRUNED"],
  [WrongState, "DIVERGED"],
  [WrongState, "FILE_DAMAGED NO_SECRETS_KEY SECRET_UNREADABLE COUNT_FIRST"],
  [LimitExceeded, "CHILD_LIMIT DEPTH_LIMIT TREE_LIMIT EVENT_LIMIT TENANT_LIMIT MAILBOX_FULL"],
  [AccessDenied, "FORBIDDEN UNAUTHENTICATED"],
  [Declined, "REFUSED NO_ANSWER"],
  [Unavailable, "UNAVAILABLE OVERLOADED"],
];

/** An error of the class that goes with the reason. */
export function refusal(reason: string, message: string, field = "", traceback = ""): RuntreeError {
  const kind = REASONS.find(([, reasons]) => reasons.split(" ").includes(reason))?.[0] ?? RuntreeError;
  return new kind(reason, message, field, traceback);
}
