// Every open question that the reader may answer, oldest first.

import { inbox, inboxPages } from "../data/inbox";
import { useTitle } from "../ui/hooks";
import { Notice, Waiting } from "../ui/parts";
import { Questions } from "../ui/questions";

export function InboxPage() {
  useTitle("Inbox");
  const { value, link } = inbox;
  const loadMore = () => {
    inboxPages.wanted += 1;
    link.again();
  };
  return (
    <main class="page">
      <h1>Inbox</h1>
      {link.error || !value ? (
        <Waiting link={link} />
      ) : (
        <Questions open={value.questions} empty={<Notice title="No open questions">New ones appear here.</Notice>} />
      )}
      {value?.more && <button onClick={loadMore}>Load more</button>}
    </main>
  );
}
