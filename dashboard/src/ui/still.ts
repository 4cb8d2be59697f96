// Keeps things where the reader last saw them.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { redraw } from "../data/redraw";

export interface Held<T> {
  key: string;
  /** As it was last listed. */
  item: T;
  /** It is no longer listed. */
  gone: boolean;
}

/** A list that holds still: a new item comes last, and one that has gone keeps its place until it is dropped. */
export function useStillList<T>(items: T[], keyOf: (item: T) => string): [Held<T>[], (key: string) => void] {
  const [held] = useState(() => new Map<string, Held<T>>());
  for (const each of held.values()) each.gone = true;
  for (const item of items) held.set(keyOf(item), { key: keyOf(item), item, gone: false });
  const drop = (key: string) => {
    held.delete(key);
    redraw();
  };
  return [[...held.values()], drop];
}

/** Keys in their order, which holds while the pointer or the focus is in `list`. New ones then come last. */
export function useStillOrder(keys: string[], list: Element | null) {
  const order = useRef(keys);
  const held = list?.matches(":hover, :focus-within") ? order.current.filter((key) => keys.includes(key)) : [];
  return (order.current = [...new Set([...held, ...keys])]);
}

/** A ref for an element that does not shrink while it is `frozen`. */
export function useHeight<E extends HTMLElement>(frozen: boolean) {
  const element = useRef<E>(null);
  const height = useRef(0);
  useLayoutEffect(() => {
    element.current!.style.minHeight = frozen ? `${height.current}px` : "";
    if (!frozen) height.current = element.current!.getBoundingClientRect().height;
  });
  return element;
}

/** Where the mouse last moved to, and what was there then. */
let aim: { x: number; y: number; at: Element } | undefined;

addEventListener("pointermove", ({ pointerType, clientX: x, clientY: y, target }) => {
  if (pointerType !== "mouse") aim = undefined;
  else if (x !== aim?.x || y !== aim.y) aim = { x, y, at: target as Element };
});

/** Whether an element that has just moved, or is new, is under a mouse that was aimed at something else. */
export function isUnderAnotherAim(element: Element, isNew: boolean) {
  if (!aim || element.contains(aim.at) || element.closest("dialog")) return false;
  if (isNew && !(aim.at.isConnected && aim.at.closest("button, a, input, textarea, .row"))) return false;
  const { left, right, top, bottom } = element.getBoundingClientRect();
  return left <= aim.x && aim.x <= right && top <= aim.y && aim.y <= bottom;
}
