// What the user is looking at. The parts of the page change it, and redraw when told that it has changed.

import { bisector } from "d3-array";
import { Traces } from "./batch";
import { causes, pingPong, refusals, releases } from "./groups";
import { merge } from "./merge";
import { isMark, isMove, type Item, itemsOf, origin, visitOf } from "./model";
import { type Rally, rallies } from "./pingpong";
import { type Receipt, receipts, received } from "./received";
import type { Table } from "./table";
import { latency, visits } from "./visits";

type Change = "model" | "following" | "table" | "filter" | "selection" | "view" | "theme";

/** In nanoseconds. */
export const NARROWEST = 1000;
export const byTime = bisector((item: Item) => item.time);

export class State {
  traces = new Traces();
  model = merge(this.traces);
  rallies: Rally[] = [];
  receipts: Receipt[] = [];
  tables: Table[] = [];
  /** The name of the table that is shown. */
  tab = "Visits";
  /** For a page that is served: whether the traces have stopped growing, and why they cannot be read. */
  following?: { isQuiet: boolean; error?: string };
  /** A row, by its table's name and its key, since each model has new rows. */
  filter?: { table: string; key: string; label: string };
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

  /** Keeps the filter and the selection. A view that reaches the end goes on doing so, unless it would lose the selection. */
  load(traces: Traces) {
    const [[begin, end], before, { filter, selection }] = [this.view, this.model.end, this];
    this.traces = traces;
    const { items, visits: all } = (this.model = merge(traces));
    this.rallies = rallies(this.model);
    this.receipts = receipts(items);
    this.tables = [
      visits(all),
      latency(all),
      received(this.receipts),
      causes(items),
      releases(items),
      refusals(items),
      pingPong(this.rallies),
    ];
    const table = this.tables.find(({ name }) => name === filter?.table);
    this.setFilter(
      table,
      table?.rows.find((row) => table.key(row) === filter!.key),
    );
    const wanted = selection && origin(selection);
    this.select(
      wanted && items.find((item) => origin(item) === wanted || (isMove(item) && item.otherHalf === wanted)),
    );
    const isWhole = begin <= 1;
    const growth = end >= before - 1 && (isWhole || !selection) ? this.model.end - before : 0;
    this.look(isWhole ? 0 : begin + growth, end + growth);
    this.tell("model");
    // At once, so that no click can reach a row or an arrow of the model before.
    this.flush();
  }

  openTab(name: string) {
    if (name !== this.tab) this.tell("table");
    this.tab = name;
  }

  setFilter<Row>(table?: Table<Row>, row?: Row) {
    const filter = row && table!.filter!(row);
    this.filter = filter ? { table: table!.name, key: table!.key(row), label: filter.label } : undefined;
    this.shown = filter ? filter.items : this.model.items;
    this.tell("filter");
  }

  /** Goes to a row's visit, or filters by it and shows all its events, or drops the filter if it was that row's. */
  choose<Row>(table: Table<Row>, row: Row) {
    this.openTab(table.name);
    if (table.visit) {
      const [item] = itemsOf(table.visit(row));
      if (!this.shown.includes(item)) this.setFilter();
      this.select(item);
      return this.focus();
    }
    if (this.filter?.table === table.name && this.filter.key === table.key(row)) return this.setFilter();
    this.setFilter(table, row);
    const [first, last] = [this.shown[0], this.shown.at(-1)!];
    this.select(this.shown.find(isMark) ?? first);
    if (first === last || (visitOf(first) && visitOf(first) === visitOf(last))) this.focus();
    else this.frame(visitOf(first)?.begin ?? first.time, visitOf(last)?.end ?? last.time, 0.05);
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
    const [item, visit] = [this.selection, visitOf(this.selection)];
    if (visit) return this.frame(visit.begin, visit.end, 0.6);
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
