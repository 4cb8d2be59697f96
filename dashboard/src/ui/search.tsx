// A filter's text field, whose value is in the URL.

import { useLayoutEffect, useState } from "preact/hooks";
import { Alert } from "./parts";
import { amend, param, type Query } from "./route";
import { tried } from "./typed";

interface Props {
  name: string;
  label: string;
  placeholder?: string;
  /** In place of the parameter `name`. */
  value?: string;
  read?: (typed: string) => Query;
  type?: "datetime-local";
}

/** Leaving the field applies it, and nothing sooner: half a date is a date too. Enter does that, and so gives the shortcuts back. */
export function Search({ name, label, placeholder = label, value = param(name), read, type }: Props) {
  const [draft, setDraft] = useState<{ of: string; typed: string; mistake?: string }>();
  const { typed, mistake } = draft?.of === value ? draft : { typed: value, mistake: undefined };
  useLayoutEffect(() => {
    const drop = () => setDraft(undefined); // A link has set every filter.
    addEventListener("hashchange", drop);
    return () => removeEventListener("hashchange", drop);
  }, []);
  const apply = (field: HTMLInputElement) => {
    if (field.validity.badInput) return setDraft({ of: value, typed: "", mistake: `${label} needs a day and a time.` });
    if (field.value === value) return setDraft(undefined);
    const { value: query, mistake } = tried(() => read?.(field.value) ?? { [name]: field.value.trim() });
    setDraft(query ? undefined : { of: value, typed: field.value, mistake });
    if (query) amend(query);
  };
  return (
    <>
      <input
        {...{ name, placeholder, type: type as "text" }}
        aria-label={label}
        aria-invalid={Boolean(mistake)}
        autocomplete="off"
        max={type && "9999-12-31T23:59"}
        value={typed}
        onInput={({ currentTarget }) => setDraft({ of: value, typed: currentTarget.value })}
        onBlur={({ currentTarget }) => apply(currentTarget)}
        onKeyDown={({ key, currentTarget }) => key === "Enter" && currentTarget.blur()}
      />
      <Alert>{mistake}</Alert>
    </>
  );
}
