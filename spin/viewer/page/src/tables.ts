// The tables, one at a time. Choosing a row goes to its visit, or filters the timeline.

import { button, byId, element } from "./dom";
import { count, plural } from "./format";
import { visitOf } from "./model";
import { keyed, patch } from "./patch";
import type { State } from "./state";
import type { Column, Table } from "./table";

const MOST_ROWS = 200;

interface Order {
  column: string;
  isDescending: boolean;
}

/** Numbers start with the largest, and words with A. */
const orderBy = ({ name, value }: Column<unknown>): Order => ({ column: name, isDescending: !!value });

function arrange<Row>({ columns, rows }: Table<Row>, { column, isDescending }: Order, wanted: string): Row[] {
  const searched = columns.filter(({ value }) => !value);
  if (wanted)
    rows = rows.filter((row) => searched.some(({ text }) => text(row).toLowerCase().includes(wanted)));
  const { value, text } = columns.find(({ name }) => name === column)!;
  const [keys, sign] = [rows.map<number | string>(value ?? text), isDescending ? -1 : 1];
  const places = Array.from(keys.keys()).sort((a, b) =>
    keys[a] < keys[b] ? -sign : keys[a] > keys[b] ? sign : 0,
  );
  return places.map((place) => rows[place]);
}

const classes = ({ value, isMinor }: Column<unknown>) => `${value ? "number" : ""} ${isMinor ? "minor" : ""}`;

export function tables(state: State) {
  const [holder, search] = [byId("table"), byId<HTMLInputElement>("search")];
  /** Those that the user has chosen, by table. */
  const orders = new Map<string, Order>();
  let arranged: unknown[] = [];

  const current = () => state.tables.find(({ name }) => name === state.tab)!;
  const order = (table: Table) =>
    orders.get(table.name) ?? orderBy(table.columns.find(({ name }) => name === table.order)!);

  const heading = (table: Table, column: Column<unknown>) => {
    const { column: sorted, isDescending } = order(table);
    const isSorted = sorted === column.name;
    const sorter = button(column.name, () => {
      orders.set(table.name, isSorted ? { column: sorted, isDescending: !isDescending } : orderBy(column));
      state.tell("table");
    });
    if (column.term) sorter.dataset.term = column.term;
    const cell = element("th", classes(column), sorter);
    if (isSorted) cell.ariaSort = isDescending ? "descending" : "ascending";
    return cell;
  };

  const line = (table: Table, row: unknown) => {
    const key = table.key(row);
    const isFilter = state.filter?.table === table.name && state.filter.key === key;
    const chooser = element("button", "", table.columns[0].text(row));
    chooser.ariaPressed = String(table.visit ? table.visit(row) === visitOf(state.selection) : isFilter);
    const cells = table.columns.map((column, at) =>
      element("td", `${classes(column)} ${column.className?.(row) ?? ""}`, at ? column.text(row) : chooser),
    );
    const onclick = ({ target }: MouseEvent) => {
      const isSelectingText = !getSelection()!.isCollapsed && !(target instanceof HTMLButtonElement);
      if (!isSelectingText) state.choose(table, row);
    };
    return keyed(key, Object.assign(element("tr", "", ...cells), { onclick }));
  };

  const tab = ({ name, rows }: Table) => {
    const made = button(name, () => state.openTab(name));
    made.append(" ", element("span", "faint", count(rows.length)));
    return Object.assign(made, { ariaPressed: String(name === state.tab) });
  };

  search.oninput = () => state.tell("table");
  state.on(["table"], () => (holder.scrollTop = 0));
  state.on(["model", "table"], () => {
    arranged = arrange(current(), order(current()), search.value.trim().toLowerCase());
  });
  state.on(["model", "table", "filter", "selection"], () => {
    const table = current();
    patch(byId("tabs"), state.tables.map(tab));
    const head = element(
      "thead",
      "",
      element("tr", "", ...table.columns.map((column) => heading(table, column))),
    );
    const body = element("tbody", "", ...arranged.slice(0, MOST_ROWS).map((row) => line(table, row)));
    const remarks = [
      table.rows.length && !arranged.length && `No row of this table matches “${search.value.trim()}”.`,
      arranged.length > MOST_ROWS &&
        `Sort or search to find any of ${plural(arranged.length - MOST_ROWS, "more row")}.`,
      table.remark,
    ];
    patch(holder, [
      ...(arranged.length ? [keyed(table.name, element("table", "", head, body))] : []),
      ...remarks.flatMap((remark) => (remark ? [element("p", "faint", remark)] : [])),
    ]);
  });
}
