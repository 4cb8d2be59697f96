// The frame around the pages: navigation, connection state, theme and shortcuts.

import { type ComponentType, render } from "preact";
import { useState } from "preact/hooks";
import { inbox } from "./data/inbox";
import { drawWith, redraw } from "./data/redraw";
import { access } from "./data/server";
import { caller, connection, heartbeat, mayOpen, signOut } from "./data/session";
import { rootOf } from "./data/values";
import { ChatPage } from "./pages/chat";
import { ChatsPage } from "./pages/chats";
import { ComparePage } from "./pages/compare";
import { InboxPage } from "./pages/inbox";
import { ListPage } from "./pages/list";
import { RehearsalsPage } from "./pages/rehearsals";
import { RunPage } from "./pages/run/page";
import { SchedulesPage } from "./pages/schedules";
import { SecretsPage } from "./pages/secrets";
import { SignIn } from "./pages/sign-in";
import { SpendPage } from "./pages/spend";
import { StartPage } from "./pages/start";
import "./styles/base.css";
import "./styles/forms.css";
import "./styles/pages.css";
import "./styles/talk.css";
import "./styles/content.css";
import "./styles/lists.css";
import "./styles/narrow.css";
import "./styles/run.css";
import { useKeys } from "./ui/hooks";
import { Dialog, Dot, Facts, Notice, Waiting } from "./ui/parts";
import { go, href, param, route } from "./ui/route";

const SHORTCUTS = {
  "j  k": "Next and previous row",
  "↑  ↓": "The same, in a list that has the focus",
  "←  →": "Collapse and expand a run",
  Enter: "Open the selected run",
  "[  ]": "Previous and next event",
  l: "Back to the latest event",
  "/": "Search the list or the tree",
  "r  i  c": "Runs, inbox, chats",
  "u  s": "Spend, schedules",
  n: "New run",
  t: "Light or dark",
  Esc: "Leave a form, so that these keys work",
};
const CONNECTION = { connecting: "Connecting…", live: "Live", reconnecting: "Reconnecting…", failed: "Not connected" };
const TABS = {
  runs: "Runs",
  inbox: "Inbox",
  chats: "Chats",
  spend: "Spend",
  schedules: "Schedules",
  secrets: "Secrets",
};
const PAGES = new Map<string, ComponentType>(
  Object.entries({
    runs: ListPage,
    inbox: InboxPage,
    chats: ChatsPage,
    spend: SpendPage,
    schedules: SchedulesPage,
    secrets: SecretsPage,
    start: StartPage,
  }),
);

const tabs = () => Object.entries(TABS).filter(([section]) => mayOpen(section));

function Page() {
  const { section, id } = route;
  if (!mayOpen(section)) {
    const [home] = tabs()[0] ?? [];
    if (section !== "runs" || id || !home)
      return (
        <Notice title="Not allowed">{`This page needs more than your scopes: ${caller?.scopes.join(", ")}.`}</Notice>
      );
    location.replace(href(home)); // The list is where everybody arrives.
    return null;
  }
  if (section === "runs" && id) return <RunPage key={rootOf(id)} rootId={rootOf(id)} />;
  if (section === "chats" && id) return <ChatPage key={`${param("user")} ${id}`} name={id} />;
  if (section === "compare") return id ? <ComparePage key={id} forkId={id} /> : <RehearsalsPage />;
  const Found = PAGES.get(section);
  return Found ? <Found /> : <Notice title="No such page" />;
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("runtree theme", (dataset.theme = dark ? "light" : "dark"));
}

function Header({ help }: { help: () => void }) {
  const state = access.refusal === undefined && connection();
  const open = inbox.value;
  return (
    <header class="top">
      <a class="brand" href={href("runs")}>
        <img src="icon.svg" alt="" />
        Runtree
      </a>
      <nav>
        {tabs().map(([section, name]) => (
          <a key={section} href={href(section)} aria-current={route.section === section ? "page" : undefined}>
            {name}
            {section === "inbox" && open?.questions[0] && (
              <span class="badge">{`${open.questions.length}${open.more ? "+" : ""}`}</span>
            )}
          </a>
        ))}
      </nav>
      <span class="connection" role="status">
        {state && <Dot of={state} />}
        {state && <span>{CONNECTION[state]}</span>}
      </span>
      {caller?.authenticated && (
        <span class="who" title={`${caller.user} of ${caller.tenant}, who may: ${caller.scopes.join(", ")}`}>
          {caller.user} <span class="dim">{caller.tenant}</span>
        </span>
      )}
      <button class="quiet" onClick={switchTheme} aria-label="Light or dark" title="Light or dark">
        <span class="theme" />
      </button>
      <button class="quiet help" onClick={help} aria-label="Keyboard shortcuts" title="Keyboard shortcuts">
        ?
      </button>
      {access.token && access.refusal === undefined && (
        <button class="quiet" onClick={signOut}>
          Sign out
        </button>
      )}
    </header>
  );
}

function App() {
  const [helping, setHelping] = useState(false);
  const to = (section: string) => () => mayOpen(section) && go(href(section));
  useKeys({
    ...{ r: to("runs"), i: to("inbox"), c: to("chats"), u: to("spend"), s: to("schedules"), n: to("start") },
    t: switchTheme,
    "?": () => setHelping(true),
  });
  const refused = access.refusal !== undefined;
  return (
    <>
      <Header help={() => setHelping(true)} />
      {caller && connection() === "reconnecting" && (
        <p class="stale">No connection to the server. This page catches up when it is back.</p>
      )}
      {caller ? <Page /> : !refused && <Waiting link={heartbeat} />}
      {refused && <SignIn />}
      {helping && (
        <Dialog title="Keyboard shortcuts" close={() => setHelping(false)}>
          <Facts of={SHORTCUTS} />
          <div class="buttons">
            <button onClick={() => setHelping(false)}>Close</button>
          </div>
        </Dialog>
      )}
    </>
  );
}

document.documentElement.dataset.theme = localStorage.getItem("runtree theme") ?? "";
drawWith(() => render(<App />, document.getElementById("app")!));
setInterval(() => !document.hidden && connection() === "live" && redraw(), 500); // The clocks of live runs.
