/**
 * Takes credentials out of errors before they are recorded or logged.
 * The Python SDK's masking.py is its twin. tests/support/masking.json holds both to the same results.
 */

import { type KnownSecrets, MASK } from "./known-secrets.js";

// A shorter value is likely to be a placeholder, and masking it would garble ordinary words.
const MIN_SECRET_CHARS = 12;
const SECRET_VARIABLE = /(_KEY|_TOKEN|_SECRET|_PASSWORD|PGPASSWORD)$/i;

const { raw } = String;

// Each repeat is bounded or consumes what it scans, so that hostile text takes linear time.
const QUOTE = raw`\\{0,7}["'\x60]`; // Each repr or JSON string around it adds backslashes.
const CREDENTIAL = "(?:authorization|api-key|x_api_key)";
const HEADER = `(?:${CREDENTIAL}|cookie)`;
const IS = raw`(?:${QUOTE}\]?)? ?(?:=>|[:=])`;
const PAIRED = raw`${QUOTE},(?:\s{0,40}(?:${QUOTE})?value(?:${QUOTE})?[:=])?`;
// What follows such a name in an ordinary message: "authorization: not granted", ["Cookie", "Accept"].
const WORD = raw`[a-z]{1,15}[.,;:)]?(?:[\s"'\\]|$)`;
const PROSE = `(?!(?:bearer|basic|token|digest|negotiate|ntlm|apikey|key|bot) )[a-z]{1,15} ${WORD}`;
const OTHER_HEADER = `(?=accept|content-|user-agent|host|origin|x-|${HEADER})(?:[a-z]{1,15}-){0,4}${WORD}`;
const NO_VALUE = raw`\s|(?:\[\s{0,40})?[bfru]?${QUOTE}|(?:none|null|undefined|bearer token)(?![\w.~+/=-])`;

const quoted = (before: string, unless = "\\2") =>
  raw`(${before}\s{0,40}[bfru]?(${QUOTE}))(?!\2|${unless})(?:.*?(?<!\\)(?=\2)|.*)`;

/** The value ends with its line, or with the string that it stands in. */
const bare = (name: string, unless: string) =>
  raw`((?:(?<![a-z])|(?<=\\[rn]))${name}(?::(?!:)|=(?![=>]))[ \t]{0,40})(?!${NO_VALUE}|${unless})` +
  raw`(?:=\\{0,7}"[^"\r\n]*"|[^\r\n"'\x60\\=]+|=|\\(?![rn"'\\])){1,9999}`;

// All of a match but its first group is masked.
const PATTERNS = [
  quoted(CREDENTIAL + IS),
  quoted(raw`["'][\w-]{0,20}${CREDENTIAL}${PAIRED}`, OTHER_HEADER),
  quoted(`cookie(?:${IS}|${PAIRED})`, `${WORD}|${OTHER_HEADER}`),
  raw`(${HEADER}${IS} ?\[\s{0,40}b?(${QUOTE}))(?:[^\]]*(?<!\\)(?=\2\s{0,40}\])|[^\]]*)`,
  bare(CREDENTIAL, PROSE),
  bare("cookie", WORD),
  raw`(\bbearer )[\w.~+/-]{16}[\w.~+/=-]*`,
  quoted("password ?="),
  quoted(`password(?:${QUOTE})? ?:`, PROSE),
  raw`((?:password|;pwd)(?:=(?![=>])| = ))(?!${NO_VALUE})` +
    raw`(?:[^\s"'),&\\]+|\\ |&(?!\w{1,40}=)|["'),\\](?![\s"'),:\]}]|$)){1,9999}`,
  // People leave @ and / unescaped in a URL's password. Digits before a slash are a port.
  raw`(://[^\s:/"\[]*:)(?:[^\s/"]+|(?!\d+/)(?:(?!://)[^\s@"]){1,999})(?=@)`,
  raw`(://)[\w-]{20}[\w-]*(?=@[\w.-]*(?![\w.@:-]))`, // A token in place of the user.
].map((source) => new RegExp(source, "gi"));

