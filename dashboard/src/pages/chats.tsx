// Conversations, by their latest turns.

import { useRef } from "preact/hooks";
import { Feed } from "../data/feed";
import { caller, may } from "../data/session";
import { ms, statusOf } from "../data/values";
import { when } from "../ui/format";
import { useDraft, useSource, useTitle } from "../ui/hooks";
import { Notice, Status, Waiting } from "../ui/parts";
import { go, href } from "../ui/route";
import { useStillOrder } from "../ui/still";

export const chatLink = (name: string, user: string) =>
  href("chats", name, { user: user === caller?.user ? "" : user });

export function ChatsPage() {
  useTitle("Chats");
  const feed = useSource(() => new Feed({ hasConversation: true, rootsOnly: true }, 200).open(), []);
  const [name, setName] = useDraft("chat name", "");
  const chats = Map.groupBy(feed.runs ?? [], (run) => chatLink(run.conversation, run.user));
  const list = useRef<HTMLDivElement>(null);
  const turns = useStillOrder([...chats.keys()], list.current).map((link) => [link, chats.get(link)![0]!] as const);
  const onSubmit = (event: Event) => {
    event.preventDefault();
    go(href("chats", name.trim() || `chat-${Date.now().toString(36)}`));
    setName("");
  };
  return (
    <main class="page">
      <h1>Chats</h1>
      {may("write") && (
        <form class="send" onSubmit={onSubmit}>
          <input
            aria-label="Conversation"
            placeholder="A name, if you like"
            value={name}
            onInput={(event) => setName(event.currentTarget.value)}
          />
          <button class="primary">{name.trim() ? "Open" : "New chat"}</button>
        </form>
      )}
      <div class="card" ref={list}>
        {feed.link.error || !feed.runs ? (
          <Waiting link={feed.link} />
        ) : (
          !chats.size && <Notice title="No conversations yet" />
        )}
        {turns.map(([link, turn]) => (
          <a key={link} class="chat-row" href={link}>
            <b>{turn.conversation}</b>
            <span class="dim">{when(ms(turn.spawnTime))}</span>
            <span class="dim">{`${turn.user === caller?.user ? "" : `${turn.user} to `}${turn.agent}: ${turn.title}`}</span>
            {turn.awaitingInput ? <b class="waits">needs input</b> : <Status of={statusOf(turn.status)} />}
          </a>
        ))}
      </div>
      {feed.more && <button onClick={() => feed.loadMore()}>Load more</button>}
    </main>
  );
}
