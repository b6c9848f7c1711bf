// The tables' contents. Each row stands for the events that choosing it leaves on the timeline.

import { group, greatest, sum } from "d3-array";
import { count, duration, size } from "./format";
import { isMove, type Item, type Mark, type Model, type Move, type Visit } from "./model";
import type { Rally } from "./pingpong";

export interface Row {
  /** The same from one model to the next. */
  key: string;
  label: string;
  /** As many as the table has `words` and `numbers`. */
  cells: string[];
  weight: number;
  items: () => Item[];
}

export interface Table {
  name: string;
  words: string[];
  numbers: string[];
  rows: Row[];
  remark: string;
}

export const route = ({ half }: Move) => `${half.what[0]} → ${half.what[1]}`;
const cost = (move: Move) => move.end - move.begin;
const movesOf = ({ out, back }: Visit) => (back ? [out, back] : [out]);
const inOrder = (items: Item[]) => [...new Set(items)].sort((a, b) => a.time - b.time);
const withVisits = (marks: Mark[]) =>
  inOrder(marks.flatMap((mark) => [mark, ...(mark.visit ? movesOf(mark.visit) : [])]));

/** Groups by phrase first, which compares no strings, and then by the words that matter. */
function alike<T, P>(items: T[], phrase: (item: T) => P, words: (item: T) => string[]) {
  const merged = group(group(items, phrase).values(), (same) => JSON.stringify(words(same[0])));
  return Array.from(merged, ([key, lists]) => ({ key, words: words(lists[0][0]), all: lists.flat() }));
}

function causes(moves: Move[]): Table {
  const groups = alike(
    moves,
    (move) => move.half.what,
    (move) => [route(move), move.half.what[2]],
  );
  const rows = groups.map(({ key, words, all }) => {
    const weight = sum(all, cost);
    const cells = [...words, count(all.length), size(sum(all, (move) => move.half.bytes)), duration(weight)];
    return { key, label: words[1], cells, weight, items: () => inOrder(all) };
  });
  const remark = rows.length ? "" : "No process moved.";
  return { name: "Causes", words: ["Route", "Cause"], numbers: ["Moves", "Sent", "Moving"], rows, remark };
}

function releases(marks: Mark[]): Table {
  const groups = alike(
    marks,
    (mark) => mark.note.what,
    ({ note }) => [note.what[2], note.what[1]],
  );
  const rows = groups.map(({ key, words, all }) => {
    const cells = [...words, count(all.length), size(sum(all, (mark) => mark.note.bytes))];
    return { key, label: `releases by ${words[0]}`, cells, weight: all.length, items: () => withVisits(all) };
  });
  const remark = rows.length ? "" : "Nothing was released.";
  return {
    name: "Releases",
    words: ["Function", "Computed from"],
    numbers: ["Times", "Released"],
    rows,
    remark,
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

function refusals(marks: Mark[]): Table {
  const groups = alike(
    marks,
    (mark) => mark.note.what,
    (mark) => [headline(mark), ...mark.note.what.slice(2)],
  );
  const rows = groups.map(({ key, words, all }) => {
    return {
      key,
      label: words[0],
      cells: [...words, count(all.length)],
      weight: all.length,
      items: () => withVisits(all),
    };
  });
  const remark = rows.length ? "" : "Nothing was refused, and nothing failed.";
  return { name: "Refusals", words: ["What", "In", "Why"], numbers: ["Times"], rows, remark };
}

function pingPong(rallies: Rally[]): Table {
  const commonest = (moves: Move[]) => {
    const groups = group(moves, (move) => move.half.what[2]);
    return greatest(groups, ([, same]) => same.length)![0];
  };
  const words = ({ visits }: Rally) => [
    [
      visits[0].out.from.domain,
      [...new Set(visits.map((visit) => visit.out.to.domain))].sort().join(", "),
    ].join(" ⇄ "),
    commonest(visits.map((visit) => visit.out)),
    commonest(visits.map((visit) => visit.back!)),
  ];
  const rows = alike(rallies, (rally) => rally, words).map(({ key, words, all }) => {
    const moves = all.flatMap((rally) => rally.visits.flatMap(movesOf));
    const weight = sum(moves, cost) - sum(all, (rally) => sum(rally.visits, (visit) => visit.planting));
    const cells = [...words, count(moves.length / 2), duration(weight)];
    return { key, label: `ping-pong, ${words[0]}`, cells, weight, items: () => inOrder(moves) };
  });
  const remark = rows.length
    ? "Here a process spent longer in moving than in running. It may help to give both resources one owner, to use `access: forward`, or to release a result so that it is computed in one visit."
    : "No process spent longer in moving than in running, over four visits in a row.";
  return {
    name: "Ping-pong",
    words: ["Between", "Leaves for", "Returns for"],
    numbers: ["Visits", "Moving"],
    rows,
    remark,
  };
}

export function tables(model: Model, rallies: Rally[]): Table[] {
  const marks = model.items.filter((item): item is Mark => !isMove(item));
  const isRelease = (mark: Mark) => mark.note.what[0] === "release";
  const all = [
    causes(model.items.filter(isMove)),
    releases(marks.filter(isRelease)),
    refusals(marks.filter((mark) => !isRelease(mark))),
    pingPong(rallies),
  ];
  for (const table of all) table.rows.sort((a, b) => b.weight - a.weight);
  return all;
}