// These read a name and its value, with a line break between them.
const SECRET_FIELD = new RegExp(
  raw`^[\w-]{0,40}(?:${CREDENTIAL}\n|cookie\n(?!${WORD})|password\n(?!${PROSE})).`,
  "i",
);
const SECRET_PAIR = new RegExp(
  raw`^[\w-]{0,20}(?:${CREDENTIAL}\n|cookie\n(?!${WORD}))(?!${OTHER_HEADER}).`,
  "i",
);

let ofRun: KnownSecrets | undefined;

/** While `describe` runs, a run's own secrets are masked too. */
export function withSecrets<T>(secrets: KnownSecrets, describe: () => T): T {
  ofRun = secrets;
  try {
    return describe();
  } finally {
    ofRun = undefined;
  }
}

/** Call it before `text` is cut, since a part of a secret is not recognised. */
export function masked(text: string): string {
  text = withoutKeys(ofRun?.masked(text) ?? text);
  return PATTERNS.reduce((rest, pattern) => rest.replace(pattern, `$1${MASK}`), text);
}

/** Without the secrets that this process has in its variables. */
export function withoutKeys(text: string): string {
  if (text.length < MIN_SECRET_CHARS) return text;
  for (const secret of secrets()) text = text.replace(spellings(secret), MASK);
  return text;
}

/** The same for JSON data, which is the value of the property `name`. */
export function maskedData(data: unknown, name = ""): unknown {
  if (typeof data === "string") return readsAs(SECRET_FIELD, name, data) ? MASK : masked(data);
  if (Array.isArray(data)) {
    return data.map((item, n) => (readsAs(SECRET_PAIR, data[n - 1], item) ? MASK : maskedData(item, name)));
  }
  if (typeof data !== "object" || !data) return data;
  const fields = data as Record<string, unknown>;
  const isHeader = readsAs(SECRET_PAIR, fields.name, fields.value);
  return Object.fromEntries(
    Object.entries(fields).map(([key, item]) => [
      masked(key),
      isHeader && key === "value" ? MASK : maskedData(item, key),
    ]),
  );
}

function readsAs(pattern: RegExp, name: unknown, value: unknown): boolean {
  return typeof name === "string" && typeof value === "string" && pattern.test(`${name}\n${value}`);
}

/** The longest first, since one may contain another. */
function secrets(): string[] {
  const variables = globalThis.process?.env ?? {}; // A browser has none.
  return Object.keys(variables)
    .filter((name) => SECRET_VARIABLE.test(name))
    .map((name) => variables[name] ?? "")
    .filter((value) => value.length >= MIN_SECRET_CHARS && value.trim())
    .map((value) => value.trim())
    .sort((one, other) => other.length - one.length);
}

const compiled = new Map<string, RegExp>();

/** Finds the secret also where it is escaped or percent-encoded. */
function spellings(secret: string): RegExp {
  if (!compiled.has(secret)) compiled.set(secret, new RegExp(secret.replace(/[^A-Za-z0-9]/gu, escapes), "g"));
  return compiled.get(secret)!;
}

function escapes(char: string): string {
  const hex = (number: number, digits: number) => number.toString(16).padStart(digits, "0");
  const anyCase = (digits: string) => digits.replace(/[a-f]/g, (digit) => `[${digit}${digit.toUpperCase()}]`);
  const utf8 = [...new TextEncoder().encode(char)].map((byte) => anyCase(hex(byte, 2)));
  const utf16 = char.split("").map((unit) => hex(unit.charCodeAt(0), 4));
  const slash = raw`\\{1,4}`;
  const forms = [
    utf8.map((byte) => `%(?:25)?${byte}`).join(""),
    utf8.map((byte) => `${slash}x${byte}`).join(""),
    utf16.map((unit) => `${slash}u${anyCase(unit)}`).join(""),
    { "\n": `${slash}n`, "\r": `${slash}r`, "\t": `${slash}t`, " ": "\\+" }[char],
    raw`\\{0,7}` + utf16.map((unit) => `\\u${unit}`).join(""),
  ];
  return `(?:${forms.filter(Boolean).join("|")})`;
}
