// The tables that find a slow visit: every visit, and the percentiles for each peer.

import { group } from "d3-array";
import { count, duration, moment, size } from "./format";
import { itemsOf, type Visit } from "./model";
import { inOrder, numbers, type Table, words } from "./table";

/** A first visit includes planting, and so is not to be compared with the others. */
export const kindOf = (visit: Visit) =>
  visit.kind === "call" ? "call" : visit.out.isFirst ? "first" : "process";

/** How long it took, or at least took if the traces have only part of it. */
export const took = ({ begin, end, isFinished, seenAtHome }: Visit) =>
  `${isFinished && seenAtHome ? "" : "≥ "}${duration(end - begin)}`;

const outcome = ({ failure, isFinished }: Visit) =>
  failure !== undefined ? "failed: " : isFinished ? "" : "unfinished: ";

export function visits(rows: Visit[]): Table<Visit> {
  const isMinor = true;
  return {
    name: "Visits",
    columns: [
      words("Kind", kindOf, { term: "kind", className: (visit) => `kind ${kindOf(visit)}` }),
      words("Peer", (visit) => visit.to.domain),
      words("Cause", (visit) => outcome(visit) + visit.cause, {
        className: (visit) => (visit.failure === undefined ? "" : "bad"),
      }),
      words("Process", ({ program, from }) => `${program.name} ${from.process.pid}`, { isMinor }),
      numbers(
        "At",
        (visit) => visit.begin,
        (time) => moment(time, 1e6),
        { isMinor },
      ),
      numbers("Sent", (visit) => visit.sent, size, { isMinor }),
      numbers("Abroad", (visit) => visit.abroad, duration, { term: "abroad", isMinor }),
      numbers(
        "Took",
        (visit) => visit.end - visit.begin,
        (_, visit) => took(visit),
        { term: "took" },
      ),
    ],
    rows,
    order: "Took",
    key: ({ program, kind, number }) => `${program.id} ${kind} ${number}`,
    visit: (visit) => visit,
    remark: rows.length ? "" : "No process moved, and no call went to a peer.",
  };
}

interface Sample {
  peer: string;
  kind: string;
  seenAtHome: boolean;
  all: Visit[];
  failed: number;
  /** Sorted. */
  lengths: Float64Array;
}

export function latency(visits: Visit[]): Table<Sample> {
  const finished = visits.filter((visit) => visit.isFinished);
  const rows: Sample[] = [];
  for (const [peer, kinds] of group(
    finished,
    (visit) => visit.to.domain,
    kindOf,
    (visit) => visit.seenAtHome,
  )) {
    for (const [kind, sides] of kinds) {
      for (const [seenAtHome, all] of sides) {
        const lengths = Float64Array.from(all, (visit) => visit.end - visit.begin).sort();
        const failed = all.filter((visit) => visit.failure !== undefined).length;
        rows.push({ peer, kind, seenAtHome, all, failed, lengths });
      }
    }
  }
  /** By nearest rank, so that each is the time of a real visit. */
  const percentile = (name: string, percent: number, isMinor = false) =>
    numbers<Sample>(
      name,
      ({ lengths }) => lengths[Math.ceil((lengths.length * percent) / 100) - 1],
      (length, { seenAtHome }) => `${seenAtHome ? "" : "≥ "}${duration(length)}`,
      { term: percent < 100 ? "percentile" : "took", isMinor },
    );
  return {
    name: "Latency",
    columns: [
      words("Peer", (row) => row.peer),
      words("Kind", (row) => row.kind, { term: "kind", className: (row) => `kind ${row.kind}` }),
      numbers("Visits", (row) => row.all.length, count),
      numbers("Failed", (row) => row.failed, count, { isMinor: true }),
      percentile("p50", 50),
      percentile("p90", 90, true),
      percentile("p99", 99),
      percentile("Slowest", 100),
    ],
    rows,
    order: "Visits",
    key: ({ peer, kind, seenAtHome }) => JSON.stringify([peer, kind, seenAtHome]),
    filter: ({ peer, kind, all }) => ({
      label: `${kind} visits to ${peer}`,
      items: inOrder(all.flatMap(itemsOf)),
    }),
    remark: rows.length ? "" : "No visit has ended.",
  };
}
