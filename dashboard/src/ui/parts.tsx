// Small pieces that several pages use.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type { Link } from "../data/link";
import type { Refusal } from "../data/server";
import { json, words } from "./format";
import { href } from "./route";
import { Clipped } from "./text";

export interface Parent {
  children?: ComponentChildren;
}

export const statusName = (name: string) => (name === "awaiting_children" ? "awaiting" : words(name));

export const Dot = ({ of }: { of: string }) => <span class="dot" data-status={of} aria-hidden="true" />;

export const Status = ({ of }: { of: string }) => (
  <span class="status" data-status={of}>
    <Dot of={of} />
    {statusName(of)}
  </span>
);

export const Notice = ({ title, children }: Parent & { title: string }) => (
  <div class="notice">
    <h2>{title}</h2>
    {children && <p>{children}</p>}
  </div>
);

export const Section = ({ title, children }: Parent & { title: string }) => (
  <section aria-label={title}>
    <h3>{title}</h3>
    {children}
  </section>
);

export const Alert = ({ children }: Parent) =>
  children ? (
    <p class="error" role="alert">
      {children}
    </p>
  ) : null;

/** Those without a value are left out. */
export const Facts = ({ of }: { of: Record<string, ComponentChildren> }) => (
  <dl>
    {Object.entries(of).map(([name, value]) =>
      value ? (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ) : null,
    )}
  </dl>
);

/** Printed once, since the page is drawn again and again. */
export function Json<T>({ of, as }: { of: T; as?: (value: T) => unknown }) {
  return <Clipped text={useMemo(() => json(as ? as(of) : of), [of])} />;
}

export const pairs = (labels: Record<string, string>) =>
  Object.entries(labels)
    .map((pair) => pair.join("="))
    .sort();

export function labelLinks(labels: Record<string, string>) {
  const links = pairs(labels).map((label) => (
    <a class="chip" href={href("runs", "", { label })}>
      {label}
    </a>
  ));
  return links.length > 0 && links;
}

/** What to show in place of data that has not come. */
export function Waiting({ link }: { link: Link }) {
  if (link.error) return <Failure error={link.error} />;
  if (!link.failures) return <Notice title="Loading…" />;
  return <Notice title="The server cannot be reached">This page keeps trying.</Notice>;
}

function Failure({ error: { reason, message } }: { error: Refusal }) {
  const title = reason.endsWith("NOT_FOUND")
    ? "Not found"
    : reason === "FORBIDDEN"
      ? "Not allowed"
      : "The server refused this";
  return (
    <Notice title={title}>
      <span role="alert">{reason ? `${message} (${reason})` : message}</span>
    </Notice>
  );
}

/** Its content is drawn only while it is open. */
export function Details(props: {
  summary: ComponentChildren;
  open?: boolean;
  class?: string;
  body: () => ComponentChildren;
}) {
  const [open, setOpen] = useState(props.open ?? false);
  useLayoutEffect(() => void (props.open && setOpen(true)), [props.open]);
  return (
    <details open={open} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary class={props.class}>{props.summary}</summary>
      {open && props.body()}
    </details>
  );
}

export function Dialog({
  title,
  close,
  wide,
  children,
}: Parent & { title: string; close: () => void; wide?: boolean }) {
  const dialog = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    const [element, before] = [dialog.current!, document.activeElement as HTMLElement | null];
    element.showModal();
    return () => {
      element.close();
      before?.focus();
    };
  }, []);
  return (
    <dialog ref={dialog} class={wide ? "wide" : undefined} aria-label={title} onClose={close}>
      <div class="stack">
        <h2>{title}</h2>
        {children}
      </div>
    </dialog>
  );
}

export function Select(props: { label: string; value: string; options: string[][]; set: (value: string) => void }) {
  return (
    <select aria-label={props.label} value={props.value} onChange={(event) => props.set(event.currentTarget.value)}>
      {props.options.map(([value, name]) => (
        <option key={value} value={value}>
          {name ?? value}
        </option>
      ))}
    </select>
  );
}

export const Check = ({ on, set, children }: Parent & { on: boolean; set: (on: boolean) => void }) => (
  <label>
    <input type="checkbox" checked={on} onChange={(event) => set(event.currentTarget.checked)} />
    {children}
  </label>
);

interface FieldProps {
  label: string;
  value: string;
  set: (value: string) => void;
  placeholder?: string;
  lines?: boolean;
}

export function Field({ label, value, set, placeholder, lines }: FieldProps) {
  const onInput = ({ currentTarget }: { currentTarget: { value: string } }) => set(currentTarget.value);
  const props = { value, placeholder, onInput, "aria-label": label };
  return (
    <label class="field">
      <span>{label}</span>
      {lines ? <textarea {...props} /> : <input {...props} autocomplete="off" />}
    </label>
  );
}

export const Figure = ({ name, value }: { name: string; value: string }) => (
  <div class="figure">
    <span class="dim">{name}</span>
    <b>{value}</b>
  </div>
);

export function Meter({
  name,
  used,
  limit,
  show,
}: {
  name: string;
  used: bigint;
  limit: bigint;
  show: (n: bigint) => string;
}) {
  const share = limit ? Math.min(1, Number(used) / Number(limit)) : 1;
  return (
    <div class={`budget ${share >= 0.9 ? "tight" : ""}`}>
      <span class="dim">{name}</span>
      <span>{`${show(used)} of ${show(limit)}`}</span>
      <div class="meter">
        <div style={{ width: `${100 * share}%` }} />
      </div>
    </div>
  );
}
