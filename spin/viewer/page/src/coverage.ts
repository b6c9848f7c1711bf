import { bisectRight } from "d3-array";

/**
 * Spans of time, each filled to some amount, with running totals. Asking about any interval takes two
 * searches, so drawing costs the same for a million spans as for a hundred.
 */
export class Coverage {
  private begins: number[] = [];
  private ends: number[] = [];
  private totals = [0];

  /** Spans come in order. Whatever overlaps an earlier one is dropped. */
  add(begin: number, end: number, amount = end - begin) {
    begin = Math.max(begin, this.ends.at(-1) ?? begin);
    if (end <= begin || amount <= 0) return;
    this.begins.push(begin);
    this.ends.push(end);
    this.totals.push(this.totals.at(-1)! + Math.min(amount, end - begin));
  }

  get isEmpty() {
    return this.ends.length === 0;
  }

  between(begin: number, end: number) {
    return this.upTo(end) - this.upTo(begin);
  }

  /** Cuts an interval into equal parts, and adds the amount in each to `parts`. */
  spread(begin: number, end: number, parts: Float64Array) {
    let before = this.upTo(begin);
    if (before === this.upTo(end)) return;
    const [first, last] = [begin, end].map((time) => bisectRight(this.ends, time));
    for (let part = 0; part < parts.length; part++) {
      const after = this.upTo(begin + ((end - begin) * (part + 1)) / parts.length, first, last);
      parts[part] += after - before;
      before = after;
    }
  }

  private upTo(time: number, first?: number, last?: number) {
    const { begins, ends, totals } = this;
    const span = bisectRight(ends, time, first, last);
    if (span === ends.length || time <= begins[span]) return totals[span];
    const share = (time - begins[span]) / (ends[span] - begins[span]);
    return totals[span] + share * (totals[span + 1] - totals[span]);
  }
}
