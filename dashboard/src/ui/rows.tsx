// A scrolling list that draws only the rows in view, keeps the reader's place, and takes the keyboard.

import type { JSX } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { redraw } from "../data/redraw";
import { useKeys } from "./hooks";

const SPARE = 4;

/** Where the reader is. A page that keeps this can return there. */
export class Place {
  top = 0;
  tailing = true;
  /** The selection that was last scrolled to. */
  shown?: string;
  /** Rows in view with their indexes. The first of them that is still there stays put. */
  anchors: [key: string, index: number][] = [];
}

export interface RowProps {
  key: string;
  id: string;
  "aria-selected": boolean;
  style: Record<string, string>;
}

interface Props<T> {
  name: string;
  label: string;
  role?: "listbox" | "tree";
  height: number;
  items: T[];
  keyOf: (item: T) => string;
  row: (item: T, props: RowProps) => JSX.Element;
  selected: number;
  /** The selected row is scrolled to whenever this changes. */
  selection: string;
  select: (item: T) => void;
  keys?: Record<string, (item: T) => void>;
  /** It stays at its end for as long as the reader leaves it there. Such a list does not get j and k. */
  tail?: boolean;
  /** At its top it shows what is new there, even if that moves the selected row. */
  newestFirst?: boolean;
  place?: Place;
  /** Is told the last row in view, unless the list is at its top. */
  scrolledTo?: (item?: T) => void;
}

export function Rows<T>(props: Props<T>) {
  const { name, height, items, keyOf, selected, tail } = props;
  const element = useRef<HTMLDivElement>(null);
  const [own] = useState(() => new Place());
  const place = props.place ?? own;
  const room = element.current?.clientHeight || innerHeight;
  const before = element.current?.scrollTop ?? place.top;
  const [top, extent] = position(props, place, before, room, Boolean(element.current));
  const [first, last] = [Math.floor(top / height), Math.min(items.length, Math.ceil((top + room) / height)) - 1];
  const from = Math.max(0, first - SPARE);
  const inView = items.slice(first, last + 1).map((item, n): [string, number] => [keyOf(item), first + n]);
  // At its top, a list shows what is new there, unless that would move the selected row.
  const held = inView.filter(([, index]) => index === selected && !props.newestFirst);
  place.anchors = [...held, ...(top ? inView : [])];
  place.top = top;
  props.scrolledTo?.(top ? items[last] : undefined);

  useLayoutEffect(() => {
    if (element.current!.scrollTop !== top) element.current!.scrollTop = top;
  });
  useLayoutEffect(() => {
    const observer = new ResizeObserver(redraw);
    observer.observe(element.current!);
    return () => observer.disconnect();
  }, []);

  const move = (by: number) => {
    const at = selected < 0 && tail ? items.length - 1 : selected;
    const item = items[Math.max(0, Math.min(items.length - 1, at + by))];
    element.current?.focus();
    if (!item) return;
    place.shown = undefined; // It may be selected already, and out of view.
    props.select(item);
    redraw();
  };
  useKeys(tail ? {} : { j: () => move(1), k: () => move(-1) });
  const page = Math.floor(room / height);
  const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity };
  const onKeyDown = (event: KeyboardEvent) => {
    const [item, action] = [items[selected], props.keys?.[event.key]];
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key in moves) move(moves[event.key as keyof typeof moves]);
    else if (action && item) action(item);
    else return;
    event.preventDefault();
  };
  return (
    <div
      ref={element}
      class={`rows ${name}`}
      role={props.role ?? "listbox"}
      aria-label={props.label}
      aria-activedescendant={selected >= first && selected <= last ? `${name}-${selected}` : undefined}
      tabIndex={0}
      onKeyDown={onKeyDown}
      onScroll={({ currentTarget: list }) => {
        const isOurs = Math.abs(list.scrollTop - place.top) <= 1; // The list may have grown since.
        place.tailing = (place.tailing && isOurs) || list.scrollHeight - list.scrollTop - list.clientHeight < height;
        redraw();
      }}
    >
      <div role="none" style={{ height: `${extent}px` }}>
        {items.slice(from, last + 1 + SPARE).map((item, n) =>
          props.row(item, {
            key: keyOf(item),
            id: `${name}-${from + n}`,
            "aria-selected": from + n === selected,
            style: { top: `${(from + n) * height}px`, height: `${height}px` },
          }),
        )}
      </div>
    </div>
  );
}

/** How far the list is to be scrolled, and how long it is. */
function position<T>(props: Props<T>, place: Place, top: number, room: number, measured: boolean): [number, number] {
  const { height, items, keyOf, selected, selection, tail } = props;
  const whole = items.length * height;
  const within = (wanted: number): [number, number] => [Math.max(0, Math.min(wanted, whole - room)), whole];
  if (selected < 0 && place.shown !== undefined) [place.shown, place.tailing] = [undefined, true];
  if (selected < 0 && tail && place.tailing) return within(whole);
  if (selected >= 0 && selection !== place.shown) {
    if (measured) place.shown = selection;
    const nearest = Math.min(Math.max(top, (selected + 1) * height - room), selected * height);
    // After a jump, the rows on both sides help the reader to find their place.
    return within(Math.abs(nearest - top) > room ? (selected + 0.5) * height - room / 2 : nearest);
  }
  for (const [key, was] of tail || (props.newestFirst && !top) ? [] : place.anchors) {
    const index = items[was] && keyOf(items[was]) === key ? was : items.findIndex((item) => keyOf(item) === key);
    if (index < 0) continue;
    const moved = Math.max(0, top + (index - was) * height);
    // A short list gets room below, so that its selected row can stay put too.
    return index === selected ? [moved, Math.max(whole, moved && moved + room)] : [moved, whole];
  }
  return within(top);
}
