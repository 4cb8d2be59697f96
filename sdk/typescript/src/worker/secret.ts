/** A secret as code gets it. */

import { refusal } from "../errors.js";

const HIDDEN = "*".repeat(10);

/** It prints as asterisks, and cannot become JSON. */
export class SecretStr {
  readonly #value: string;

  constructor(
    readonly name: string,
    value: string,
  ) {
    this.#value = value;
  }

  getSecretValue(): string {
    return this.#value;
  }

  toString(): string {
    return HIDDEN;
  }

  toJSON(): never {
    throw refusal("INVALID_FIELD", "a secret is never stored: get it where it is used");
  }
}
