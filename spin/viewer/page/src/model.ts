// What the page shows. Times are nanoseconds on one clock, which starts with the first process.

import type { Half, Note, Source } from "./batch";
import type { Coverage } from "./coverage";

/** What a lane's bar can show. `abroad` is a visit whose owner's trace is not at hand. */
export const ACTIVITIES = ["tracked", "planting", "moving", "abroad", "native"] as const;
export type Activity = (typeof ACTIVITIES)[number];

/** A pid at home, through all the programs that it runs. */
export interface Process {
  program: string;
  pid: number;
  /** Home's is the first. */
  lanes: Lane[];
  visits: Visit[];
  /** Its deltas on the way. */
  way: Coverage;
  /** Home's trace has its start and not its end. */
  isUnfinished: boolean;
}

export interface Lane {
  process: Process;
  domain: string;
  row: number;
  begin: number;
  end: number;
  activities: Record<Activity, Coverage>;
}

/** A move takes from `begin` to `end`, and its delta is on the way from `time` to `received`. */
export interface Move {
  visit: Visit;
  half: Half;
  from: Lane;
  to: Lane;
  isFirst: boolean;
  begin: number;
  time: number;
  received: number;
  end: number;
}

export interface Visit {
  out: Move;
  back?: Move;
  planting: number;
  /** Whose traces have it. */
  seenAtHome: boolean;
  seenAbroad: boolean;
}

/** A release, a refusal, a stop or a failed visit. */
export interface Mark {
  note: Note;
  lane: Lane;
  time: number;
  visit?: Visit;
}

export type Item = Move | Mark;
export const isMove = (item: Item): item is Move => "half" in item;

/** From each of `times` on, the total over all processes. */
export interface Labelled {
  times: number[];
  bytes: number[];
  pages: number[];
}

export interface Model {
  sources: Source[];
  processes: Process[];
  lanes: Lane[];
  /** In order of time. */
  items: Item[];
  labelled: Map<string, Labelled>;
  end: number;
}
