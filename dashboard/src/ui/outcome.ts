// What became of a question, in words.

import { type Answer, type Question, QuestionKind, Verdict } from "v1/talk_pb";
import { caller } from "../data/session";

/** `who` is for a server without auth, where all have one name. */
export function outcomeOf({ kind }: Question, { verdict, user }: Pick<Answer, "verdict" | "user">, who = "") {
  const by = caller?.authenticated ? user : who;
  if (verdict === Verdict.EXPIRED) return "Nobody answered in time";
  if (verdict === Verdict.WITHDRAWN) return "Its run no longer waits for this";
  if (verdict === Verdict.APPROVED && kind === QuestionKind.SECRET) return "The secret was stored";
  const verb = verdict === Verdict.REFUSED ? "Refused" : kind === QuestionKind.ASK ? "Answered" : "Approved";
  return by ? `${verb} by ${by}` : verb;
}
