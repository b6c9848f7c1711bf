// What the user is looking at. The parts of the page change it, and redraw when told that it has changed.

import { bisector } from "d3-array";
import { Traces } from "./batch";
import { type Row, type Table, tables } from "./groups";
import { merge } from "./merge";
import { isMove, type Item } from "./model";
import { type Rally, rallies } from "./pingpong";

type Change = "model" | "filter" | "selection" | "view" | "theme";

/** In nanoseconds. */
export const NARROWEST = 1000;
export const byTime = bisector((item: Item) => item.time);

const origin = (item: Item) => (isMove(item) ? item.half : item.note);

export class State {
  model = merge(new Traces());
  rallies: Rally[] = [];
  tables: Table[] = [];
  filter?: Row;
  /** The events that pass the filter, in order of time. */
  shown: Item[] = [];
  selection?: Item;
  view: [begin: number, end: number] = [0, this.model.end];

  private listeners: [Change[], () => void][] = [];
  private changes = new Set<Change>();

  /** Listeners are called at most once a frame, in the order that they were added. */
  on(changes: Change[], listener: () => void) {
    this.listeners.push([changes, listener]);
  }

  tell(...changes: Change[]) {
    if (!this.changes.size) requestAnimationFrame(() => this.flush());
    for (const change of changes) this.changes.add(change);
  }

  private flush() {
    const changed = this.changes;
    this.changes = new Set();
    for (const [changes, listener] of this.listeners)
      if (changes.some((change) => changed.has(change))) listener();
  }

  /** Keeps the filter and the selection. A view that reaches the end goes on doing so. */
  load(traces: Traces) {
    const [[begin, end], before, selection] = [this.view, this.model.end, this.selection];
    this.model = merge(traces);
    this.rallies = rallies(this.model);
    this.tables = tables(this.model, this.rallies);
    this.setFilter(this.tables.flatMap((table) => table.rows).find((row) => row.key === this.filter?.key));
    this.select(selection && this.model.items.find((item) => origin(item) === origin(selection)));
    const growth = end >= before - 1 ? this.model.end - before : 0;
    this.look(begin > 1 ? begin + growth : 0, end + growth);
    this.tell("model");
  }

  setFilter(row?: Row) {
    this.filter = row;
    this.shown = row?.items() ?? this.model.items;
    this.tell("filter");
  }

  select(item?: Item) {
    this.selection = item;
    this.tell("selection");
  }

  look(begin: number, end: number) {
    const width = Math.min(Math.max(end - begin, NARROWEST), this.model.end);
    begin = Math.max(0, Math.min(begin, this.model.end - width));
    this.view = [begin, begin + width];
    this.tell("view");
  }

  /** Shows an interval, with some room on each side. */
  frame(begin: number, end: number, room: number) {
    const margin = (end - begin) * room;
    this.look(begin - margin, end + margin);
  }

  /** Zooms to the selection's visit, or else just brings it into view. */
  focus() {
    const item = this.selection;
    if (item?.visit) return this.frame(item.visit.out.begin, (item.visit.back ?? item.visit.out).end, 0.6);
    const half = (this.view[1] - this.view[0]) / 2;
    if (item) this.look(item.time - half, item.time + half);
  }

  /** Selects the next or the previous event: from the selection if it is in view, or else from the edge. */
  step(direction: 1 | -1) {
    const { shown, selection, view } = this;
    const from = selection ? shown.indexOf(selection, byTime.left(shown, selection.time)) : -1;
    const edge = direction > 0 ? byTime.left(shown, view[0]) : byTime.right(shown, view[1]) - 1;
    const isInView = from >= 0 && view[0] <= selection!.time && selection!.time <= view[1];
    const item = shown[isInView ? from + direction : edge];
    if (!item) return;
    this.select(item);
    this.focus();
  }
}
