// The tables, one at a time. Choosing a row filters the timeline.

import { button, byId, element } from "./dom";
import { count, plural } from "./format";
import type { Row, Table } from "./groups";
import { isMove } from "./model";
import type { State } from "./state";

const MOST_ROWS = 200;

/** Filters by a row and shows all its events, or drops the filter if it was that row's. */
export function choose(state: State, row: Row) {
  if (state.filter?.key === row.key) return state.setFilter();
  state.setFilter(row);
  const [first, last] = [state.shown[0], state.shown.at(-1)!];
  state.select(state.shown.find((item) => !isMove(item)) ?? first);
  if (first === last || (first.visit && first.visit === last.visit)) state.focus();
  else state.frame(first.visit?.out.begin ?? first.time, last.visit?.back?.end ?? last.time, 0.05);
}

export function tables(state: State) {
  const [tabs, holder, search] = [byId("tabs"), byId("table"), byId<HTMLInputElement>("search")];
  let [current, filter] = [0, state.filter?.key];

  const line = (table: Table, row: Row) => {
    const chooser = Object.assign(element("button", "", row.cells[0]), { value: row.key });
    chooser.ariaPressed = String(row.key === filter);
    const cells = row.cells.map((cell, at) =>
      element("td", at < table.words.length ? "" : "number", at ? cell : chooser),
    );
    return Object.assign(element("tr", "", ...cells), { onclick: () => choose(state, row) });
  };

  const show = () => {
    const [table, wanted] = [state.tables[current], search.value.toLowerCase()];
    const focused = (document.activeElement as HTMLButtonElement | null)?.value;
    tabs.replaceChildren(
      ...state.tables.map(({ name, rows }, index) => {
        const tab = button(name, () => ((current = index), show()));
        tab.append(" ", element("span", "faint", count(rows.length)));
        return Object.assign(tab, { value: name, ariaPressed: String(index === current) });
      }),
    );
    const rows = table.rows.filter((row) => row.cells.some((cell) => cell.toLowerCase().includes(wanted)));
    const titles = [
      ...table.words.map((name) => element("th", "", name)),
      ...table.numbers.map((name) => element("th", "number", name)),
    ];
    const body = element("tbody", "", ...rows.slice(0, MOST_ROWS).map((row) => line(table, row)));
    const more =
      rows.length > MOST_ROWS ? `Search to find any of ${plural(rows.length - MOST_ROWS, "more row")}.` : "";
    holder.replaceChildren(
      ...(table.rows.length
        ? [element("table", "", element("thead", "", element("tr", "", ...titles)), body)]
        : []),
      ...[more, table.remark].filter(Boolean).map((remark) => element("p", "faint", remark)),
    );
    if (focused && document.activeElement === document.body) {
      [tabs, holder]
        .flatMap((part) => [...part.querySelectorAll("button")])
        .find(({ value }) => value === focused)
        ?.focus({ preventScroll: true });
    }
  };

  search.oninput = show;
  state.on(["filter"], () => {
    if (state.filter && state.filter.key !== filter)
      current = state.tables.findIndex(({ rows }) => rows.includes(state.filter!));
    filter = state.filter?.key;
    show();
  });
}
