// What each domain has received, in all. Whatever was sent counts, even if its visit then failed.

import { group, sum } from "d3-array";
import { count, plural, size } from "./format";
import { type Call, isMove, isRelease, type Item, type Mark, type Move, origin } from "./model";
import { inOrder, numbers, type Table, words } from "./table";
import type { Term } from "./terms";

export const UNTRACED =
  "A trace does not have the size of a checkpoint, nor the data of forwarded calls on a peer's files and sockets.";

/** One sort of thing that a domain has received. */
export interface Receipt {
  domain: string;
  term: Term;
  /** What follows the term, such as "to sign with tls-key". */
  about: string;
  items: Item[];
  /** Not known for checkpoints. */
  bytes?: number;
}

const SORTS: Term[] = ["checkpoint", "delta", "request", "reply", "release"];

const home = (mark: Mark) => mark.lane.process.lanes[0].domain;

export function receipts(items: Item[]): Receipt[] {
  const found = new Map<string, Receipt>();
  const add = <T extends Item>(
    items: T[],
    domain: string,
    term: Term,
    about: string,
    bytes?: (item: T) => number,
  ) => {
    if (!items.length) return;
    const key = JSON.stringify([domain, term, about]);
    const before = found.get(key);
    const total = bytes && (before?.bytes ?? 0) + sum(items, bytes);
    found.set(key, { domain, term, about, items: before?.items.concat(items) ?? items, bytes: total });
  };
  // Events with one phrase and one program's name are received alike. Grouping by phrase compares no strings.
  const name = (item: Item) =>
    isMove(item) ? item.visit.program.name : item.kind === "mark" ? home(item) : item.from.domain;
  for (const byName of group(items, (item) => origin(item).what, name).values()) {
    for (const same of byName.values()) {
      const [item] = same;
      if (isMove(item)) {
        const [moves, about] = [same as Move[], `of ${name(item)}'s memory`];
        add(
          moves.filter((move) => move.isFirst),
          item.to.domain,
          "checkpoint",
          about,
        );
        add(moves, item.to.domain, "delta", about, (move) => move.half.bytes);
      } else if (item.kind === "call") {
        const answered = (same as Call[]).filter((call) => call.isFinished && call.failure === undefined);
        add(same as Call[], item.to.domain, "request", `to ${item.cause}`, (call) => call.sent);
        add(answered, item.from.domain, "reply", `from ${item.to.domain}`, (call) => call.returned!);
      } else if (isRelease(item)) {
        add(same as Mark[], home(item), "release", `from ${item.note.what[1]}`, (mark) => mark.note.bytes);
      }
    }
  }
  const isHome = ({ term, items: [item] }: Receipt) =>
    Number(isMove(item) ? item !== item.visit.out : term !== "request");
  return [...found.values()].sort(
    (a, b) =>
      isHome(a) - isHome(b) ||
      a.domain.localeCompare(b.domain) ||
      SORTS.indexOf(a.term) - SORTS.indexOf(b.term),
  );
}

export const howMany = ({ term, items }: Receipt) =>
  plural(items.length, term, term === "reply" ? "replies" : undefined);

/** Released bytes travel within a delta or a reply, and so are not counted again. */
export function inAll(receipts: Receipt[]) {
  const bytes = sum(receipts, (receipt) => (receipt.term === "release" ? 0 : receipt.bytes));
  const checkpoints = sum(receipts, ({ term, items }) => (term === "checkpoint" ? items.length : 0));
  return size(bytes) + (checkpoints ? ` and ${plural(checkpoints, "checkpoint")}` : "");
}

export function received(rows: Receipt[]): Table<Receipt> {
  const what = ({ term, about }: Receipt) => `${term === "reply" ? "replies" : `${term}s`} ${about}`;
  const totals = Array.from(
    group(rows, (row) => row.domain),
    ([domain, own]) => `${domain}, ${inAll(own)}`,
  );
  return {
    name: "Received",
    columns: [
      words("Domain", (row) => row.domain),
      words("What", what, { term: "received" }),
      numbers("Times", (row) => row.items.length, count),
      numbers("Size", (row) => row.bytes, size),
    ],
    rows,
    order: "Domain",
    key: ({ domain, term, about }) => JSON.stringify([domain, term, about]),
    filter: (row) => ({ label: `${row.domain}: ${what(row)}`, items: inOrder(row.items) }),
    remark: rows.length
      ? `In all: ${totals.join("; ")}. ${UNTRACED}`
      : `No domain received a process or a call. ${UNTRACED}`,
  };
}
