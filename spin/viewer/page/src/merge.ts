// Builds one model from the traces of any number of hosts.

import { group, max } from "d3-array";
import type { Copy, Half, Sample, Traces } from "./batch";
import { calls } from "./calls";
import { during, isHome, type Sighting, sightings, starts } from "./clocks";
import { Coverage } from "./coverage";
import { failure } from "./failures";
import { Census } from "./labelled";
import { ACTIVITIES } from "./model";
import type { Call, Item, Lane, Model, Move, Process, ProcessVisit, Program, Visit } from "./model";

export function merge({ sources, copies }: Traces): Model {
  const merger = new Merger(starts(copies));
  for (const same of group(copies, (copy) => copy.process).values()) {
    merger.add(
      same.find(isHome),
      same.filter((copy) => !isHome(copy)),
    );
  }
  const { processes, items, visits, census } = merger;
  const staysHome = (process: Process) => Number(process.lanes.length === 1);
  processes.sort((a, b) => staysHome(a) - staysHome(b) || a.lanes[0].begin - b.lanes[0].begin);
  const lanes = processes.flatMap((process) => process.lanes);
  lanes.forEach((lane, row) => (lane.row = row));
  items.sort((a, b) => a.time - b.time);
  const end = Math.max(max(lanes, (lane) => lane.end) ?? 0, 1000);
  return { sources, processes, lanes, items, visits, labelled: census.totals(), end };
}

class Merger {
  processes: Process[] = [];
  items: Item[] = [];
  visits: Visit[] = [];
  census = new Census();
  /** By source and pid. */
  private latest = new Map<string, Process>();

  constructor(private starts: Map<Copy, number>) {}

  /** Adds what one program did in one process. */
  add(home: Copy | undefined, twins: Copy[]) {
    const copy = home ?? twins[0];
    const program = {
      id: copy.process,
      name: copy.program.split("/").at(-1)!,
      begin: this.starts.get(copy)!,
    };
    const process = this.process(copy, program);
    const { all, byTwin } = sightings(home, twins, this.starts);
    const visits = new Map(all.map((sighting) => [sighting, this.visit(process, program, sighting)]));
    const ordered = [...visits.values()].sort((a, b) => a.out.time - b.out.time);
    all.forEach((sighting, at) => {
      if (!home || !sighting.out || sighting.back) return;
      const visit = visits.get(sighting)!;
      const failed = failure(home, visit, all[at + 1]?.out && visits.get(all[at + 1]));
      const ending = failed && { end: failed.time, failure: failed.reason, returned: undefined };
      Object.assign(visit, { isFinished: !!failed }, ending);
    });
    ordered.forEach((visit) => this.record(process, visit));

    const samples: Sample[] = [];
    const failed = ordered.filter((visit) => visit.failure !== undefined);
    if (home) {
      this.copy(home, process.lanes[0], samples, (time) => program.begin + time, failed);
      this.marksAtHome(home, process, program, ordered, this.calls(home, process, program));
    }
    for (const [twin, own] of byTwin) {
      if (!own.length) continue;
      const [lane, at] = [laneOf(process, twin.domain), (time: number) => during(own, time) ?? own[0]];
      this.copy(twin, lane, samples, (time) => time + at(time).shift);
      for (const note of twin.notes) {
        const sighting = at(note.time);
        const [time, visit] = [note.time + sighting.shift, visits.get(sighting)];
        this.items.push({ kind: "mark", note, program, lane, time, visit });
      }
    }
    for (const { to, out, back, end } of failed) {
      // As much as the owner's trace accounts for is shown as what it was.
      const ran = to.activities.native.between(out.end, end) + to.activities.tracked.between(out.end, end);
      to.activities.failed.add(back?.end ?? out.end + ran, end);
      reach(to, end);
    }
    this.census.add(
      process,
      samples,
      program.begin,
      home && !process.isUnfinished ? process.lanes[0].end : undefined,
    );
  }

  /** A start with no parent, in a pid that has not ended, is an `execve`. */
  private process(copy: Copy, program: Program): Process {
    const [key, seenAtHome] = [`${copy.source} ${copy.pid}`, isHome(copy)];
    let process = this.latest.get(key);
    if (!process?.isUnfinished || !seenAtHome || copy.parent) {
      const [{ pid }, way] = [copy, new Coverage()];
      process = { programs: [], pid, lanes: [], visits: [], way, seenAtHome, isUnfinished: seenAtHome };
      this.latest.set(key, process);
      this.processes.push(process);
    }
    process.programs.push(program);
    reach(laneOf(process, copy.home), program.begin);
    return process;
  }

  /** The `run` line after a failed visit includes the wait for it, which is taken out here. */
  private copy(
    copy: Copy,
    lane: Lane,
    samples: Sample[],
    place: (time: number) => number,
    failed: ProcessVisit[] = [],
  ) {
    let passed = 0;
    for (const { time, length, tracked } of copy.runs) {
      const end = place(time);
      while (failed[passed]?.out.time < end) passed++;
      const begin = Math.max(end - length, failed[passed - 1]?.end ?? -Infinity);
      const share = length && tracked / length;
      lane.activities.tracked.add(begin, end, (end - begin) * share);
      lane.activities.native.add(begin, end, (end - begin) * (1 - share));
      reach(lane, end);
    }
    for (const note of copy.notes) reach(lane, place(note.time));
    for (const sample of copy.samples) samples.push({ ...sample, time: place(sample.time) });
  }

