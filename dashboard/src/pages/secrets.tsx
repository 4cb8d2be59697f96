// Secrets by name. A value is only ever in its field, and in the request that stores it.

import { useRef, useState } from "preact/hooks";
import type { Secret } from "v1/secret_pb";
import { runs } from "../data/server";
import { may } from "../data/session";
import { ms } from "../data/values";
import { Trigger, useAction } from "../ui/action";
import { when } from "../ui/format";
import { usePolled, useTitle } from "../ui/hooks";
import { Alert, Dialog, Field, Notice, Waiting } from "../ui/parts";

export function SecretsPage() {
  useTitle("Secrets");
  return (
    <main class="page">
      <h1>Secrets</h1>
      <p class="dim">Agents get a secret by its name: their user's, or else the tenant's. No value is ever shown.</p>
      {may("read", "read-tenant", "write") && <Secrets title="Yours" forTenant={false} mayChange={may("write")} />}
      {may("admin") && <Secrets title="The tenant's" forTenant mayChange />}
    </main>
  );
}

function Secrets({ title, forTenant, mayChange }: { title: string; forTenant: boolean; mayChange: boolean }) {
  const { value, link } = usePolled([], (options) => runs.listSecrets({ forTenant }, options));
  const [open, setOpen] = useState<{ dialog: typeof Put; name: string }>();
  const close = () => {
    setOpen(undefined);
    link.again();
  };
  return (
    <section class="card secrets" aria-label={title}>
      <header>
        <h2>{title}</h2>
        {mayChange && <button onClick={() => setOpen({ dialog: Put, name: "" })}>Add a secret</button>}
      </header>
      {link.error || !value ? (
        <Waiting link={link} />
      ) : value.secrets.length ? (
        <ul>
          {value.secrets.map(({ name, updateTime }) => (
            <li key={name}>
              <code>{name}</code>
              <span class="dim">Set {when(ms(updateTime))}</span>
              {mayChange && (
                <div class="buttons">
                  <button aria-label={`Replace ${name}`} onClick={() => setOpen({ dialog: Put, name })}>
                    Replace
                  </button>
                  <button
                    class="danger"
                    aria-label={`Delete ${name}`}
                    onClick={() => setOpen({ dialog: Delete, name })}
                  >
                    Delete
                  </button>
                </div>
              )}
            </li>
          ))}
        </ul>
      ) : (
        <Notice title="None yet" />
      )}
      {open && <open.dialog name={open.name} stored={value?.secrets ?? []} {...{ forTenant, close }} />}
    </section>
  );
}

interface Props {
  name: string;
  stored: Secret[];
  forTenant: boolean;
  close: () => void;
}

function Put({ name: given, stored, forTenant, close }: Props) {
  const [typed, setTyped] = useState(given);
  const field = useRef<HTMLInputElement>(null);
  const action = useAction();
  const name = typed.trim();
  const put = () =>
    action.run("store the secret", async () => {
      await runs.putSecret({ name, value: field.current!.value.trim(), forTenant });
      close();
    });
  // The field would join the lines of a key file, and nobody could see that it had.
  const onPaste = (event: ClipboardEvent) => {
    if (!/[\r\n]/.test(event.clipboardData?.getData("text").trim() ?? "")) return;
    event.preventDefault();
    action.fail("This field takes one line. Store a value of several lines with runtree secret put.");
  };
  return (
    <Dialog title={given ? `Replace ${given}` : "Add a secret"} close={close}>
      {!given && <Field label="Name" value={typed} set={setTyped} placeholder="GITHUB_TOKEN" />}
      <label class="field">
        <span>Value</span>
        <input
          ref={field}
          type="password"
          autocomplete="off"
          onPaste={onPaste}
          onKeyDown={(event) => event.key === "Enter" && (event.preventDefault(), put())}
        />
      </label>
      <div class="buttons">
        <button onClick={close}>Close</button>
        <Trigger action={action} kind="primary" press={put}>
          {stored.some((secret) => secret.name === name) ? "Replace the secret" : "Store the secret"}
        </Trigger>
      </div>
      <Alert>{action.error}</Alert>
    </Dialog>
  );
}

function Delete({ name, forTenant, close }: Props) {
  const action = useAction();
  const remove = () => action.run("delete the secret", () => runs.deleteSecret({ name, forTenant }).then(close));
  return (
    <Dialog title={`Delete ${name}?`} close={close}>
      <p>Its value cannot be brought back. A run that needs it and finds no other waits until it is set again.</p>
      <div class="buttons">
        <button onClick={close}>Keep it</button>
        <Trigger action={action} kind="danger" press={remove}>
          Delete the secret
        </Trigger>
      </div>
      <Alert>{action.error}</Alert>
    </Dialog>
  );
}
