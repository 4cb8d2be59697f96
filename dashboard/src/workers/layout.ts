// Where a graph's boxes and arrows go.

import { type EdgeLabel, Graph, type GraphLabel, layout, type NodeLabel } from "@dagrejs/dagre";
import { serve } from "./serve";

interface Size {
  width: number;
  height: number;
}

/** An arrow names its boxes by their positions, and has the size of its label. */
export function arrange({ boxes, arrows }: { boxes: Size[]; arrows: (Size & { from: number; to: number })[] }) {
  const graph = new Graph<GraphLabel, NodeLabel, EdgeLabel>({ multigraph: true });
  graph.setGraph({ nodesep: 20, edgesep: 14, ranksep: 30, marginx: 8, marginy: 8 });
  boxes.forEach((box, n) => graph.setNode(`${n}`, { ...box }));
  arrows.forEach(({ from, to, ...size }, n) => graph.setEdge(`${from}`, `${to}`, { ...size, labelpos: "c" }, `${n}`));
  layout(graph);
  const { width = 0, height = 0 } = graph.graph();
  return {
    width,
    height,
    boxes: boxes.map((_, n) => graph.node(`${n}`)),
    arrows: arrows.map(({ from, to }, n) => graph.edge(`${from}`, `${to}`, `${n}`)),
  };
}

serve(arrange);
