// Markdown as a tree of harmless elements. No HTML is ever made: tags in the text stay text.

import { lexer, type MarkedToken, type Token, type Tokens } from "marked";
import { serve } from "./serve";

export type Drawn = string | { tag: string; props: Record<string, unknown>; children: Drawn[] };

const MAX_ELEMENTS = 5000;
const MAX_DEPTH = 30;
const LINKABLE = /^(https?:\/\/|mailto:)/i;
// marked resolves numeric references, and leaves named ones to a parser of HTML.
const NAMED = new Map(
  Object.entries({ amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0", ndash: "–", mdash: "—" }),
);

const resolved = (text: string) => text.replace(/&([a-z]+);/g, (whole, name: string) => NAMED.get(name) ?? whole);

/** Empty for a text without any markup. */
export function draw(source: string): Drawn[] {
  let elements = 0;

  function element(tag: string, children: Drawn[] = [], props = {}): Drawn {
    if (++elements > MAX_ELEMENTS) throw new RangeError("too many elements");
    return { tag, props, children };
  }

  function all(tokens: Token[], depth: number): Drawn[] {
    if (depth > MAX_DEPTH) throw new RangeError("too deep");
    const drawn: Drawn[] = [];
    for (const part of tokens.flatMap((token) => one(token as MarkedToken, depth + 1))) {
      drawn.push(typeof part === "string" && typeof drawn.at(-1) === "string" ? (drawn.pop() as string) + part : part);
    }
    return drawn;
  }

  function one(token: MarkedToken, depth: number): Drawn | Drawn[] {
    const inner = () => all((token as Tokens.Generic).tokens ?? [], depth);
    switch (token.type) {
      case "space":
      case "def":
        return [];
      case "text":
        return token.tokens ? inner() : resolved(token.text);
      case "escape":
        return token.text;
      case "html":
        return token.block ? element("p", [token.raw.trimEnd()]) : token.raw;
      case "paragraph":
        return element("p", inner());
      case "heading": // Below the page's own.
        return element(`h${Math.min(token.depth + 3, 6)}`, inner());
      case "blockquote":
      case "strong":
      case "em":
      case "del":
        return element(token.type, inner());
      case "br":
      case "hr":
        return element(token.type);
      case "code":
        return element("pre", [token.text]);
      case "codespan":
        return element("code", [token.text]);
      case "checkbox":
        return token.checked ? "☑ " : "☐ ";
      case "list":
        return element(
          token.ordered ? "ol" : "ul",
          all(token.items, depth),
          token.ordered ? { start: token.start } : {},
        );
      case "list_item":
        return element("li", inner());
      case "link":
        return token.autolink
          ? link(token.href, [token.text], token.raw)
          : link(resolved(token.href), inner(), token.raw);
      case "image":
        return link(resolved(token.href), [`Image: ${token.text || token.href}`], token.raw);
      case "table": {
        const cell = (tag: string) => (each: Tokens.TableCell) =>
          element(tag, all(each.tokens, depth), { style: { textAlign: each.align } });
        const rows = [token.header.map(cell("th")), ...token.rows.map((row) => row.map(cell("td")))];
        const body = rows.map((cells) => element("tr", cells));
        return element("table", [element("tbody", body)], { tabIndex: 0 });
      }
    }
  }

  function link(href: string, children: Drawn[], raw: string) {
    if (!LINKABLE.test(href)) return raw;
    return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  }

  const drawn = all(lexer(source), 0);
  const isPlain = (part: Drawn) =>
    typeof part !== "string" && part.tag === "p" && part.children.every((child) => typeof child === "string");
  return drawn.every(isPlain) ? [] : drawn;
}

serve(draw);
