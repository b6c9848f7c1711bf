// What a table is. `groups.ts`, `visits.ts` and `received.ts` make them, and `tables.ts` shows them.

import type { Item, Visit } from "./model";
import type { Term } from "./terms";

export interface Column<Row> {
  name: string;
  text: (row: Row) => string;
  /** What a column of numbers sorts by. A column without this has words, which can be searched. */
  value?: (row: Row) => number;
  className?: (row: Row) => string;
  term?: Term;
  /** It is left out of a narrow page. */
  isMinor?: boolean;
}

/** Events that are to be left alone on the timeline. */
export interface Filter {
  label: string;
  /** In order of time. */
  items: Item[];
}

export interface Table<Row = any> {
  name: string;
  columns: Column<Row>[];
  rows: Row[];
  /** The column that it is sorted by at first, largest first. */
  order: string;
  /** The same from one model to the next. */
  key: (row: Row) => string;
  /** Choosing a row either filters the timeline or goes to one visit. */
  filter?: (row: Row) => Filter;
  visit?: (row: Row) => Visit;
  remark: string;
}

type Options<Row> = Partial<Column<Row>>;

export function words<Row>(name: string, text: (row: Row) => string, options?: Options<Row>): Column<Row> {
  return { name, text, ...options };
}

/** A value that is not known shows as a dash, and sorts as the smallest. */
export function numbers<Row>(
  name: string,
  value: (row: Row) => number | undefined,
  format: (value: number, row: Row) => string,
  options?: Options<Row>,
): Column<Row> {
  const text = (row: Row) => (value(row) === undefined ? "–" : format(value(row)!, row));
  return { name, text, value: (row) => value(row) ?? -1, ...options };
}

export const inOrder = (items: Item[]) => [...new Set(items)].sort((a, b) => a.time - b.time);
