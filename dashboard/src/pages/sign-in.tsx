// Asks for a token. When one expires, this opens over the page, which keeps what was typed.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { access } from "../data/server";
import { caller, signIn, signOut } from "../data/session";
import { Alert, Dialog } from "../ui/parts";

// As it is copied from a header, a command or a settings file.
const WRAPPING = /^["']?(authorization\s*:\s*)?["']?(bearer\s+)?|["']$/gi;

export function SignIn() {
  const field = useRef<HTMLInputElement>(null);
  const [mistake, setMistake] = useState("");
  useLayoutEffect(() => field.current?.focus(), []);
  const onSubmit = (event: Event) => {
    event.preventDefault();
    const token = field.current!.value.trim().replace(WRAPPING, "").replace(/\s/g, "");
    if (/^[!-~]+$/.test(token)) signIn(token);
    else setMistake("A token has only ASCII letters, digits and signs. Copy it again.");
  };
  const form = (
    <form class="stack" onSubmit={onSubmit}>
      <p class="dim">
        This server needs a JWT, or a token from <code>runtree token</code>. Only this tab keeps it.
      </p>
      <label class="field">
        Token
        {/* It has no name, so that no form submission could put the token in a URL. */}
        <input ref={field} type="password" required />
      </label>
      <Alert>{mistake || (access.refusal && `The server did not accept that token: ${access.refusal}`)}</Alert>
      <button class="primary">Sign in</button>
    </form>
  );
  if (caller) {
    return (
      <Dialog title="Sign in again" close={() => access.refusal !== undefined && signOut()}>
        {!access.token && (
          <>
            <p>If you came here through an app, sign in to it again in another tab. This page keeps what you typed.</p>
            <button onClick={() => signIn("")}>I have signed in</button>
          </>
        )}
        {form}
      </Dialog>
    );
  }
  return (
    <main>
      <div class="card sign-in">
        <h1>Sign in</h1>
        {form}
      </div>
    </main>
  );
}
