// Process visits that never came back. No line marks their end, so it is the next thing that home did.

import { bisector } from "d3-array";
import type { Copy } from "./batch";
import type { ProcessVisit } from "./model";

const byTime = bisector((event: { time: number }) => event.time);

/** When a visit was given up, and why. Gives nothing if home may still be waiting. */
export function failure(home: Copy, visit: ProcessVisit, next?: ProcessVisit) {
  const start = visit.program.begin;
  const [sent, limit] = [visit.out.half.time, next ? next.begin - start : Infinity];
  const ending = home.notes[byTime.right(home.notes, sent)];
  const note = ending && ending.time <= limit && ending.what[0] !== "release" ? ending : undefined;
  const time = Math.min(
    limit,
    note?.time ?? Infinity,
    home.runs[byTime.right(home.runs, sent)]?.time ?? Infinity,
  );
  if (time === Infinity) return undefined;
  const unsaid = next?.cause === visit.cause ? "it was lost, and tried again" : "home gave it up";
  return { time: start + time, reason: note?.what[3] || unsaid };
}
