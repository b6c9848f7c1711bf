// Puts every copy's times on one clock.
//
// Homes are placed by their wall clocks. A twin's clock is set afresh for each visit that home's trace also
// has, as NTP would, by taking the ways out and back to be equally long.

import { bisector, min } from "d3-array";
import type { Copy, Half } from "./batch";

/** A visit, as far as the traces have it: home's move out and back, and the twin's move in and away. */
export interface Sighting {
  /** Its place among the program's visits. */
  number: number;
  out?: Half;
  back?: Half;
  in?: Half;
  away?: Half;
  isFirst: boolean;
  /** What to add to the twin's times. */
  shift: number;
}

export const isHome = (copy: Copy) => copy.domain === copy.home;

/** When each copy started. One file's homes share a monotonic clock, which is steadier than the wall's. */
export function starts(copies: Copy[]): Map<Copy, number> {
  const [origin, firsts] = [min(copies, (copy) => copy.wall)!, new Map<number, Copy>()];
  const seconds = copies.map((copy) => {
    if (!isHome(copy)) return copy.wall - origin;
    const first = firsts.get(copy.source) ?? copy;
    firsts.set(copy.source, first);
    return first.wall - origin + (copy.time - first.time);
  });
  // A twin whose home is here is placed by it, so its own wall clock may be anything.
  const homes = new Set(copies.filter(isHome).map((copy) => copy.process));
  const zero = min(seconds, (time, at) =>
    isHome(copies[at]) || !homes.has(copies[at].process) ? time : null,
  )!;
  return new Map(copies.map((copy, at) => [copy, (seconds[at] - zero) * 1e9]));
}

/** Pairs what home saw of one process's visits with what its twins saw, by the moves' epochs. */
export function sightings(home: Copy | undefined, twins: Copy[], starts: Map<Copy, number>) {
  const [all, byEpoch]: [Sighting[], Map<number, Sighting>] = [[], new Map()];
  const start = home ? starts.get(home)! : 0;
  for (const half of home?.halves ?? []) {
    if (half.departing !== undefined) {
      all.push({ number: all.length, out: half, isFirst: half.planting !== undefined, shift: 0 });
      byEpoch.set(half.epoch, all.at(-1)!);
    } else if (all.length) all.at(-1)!.back = half;
  }
  const byTwin = new Map<Copy, Sighting[]>();
  for (const twin of twins) {
    const own: Sighting[] = [];
    for (const half of twin.halves) {
      if (half.departing === undefined) {
        if (!byEpoch.has(half.epoch))
          byEpoch.set(half.epoch, all[all.push({ number: all.length, isFirst: !own.length, shift: 0 }) - 1]);
        own.push(Object.assign(byEpoch.get(half.epoch)!, { in: half }));
      } else if (own.length) own.at(-1)!.away = half;
    }
    let shift = starts.get(twin)!;
    for (const sighting of own) {
      const { out, back, away } = sighting;
      if (out) shift = start + out.time - sighting.in!.time;
      if (out && back && away) shift += (back.time - out.time - (away.time - sighting.in!.time)) / 2;
      sighting.shift = shift;
    }
    byTwin.set(twin, own);
  }
  return { all, byTwin };
}

const byArrival = bisector((sighting: Sighting) => sighting.in!.time);

/** The visit that a twin was on at one of its own times. */
export function during(own: Sighting[], time: number): Sighting | undefined {
  return own[byArrival.right(own, time) - 1];
}