  private calls(home: Copy, process: Process, program: Program): Call[] {
    const from = process.lanes[0];
    for (const { time, reply } of home.requests) reach(from, program.begin + (reply?.time ?? time));
    const all = calls(home.requests, program, from, (peer) => laneOf(process, peer, true), from.end);
    for (const call of all) {
      reach(call.to, call.begin);
      reach(call.to, call.end);
      this.items.push(call);
      this.visits.push(call);
    }
    return all;
  }

  /** Home also tells of what happened abroad, which is left to the twin if its trace is here. */
  private marksAtHome(home: Copy, process: Process, program: Program, visits: ProcessVisit[], calls: Call[]) {
    const returns = new Map(visits.map((visit) => [visit.back?.half.epoch, visit]));
    const failures = new Map(visits.filter((visit) => visit.failure).map((visit) => [visit.end, visit]));
    for (const note of home.notes) {
      const abroad = note.epoch === undefined ? undefined : returns.get(note.epoch);
      if (note.what[0] === "exit" || note.what[0] === "stop") process.isUnfinished = false;
      if (note.what[0] === "exit" || abroad?.seenAbroad) continue;
      const [lane, time] = abroad
        ? [abroad.to, abroad.back!.begin]
        : [process.lanes[0], program.begin + note.time];
      const visit = abroad ?? (note.call === undefined ? failures.get(time) : calls[note.call]);
      this.items.push({ kind: "mark", note, program, lane, time, visit });
    }
  }

  private visit(process: Process, program: Program, sighting: Sighting): ProcessVisit {
    const [{ out, back, in: arrival, away, isFirst, shift }, start] = [sighting, program.begin];
    const { what, bytes } = (out ?? arrival)!;
    const [home, twin] = [process.lanes[0], laneOf(process, what[1])];
    const visit = {
      kind: "process",
      program,
      number: sighting.number,
      from: home,
      to: twin,
      cause: what[2],
      isFinished: !!(back ?? away),
      seenAtHome: !!out,
      seenAbroad: !!arrival,
      sent: bytes,
      returned: (back ?? away)?.bytes,
      planting: out?.planting ?? 0,
    } as ProcessVisit;
    const move = (
      from: Lane,
      to: Lane,
      time: number,
      received: number,
      sender?: Half,
      receiver?: Half,
    ): Move => {
      const begin = time - (sender?.departing ?? 0) - (sender?.planting ?? 0);
      const end = received + (receiver?.arriving ?? 0);
      const [half, otherHalf] = (to === home ? [receiver, sender] : [sender, receiver]).filter(
        (half) => !!half,
      );
      return {
        kind: "move",
        visit,
        half,
        otherHalf,
        from,
        to,
        isFirst: isFirst && from === home,
        begin,
        time,
        received,
        end,
      };
    };
    // Without the twin's trace, all that is known is how long it had the process.
    const way = out && back ? (back.time - out.time - (back.abroad ?? 0)) / 2 : 0;
    const arrived = arrival ? arrival.time + shift : start + out!.time + way;
    visit.out = move(home, twin, out ? start + out.time : arrived, arrived, out, arrival);
    if (back || away) {
      const left = away ? away.time + shift : start + back!.time - way;
      visit.back = move(twin, home, left, back ? start + back.time : left, away, back);
      visit.abroad = visit.back.begin - visit.out.end;
    }
    [visit.begin, visit.end] = [visit.out.begin, (visit.back ?? visit.out).end];
    return visit;
  }

  private record(process: Process, visit: ProcessVisit) {
    const { out, back, planting } = visit;
    process.visits.push(visit);
    this.visits.push(visit);
    out.from.activities.planting.add(out.time - planting, out.time);
    if (back && !visit.seenAbroad) out.to.activities.abroad.add(out.end, back.begin);
    for (const move of back ? [out, back] : [out]) {
      move.from.activities.moving.add(move.begin, move.time - (move === out ? planting : 0));
      process.way.add(move.time, move.received);
      move.to.activities.moving.add(move.received, move.end);
      reach(move.from, move.time);
      reach(move.to, move.received);
      reach(move.to, move.end);
      this.items.push(move);
    }
  }
}

function laneOf(process: Process, domain: string, isForCalls = false): Lane {
  const found = process.lanes.find((lane) => lane.domain === domain && lane.isForCalls === isForCalls);
  if (found) return found;
  const activities = Object.fromEntries(
    ACTIVITIES.map((name) => [name, new Coverage()]),
  ) as Lane["activities"];
  process.lanes.push({ process, domain, isForCalls, row: 0, begin: Infinity, end: -Infinity, activities });
  return process.lanes.at(-1)!;
}

function reach(lane: Lane, time: number) {
  lane.begin = Math.min(lane.begin, time);
  lane.end = Math.max(lane.end, time);
}
