// What the page shows. Times are nanoseconds on one clock, which starts with the first process.

import type { Half, Note, Request, Source } from "./batch";
import type { Coverage } from "./coverage";

/** What a lane's bar can show. `abroad` is a visit whose owner's trace is not at hand. */
export const ACTIVITIES = ["failed", "tracked", "planting", "moving", "abroad", "native"] as const;
export type Activity = (typeof ACTIVITIES)[number];

/** What a process runs from one `execve` to the next. */
export interface Program {
  /** The trace's `process`. */
  id: string;
  name: string;
  begin: number;
}

/** A pid at home, through all the programs that it runs. */
export interface Process {
  programs: Program[];
  pid: number;
  /** Home's is the first. */
  lanes: Lane[];
  /** Its process visits, in order of time. */
  visits: ProcessVisit[];
  /** Its deltas on the way. */
  way: Coverage;
  /** Home's trace has it. */
  seenAtHome: boolean;
  /** Home's trace has its start and not its end. */
  isUnfinished: boolean;
}

/** A process in one domain, or else its calls to that domain. */
export interface Lane {
  process: Process;
  domain: string;
  isForCalls: boolean;
  row: number;
  begin: number;
  end: number;
  activities: Record<Activity, Coverage>;
}

/** What both kinds of visit have. */
interface AnyVisit {
  program: Program;
  /** Tells it from the program's other visits of its kind. */
  number: number;
  from: Lane;
  to: Lane;
  cause: string;
  begin: number;
  /** For a visit that is not finished, the latest time at which it is known to have been under way. */
  end: number;
  isFinished: boolean;
  /** Without home's trace, `begin` and `end` span only the twin's part. */
  seenAtHome: boolean;
  /** Bytes, each way. */
  sent: number;
  returned?: number;
  /** How long the owner worked. */
  abroad?: number;
  /** Why it failed, if it did. */
  failure?: string;
}

export interface ProcessVisit extends AnyVisit {
  kind: "process";
  out: Move;
  back?: Move;
  planting: number;
  /** The owner's trace has it. */
  seenAbroad: boolean;
}

/** A call visit is one event on the timeline, at its `time`, which is when it began. */
export interface Call extends AnyVisit {
  kind: "call";
  request: Request;
  time: number;
  /** Calls that are in flight together, from one process to one peer, have different slots. */
  slot: number;
  /** How many others of those were in flight when it began. */
  others: number;
}

export type Visit = ProcessVisit | Call;

/** A move takes from `begin` to `end`, and its delta is on the way from `time` to `received`. */
export interface Move {
  kind: "move";
  visit: ProcessVisit;
  /** Home's account of it if there is one, and else the twin's. */
  half: Half;
  /** The twin's account, if there are both. */
  otherHalf?: Half;
  from: Lane;
  to: Lane;
  isFirst: boolean;
  begin: number;
  time: number;
  received: number;
  end: number;
}

/** A release, a refusal, a stop or a call that failed for want of a peer. */
export interface Mark {
  kind: "mark";
  note: Note;
  program: Program;
  lane: Lane;
  time: number;
  visit?: Visit;
}

export type Item = Move | Mark | Call;
export const isMove = (item: Item): item is Move => item.kind === "move";
export const isMark = (item: Item): item is Mark => item.kind === "mark";
export const isRelease = (mark: Mark) => mark.note.what[0] === "release";
export const visitOf = (item?: Item): Visit | undefined => (item?.kind === "call" ? item : item?.visit);

export function itemsOf(visit: Visit): Item[] {
  return visit.kind === "call" ? [visit] : visit.back ? [visit.out, visit.back] : [visit.out];
}

/** What it was made from, which stays the same from one model to the next. */
export const origin = (item: Item) => (isMove(item) ? item.half : isMark(item) ? item.note : item.request);

/** From each of `times` on, the total over all processes. */
export interface Labelled {
  times: number[];
  bytes: number[];
  pages: number[];
}

export interface Model {
  sources: Source[];
  /** Those that visit come first. */
  processes: Process[];
  lanes: Lane[];
  /** In order of time. */
  items: Item[];
  /** Of both kinds, in no order. */
  visits: Visit[];
  labelled: Map<string, Labelled>;
  end: number;
}
