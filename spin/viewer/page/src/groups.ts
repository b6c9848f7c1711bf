// The tables in which a row stands for events that are alike: causes, releases, refusals and ping-pong.

import { group, greatest, sum } from "d3-array";
import { count, duration, size } from "./format";
import { type Call, isMark, isMove, isRelease, type Item, itemsOf, type Mark, type Move } from "./model";
import type { Rally } from "./pingpong";
import { type Column, inOrder, numbers, type Table, words } from "./table";

interface Group<T> {
  key: string;
  words: string[];
  all: T[];
}

export const route = (item: Move | Call) =>
  `${item.from.domain} ${isMove(item) ? "→" : "⇄"} ${item.to.domain}`;
export const cause = (item: Move | Call) => (isMove(item) ? item.half.what[2] : item.cause);

/** The time that it took, less the owner's work. A call that brought no result counts as none. */
const cost = (item: Move | Call) =>
  isMove(item)
    ? item.end - item.begin
    : item.isFinished && item.failure === undefined
      ? item.end - item.begin - (item.abroad ?? 0)
      : 0;
const withVisits = (items: Item[]) =>
  inOrder(items.flatMap((item) => [item, ...(isMark(item) && item.visit ? itemsOf(item.visit) : [])]));

/** Groups by phrase first, which compares no strings, and then by the words that matter. */
function alike<T, P>(items: T[], phrase: (item: T) => P, words: (item: T) => string[]): Group<T>[] {
  const merged = group(group(items, phrase).values(), (same) => JSON.stringify(words(same[0])));
  return Array.from(merged, ([key, lists]) => ({ key, words: words(lists[0][0]), all: lists.flat() }));
}

const key = (row: Group<unknown>) => row.key;
const named = <T>(...names: string[]) =>
  names.map((name, at) => words<Group<T>>(name, (row) => row.words[at]));
const times = <T>() => numbers<Group<T>>("Times", (row) => row.all.length, count);

/** A column of sums, each of which is worked out once. */
function total<T>(name: string, part: (item: T) => number, format: (sum: number) => string) {
  const sums = new Map<Group<T>, number>();
  const value = (row: Group<T>) => sums.get(row) ?? sums.set(row, sum(row.all, part)).get(row);
  return numbers(name, value, format) as Column<Group<T>>;
}

export function causes(items: Item[]): Table<Group<Move | Call>> {
  const rows = alike(
    items.filter((item) => !isMark(item)) as (Move | Call)[],
    (item) => (isMove(item) ? item.half.what : item.request.what),
    (item) => [route(item), cause(item)],
  );
  return {
    name: "Causes",
    columns: [
      ...named<Move | Call>("Route", "Cause"),
      times(),
      total("Sent", (item) => (isMove(item) ? item.half.bytes : item.sent), size),
      { ...total("Moving", cost, duration), term: "cost" },
    ],
    rows,
    order: "Moving",
    key,
    filter: ({ words, all }) => ({ label: words[1], items: inOrder(all) }),
    remark: rows.length ? "" : "No process moved, and no call went to a peer.",
  };
}

export function releases(items: Item[]): Table<Group<Mark>> {
  const rows = alike(
    items.filter(isMark).filter(isRelease),
    (mark) => mark.note.what,
    ({ note }) => [note.what[2], note.what[1]],
  );
  return {
    name: "Releases",
    columns: [
      ...named<Mark>("Function", "Computed from"),
      times(),
      { ...total<Mark>("Released", (mark) => mark.note.bytes, size), term: "release" },
    ],
    rows,
    order: "Times",
    key,
    filter: ({ words, all }) => ({ label: `releases by ${words[0]}`, items: withVisits(all) }),
    remark: rows.length ? "" : "Nothing was released.",
  };
}

export function headline({ note: { what } }: Mark) {
  const [event, subject] = what;
  if (event === "release") return `Release from ${subject}`;
  return event === "refuse"
    ? `Refused ${subject}`
    : event === "fault"
      ? `Visit to ${subject} failed`
      : "Stopped";
}

export function refusals(items: Item[]): Table<Group<Item>> {
  const marks = items.filter(isMark).filter((mark) => !isRelease(mark));
  // A visit that failed is listed itself, unless a mark tells of it.
  const told = new Set(marks.map((mark) => mark.visit));
  const untold = items.filter((item) => {
    const visit =
      item.kind === "call" ? item : isMove(item) && item === item.visit.out ? item.visit : undefined;
    return visit?.failure !== undefined && !told.has(visit);
  });
  const words = (item: Item) =>
    isMark(item)
      ? [headline(item), ...item.note.what.slice(2)]
      : isMove(item)
        ? [`Visit to ${item.to.domain} failed`, item.half.what[4], item.visit.failure!]
        : [`Call to ${item.to.domain} failed`, item.request.what[2], item.failure!];
  const rows = alike([...marks, ...untold], (item) => (isMark(item) ? item.note.what : item), words);
  return {
    name: "Refusals",
    columns: [...named<Item>("What", "In", "Why"), times()],
    rows,
    order: "Times",
    key,
    filter: ({ words, all }) => ({ label: words[0], items: withVisits(all) }),
    remark: rows.length ? "" : "Nothing was refused, and nothing failed.",
  };
}

export function pingPong(rallies: Rally[]): Table<Group<Rally>> {
  const commonest = (moves: Move[]) => greatest(group(moves, cause), ([, same]) => same.length)![0];
  const words = ({ visits }: Rally) => [
    [visits[0].from.domain, [...new Set(visits.map((visit) => visit.to.domain))].sort().join(", ")].join(
      " ⇄ ",
    ),
    commonest(visits.map((visit) => visit.out)),
    commonest(visits.map((visit) => visit.back!)),
  ];
  const moving = ({ visits }: Rally) =>
    sum(visits, ({ out, back, planting }) => cost(out) + cost(back!) - planting);
  const rows = alike(rallies, (rally) => rally, words);
  rows.sort((a, b) => sum(b.all, moving) - sum(a.all, moving));
  return {
    name: "Ping-pong",
    columns: [
      ...named<Rally>("Between", "Leaves for", "Returns for"),
      total("Visits", (rally) => rally.visits.length, count),
      total("Moving", moving, duration),
    ],
    rows,
    order: "Moving",
    key,
    filter: ({ words, all }) => ({
      label: `ping-pong, ${words[0]}`,
      items: inOrder(all.flatMap((rally) => rally.visits.flatMap(itemsOf))),
    }),
    remark: rows.length
      ? "Here a process spent longer in moving than in running. It may help to give both resources one owner, to use `access: forward`, or to release a result so that it is computed in one visit."
      : "No process spent longer in moving than in running, over four visits in a row.",
  };
}
