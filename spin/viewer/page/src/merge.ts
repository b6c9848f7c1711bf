// Builds one model from the traces of any number of hosts.

import { group, max } from "d3-array";
import type { Copy, Half, Sample, Traces } from "./batch";
import { during, isHome, type Sighting, sightings, starts } from "./clocks";
import { Coverage } from "./coverage";
import { Census } from "./labelled";
import { ACTIVITIES, type Item, type Lane, type Model, type Move, type Process, type Visit } from "./model";

export function merge({ sources, copies }: Traces): Model {
  const merger = new Merger(starts(copies));
  for (const same of group(copies, (copy) => copy.process).values()) {
    merger.add(
      same.find(isHome),
      same.filter((copy) => !isHome(copy)),
    );
  }
  const { processes, items, census } = merger;
  processes.sort((a, b) => a.lanes[0].begin - b.lanes[0].begin);
  const lanes = processes.flatMap((process) => process.lanes);
  lanes.forEach((lane, row) => (lane.row = row));
  items.sort((a, b) => a.time - b.time);
  const end = Math.max(max(lanes, (lane) => lane.end) ?? 0, 1000);
  return { sources, processes, lanes, items, labelled: census.totals(), end };
}

class Merger {
  processes: Process[] = [];
  items: Item[] = [];
  census = new Census();
  /** By source and pid. */
  private latest = new Map<string, Process>();

  constructor(private starts: Map<Copy, number>) {}

  /** Adds what one program did in one process. */
  add(home: Copy | undefined, twins: Copy[]) {
    const start = this.starts.get(home ?? twins[0])!;
    const process = this.process(home ?? twins[0], start);
    const { all, byTwin } = sightings(home, twins, this.starts);
    const visits = new Map(all.map((sighting) => [sighting, this.visit(process, sighting, start)]));
    const ordered = [...visits.values()].sort((a, b) => a.out.time - b.out.time);
    ordered.forEach((visit) => this.record(process, visit));

    const samples: Sample[] = [];
    if (home) {
      const returns = new Map(ordered.map((visit) => [visit.back?.half.epoch, visit]));
      this.copy(home, process.lanes[0], samples, (time) => start + time);
      for (const note of home.notes) {
        const visit = note.epoch === undefined ? undefined : returns.get(note.epoch);
        if (note.what[0] === "exit" || note.what[0] === "stop") process.isUnfinished = false;
        if (note.what[0] === "exit" || visit?.seenAbroad) continue;
        const [lane, time] = visit
          ? [visit.out.to, visit.back!.begin]
          : [process.lanes[0], start + note.time];
        this.items.push({ note, lane, time, visit });
      }
    }
    for (const [twin, own] of byTwin) {
      if (!own.length) continue;
      const [lane, at] = [laneOf(process, twin.domain), (time: number) => during(own, time) ?? own[0]];
      this.copy(twin, lane, samples, (time) => time + at(time).shift);
      for (const note of twin.notes) {
        const sighting = at(note.time);
        this.items.push({ note, lane, time: note.time + sighting.shift, visit: visits.get(sighting) });
      }
    }
    this.census.add(
      process,
      samples,
      start,
      home && !process.isUnfinished ? process.lanes[0].end : undefined,
    );
  }

  /** A start with no parent, in a pid that has not ended, is an `execve`. */
  private process(copy: Copy, start: number): Process {
    const [key, program] = [`${copy.source} ${copy.pid}`, copy.program.split("/").at(-1)!];
    const earlier = this.latest.get(key);
    if (earlier?.isUnfinished && isHome(copy) && !copy.parent) return Object.assign(earlier, { program });
    const { pid } = copy;
    const process: Process = {
      program,
      pid,
      lanes: [],
      visits: [],
      way: new Coverage(),
      isUnfinished: isHome(copy),
    };
    reach(laneOf(process, copy.home), start);
    this.latest.set(key, process);
    this.processes.push(process);
    return process;
  }

  private copy(copy: Copy, lane: Lane, samples: Sample[], place: (time: number) => number) {
    for (const { time, length, tracked } of copy.runs) {
      const end = place(time);
      lane.activities.tracked.add(end - length, end, tracked);
      lane.activities.native.add(end - length, end, length - tracked);
      reach(lane, end);
    }
    for (const note of copy.notes) reach(lane, place(note.time));
    for (const sample of copy.samples) samples.push({ ...sample, time: place(sample.time) });
  }

  private visit(process: Process, sighting: Sighting, start: number): Visit {
    const { out, back, in: arrival, away, isFirst, shift } = sighting;
    const [home, twin] = [process.lanes[0], laneOf(process, (out ?? arrival)!.what[1])];
    const visit = { planting: out?.planting ?? 0, seenAtHome: !!out, seenAbroad: !!arrival } as Visit;
    const move = (
      from: Lane,
      to: Lane,
      time: number,
      received: number,
      sender?: Half,
      receiver?: Half,
    ): Move => {
      const begin = time - (sender?.departing ?? 0) - (sender?.planting ?? 0);
      const [half, end] = [
        (to === home ? (receiver ?? sender) : (sender ?? receiver))!,
        received + (receiver?.arriving ?? 0),
      ];
      return { visit, half, from, to, isFirst: isFirst && from === home, begin, time, received, end };
    };
    // Without the twin's trace, all that is known is how long it had the process.
    const way = out && back ? (back.time - out.time - (back.abroad ?? 0)) / 2 : 0;
    const arrived = arrival ? arrival.time + shift : start + out!.time + way;
    visit.out = move(home, twin, out ? start + out.time : arrived, arrived, out, arrival);
    if (back || away) {
      const left = away ? away.time + shift : start + back!.time - way;
      visit.back = move(twin, home, left, back ? start + back.time : left, away, back);
    }
    return visit;
  }

  private record(process: Process, visit: Visit) {
    const { out, back, planting } = visit;
    process.visits.push(visit);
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

function laneOf(process: Process, domain: string): Lane {
  const found = process.lanes.find((lane) => lane.domain === domain);
  if (found) return found;
  const activities = Object.fromEntries(
    ACTIVITIES.map((name) => [name, new Coverage()]),
  ) as Lane["activities"];
  process.lanes.push({ process, domain, row: 0, begin: Infinity, end: -Infinity, activities });
  return process.lanes.at(-1)!;
}

function reach(lane: Lane, time: number) {
  lane.begin = Math.min(lane.begin, time);
  lane.end = Math.max(lane.end, time);
}
