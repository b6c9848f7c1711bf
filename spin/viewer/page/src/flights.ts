// Lays out one lane's call visits: a bar for each, stacked where several are in flight together.

import type { Call } from "./model";

/** In pixels. */
const THICKEST = 14;

/** One call, or several that run together at this scale, of which `call` is the slowest. */
export interface Bar {
  call: Call;
  left: number;
  right: number;
  top: number;
  height: number;
}

export class Flights {
  bars: Bar[] = [];
  private pitch: number;

  /** `calls` are in order of time, and `x` gives the place of a time. The bars hang from `top`. */
  constructor(
    calls: Call[],
    [begin, end]: [number, number],
    private x: (time: number) => number,
    private top: number,
    private room: number,
  ) {
    const inView = calls.filter((call) => call.end >= begin && call.begin <= end);
    this.pitch = Math.min(THICKEST, room / inView.reduce((most, call) => Math.max(most, call.slot + 1), 1));
    // For each row of pixels, its latest bar. Failures have rows of their own, and are drawn over the rest.
    const [latest, failures]: Bar[][] = [[], []];
    for (const call of inView) {
      const bar = this.place(call);
      const row = 2 * (bar.top - top) + Number(call.failure !== undefined);
      const before = latest[row];
      const isNarrow = before && Math.min(bar.right - bar.left, before.right - before.left) < 3;
      if (before && bar.left < before.right + (isNarrow ? 1 : 0)) {
        before.right = Math.max(before.right, bar.right);
        if (call.end - call.begin > before.call.end - before.call.begin) before.call = call;
      } else (row % 2 ? failures : this.bars).push((latest[row] = bar));
    }
    this.bars = this.bars.concat(failures);
  }

  place(call: Call): Bar {
    const [{ pitch, room }, left] = [this, this.x(call.begin)];
    const height = Math.max(1, Math.floor(pitch) - Number(pitch >= 3));
    const top = this.top + Math.min(Math.floor(call.slot * pitch), room - height);
    return { call, left, right: Math.max(this.x(call.end), left + 1.5), top, height };
  }
}
