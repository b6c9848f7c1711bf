// Adds up what each secret has labelled, over all processes.

import { group } from "d3-array";
import type { Sample } from "./batch";
import type { Labelled, Process } from "./model";

export class Census {
  /** Differences, in no order. */
  private changes: Sample[] = [];
  private held = new Map<Process, Map<string, Sample>>();

  /** One program's counts. Those of the program before it end at `start`, and its own at `end`. */
  add(process: Process, samples: Sample[], start: number, end?: number) {
    this.forget(process, start);
    const held = new Map<string, Sample>();
    for (const sample of samples.sort((a, b) => a.time - b.time)) {
      const { bytes, pages } = held.get(sample.secret) ?? { bytes: 0, pages: 0 };
      this.changes.push({ ...sample, bytes: sample.bytes - bytes, pages: sample.pages - pages });
      held.set(sample.secret, sample);
    }
    this.held.set(process, held);
    if (end !== undefined) this.forget(process, end);
  }

  private forget(process: Process, time: number) {
    for (const { secret, bytes, pages, time: last } of this.held.get(process)?.values() ?? []) {
      this.changes.push({ time: Math.max(time, last), secret, bytes: -bytes, pages: -pages });
    }
    this.held.delete(process);
  }

  totals(): Map<string, Labelled> {
    const totals = new Map<string, Labelled>();
    this.changes.sort((a, b) => a.time - b.time);
    for (const [secret, changes] of group(this.changes, (change) => change.secret)) {
      let [bytes, pages] = [0, 0];
      totals.set(secret, {
        times: changes.map((change) => change.time),
        bytes: changes.map((change) => (bytes += change.bytes)),
        pages: changes.map((change) => (pages += change.pages)),
      });
    }
    return totals;
  }
}
