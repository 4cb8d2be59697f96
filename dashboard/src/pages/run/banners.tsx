// What a tree's page says above the waterfall: why it failed, its forks, and its open questions.

import { causeOf, failedCall } from "../../data/cause";
import type { Run } from "../../data/run";
import type { Tree } from "../../data/tree";
import { fault, place } from "../../ui/format";
import { Asked } from "./asked";
import { Relatives } from "./forks";
import { reveal } from "./shown";

export function Banners({ tree, root, off, loading }: { tree: Tree; root: Run; off?: string; loading: boolean }) {
  return (
    <div class="banners">
      {/* First, so that no other banner can move them. */}
      {!loading && <Asked tree={tree} root={root} off={off} />}
      {(root.status === "failed" || root.status === "timed_out") && <Cause root={root} />}
      <Relatives root={root} />
    </div>
  );
}

function Cause({ root }: { root: Run }) {
  const run = causeOf(root);
  const call = failedCall(run);
  const show = () => {
    reveal(run);
    requestAnimationFrame(() => document.querySelector(".detail")?.scrollIntoView({ block: "nearest" }));
  };
  return (
    <section class="banner error" aria-label="Cause">
      <span class="line">
        <b>{`${run.spec.agent}${place(run.id)}${call ? `, in ${call.name}` : ""}:`}</b>{" "}
        {fault(run.end?.error) || "The wall limit was reached."}
      </span>
      <button onClick={show}>Show the cause</button>
    </section>
  );
}
