// Draws the timeline. The work depends on how many pixels there are, and hardly on how many events.

import { bisector, group } from "d3-array";
import { type ScaleLinear, scaleLinear } from "d3-scale";
import { prepare } from "./dom";
import { type Bar, Flights } from "./flights";
import { moment } from "./format";
import { cause } from "./groups";
import { gutter, nameLane, write } from "./gutter";
import { ACTIVITIES, isMark, isMove, isRelease, visitOf } from "./model";
import type { Call, Item, Lane, Mark, Move } from "./model";
import { byTime, type State } from "./state";
import { colour, FONT } from "./theme";

/** In pixels. The style sheet has the right margin too. */
export const [RIGHT, AXIS, ROW] = [16, 26, 46];
const BAR = 18;
/** How close two arrows of one route, or two marks, may be drawn. */
const APART = 6;

const OUTLINES = { release: new Path2D("M0-5L5 0L0 5L-5 0z"), refusal: new Path2D("M0-5L6 5H-6z") };
const hue = (mark: Mark) => (isRelease(mark) ? "release" : "refusal");

/** Where an event was drawn. */
export interface Shape {
  item: Item;
  x1: number;
  y1: number;
  x2: number;
  y2: number;
}

/** Events that are drawn alike and in one place, in order of time. Later strands are drawn over earlier. */
export function strands(items: Item[]): Item[][] {
  const layer = (item: Item) =>
    isMove(item) ? Number(item.isFirst) : isMark(item) ? (isRelease(item) ? 2 : 3) : -1;
  const place = (item: Item) => (isMark(item) ? item.lane.row : item.from.row * 2 ** 24 + item.to.row);
  return [...group(items, layer, place)]
    .sort(([a], [b]) => a - b)
    .flatMap(([, places]) => [...places.values()]);
}

const byEnd = bisector((item: Item) => (isMove(item) ? item.received : item.time));

export class Painter {
  shapes: Shape[] = [];
  private pen: CanvasRenderingContext2D;
  private width: number;
  private height: number;
  private left = gutter.width;
  private x: ScaleLinear<number, number>;

  constructor(
    canvas: HTMLCanvasElement,
    private state: State,
    private scroll: number,
  ) {
    ({ pen: this.pen, width: this.width, height: this.height } = prepare(canvas));
    this.x = scaleLinear(state.view, [this.left, this.width - RIGHT]);
    Object.assign(this.pen, { font: FONT, textBaseline: "middle" });
  }

  paint(strands: Item[][]) {
    const { pen, state, scroll, width, height } = this;
    const lanes = state.model.lanes.slice(Math.floor(scroll / ROW), Math.ceil((scroll + height) / ROW));
    lanes.forEach((lane) => this.name(lane));
    pen.save();
    pen.beginPath();
    pen.rect(this.left, AXIS, width - this.left - RIGHT + APART, height);
    pen.clip();
    for (const tick of this.ticks()) this.box("grid", Math.round(this.x(tick)), AXIS, 1, height);
    this.backdrops();
    lanes.forEach((lane) => this.bar(lane));
    for (const lane of lanes)
      if (lane === lane.process.lanes[0] && lane.process.programs.length > 1)
        this.programs(lane, this.y(lane));
    for (const strand of strands) {
      if (strand[0].kind === "call") this.calls(strand as Call[]);
      else this.strand(strand as (Move | Mark)[]);
    }
    this.captions();
    if (state.selection && state.selection.kind !== "call") this.draw(this.place(state.selection), true);
    pen.restore();
    this.axis();
  }

  private y(lane: Lane) {
    return AXIS + (lane.row + 0.5) * ROW - this.scroll;
  }

  private box(name: string, x: number, y: number, width: number, height: number) {
    this.pen.fillStyle = colour(name);
    this.pen.fillRect(x, y, width, height);
  }

  /** Fills an interval of time, cut to the view, since a canvas is inexact far beyond its edges. */
  private band(name: string, begin: number, end: number, y: number, height: number) {
    const [left, right] = [Math.max(this.x(begin), this.left), Math.min(this.x(end), this.width - RIGHT)];
    if (left <= right) this.box(name, left, y, Math.max(right - left, 1), height);
  }

  private ticks() {
    return this.x.ticks(Math.max(2, (this.width - this.left) / 130));
  }

  private axis() {
    this.box("card", 0, 0, this.width, AXIS);
    this.box("rule", 0, AXIS - 1, this.width, 1);
    const ticks = this.ticks();
    for (const tick of ticks) {
      const x = Math.round(this.x(tick));
      this.box("rule", x, AXIS - 14, 1, 14);
      if (x < this.width - 90)
        write(this.pen, moment(tick, ticks[1] - ticks[0] || 1), "faint", x + 4, AXIS / 2 + 1, 200);
    }
  }

  private name(lane: Lane) {
    const y = this.y(lane);
    if (lane.row && lane === lane.process.lanes[0]) this.box("rule", 0, y - ROW / 2, this.width, 1);
    nameLane(this.pen, lane, y, this.state.view);
  }

  /** Marks each `execve` above the bar of a process that has any, with the name of what runs from there on. */
  private programs({ process: { programs } }: Lane, y: number) {
    programs.forEach(({ name, begin }, at) => {
      const x = Math.max(this.x(begin), this.left - 1);
      const room = Math.min(programs[at + 1] ? this.x(programs[at + 1].begin) : Infinity, this.width) - x - 8;
      if (room > -8) this.box("text", x, y - ROW / 2 + 3, 1, (ROW + BAR) / 2 - 3);
      if (room > 20) write(this.pen, name, "faint", x + 4, y - BAR / 2 - 6, room);
    });
  }

  /** Behind a process's lanes: where it ping-pongs, and the selected visit. */
  private backdrops() {
    const behind = (name: string, { process: { lanes } }: Lane, begin: number, end: number) =>
      this.band(name, begin, end, this.y(lanes[0]) - ROW / 2 + 1, lanes.length * ROW - 1);
    for (const { visits, begin, end } of this.state.rallies)
      behind("pingpong", visits[0].out.from, begin, end);
    const visit = visitOf(this.state.selection);
    if (visit) behind("chosen", visit.from, visit.begin, visit.end);
  }

  /** Each column of pixels is shared out among all that happened in it, however briefly. */
  private bar(lane: Lane) {
    const [y, columns] = [this.y(lane), Math.max(0, this.width - this.left - RIGHT)];
    if (lane.isForCalls) return;
    this.band("line", lane.begin, lane.end, y, 1);
    const amounts = ACTIVITIES.map((activity) => {
      const parts = new Float64Array(columns);
      lane.activities[activity].spread(...this.state.view, parts);
      return parts;
    });
    // A bit for each activity in a column.
    const kinds = new Uint8Array(columns);
    const least = ((this.state.view[1] - this.state.view[0]) / columns) * 1e-9;
    amounts.forEach((parts, at) =>
      parts.forEach((part, column) => (kinds[column] |= Number(part > least) << at)),
    );
    const isOne = (set: number) => set > 0 && !(set & (set - 1));
    const heights = (column: number) => {
      // A column that has only the border between two long stretches goes to the first.
      const [before, here, after] = [kinds[column - 1], kinds[column], kinds[column + 1]];
      const shown = isOne(before) && isOne(after) && here === (before | after) ? before : here;
      const shares = amounts.map((parts, at) => ((shown >> at) & 1 ? parts[column] : 0));
      const total = shares.reduce((sum, share) => sum + share);
      return shares.map((share) => (share ? Math.ceil((share / total) * BAR) : 0));
    };
    for (let from = 0, to = 1, stack = heights(0); from < columns; to++) {
      const next = to < columns ? heights(to) : [];
      if (stack.every((height, at) => height === next[at])) continue;
      let top = 0;
      stack.forEach((height, at) => {
        height = Math.min(height, BAR - top);
        if (height) this.box(ACTIVITIES[at], this.left + from, y - BAR / 2 + top, to - from, height);
        top += height;
      });
      [from, stack] = [to, next];
    }
  }

  /** Draws a lane's call visits. Where there is room, a thread ties each to the process that made it. */
  private calls(calls: Call[]) {
    const [{ pen, state }, { from, to }] = [this, calls[0]];
    const [top, home] = [Math.round(this.y(to) - ROW / 2 + 3), this.y(from) + BAR / 2];
    if (top + ROW < 0 || home > this.height) return;
    // Cut to the view, since a canvas is inexact far beyond its edges.
    const x = (time: number) => Math.max(this.left - APART, Math.min(this.x(time), this.width - RIGHT));
    const flights = new Flights(calls, state.view, x, top, ROW - 6);
    const isSparse = flights.bars.length * 4 * APART < this.width - this.left;
    const fill = (
      { call, left, right, top, height }: Bar,
      name = call.failure === undefined ? "call" : "failed",
    ) => {
      pen.fillStyle = colour(name);
      pen.beginPath();
      pen.roundRect(left, top, right - left - Number(right - left > 3), height, height / 2);
      pen.fill();
      const room = right - left - 14;
      if (height >= 12 && room > 40)
        write(pen, call.cause, "card", Math.max(left, this.left) + 7, top + height / 2 + 1, room);
    };
    const tie = ({ left, top }: Bar, name: string) =>
      this.box(name, Math.round(left), home, 1, top - home + 1);
    if (isSparse) flights.bars.forEach((bar) => tie(bar, "thread"));
    for (const bar of flights.bars) {
      fill(bar);
      const y = bar.top + bar.height / 2;
      this.shapes.push({ item: bar.call, x1: bar.left, y1: y, x2: bar.right, y2: y });
    }
    const chosen = visitOf(state.selection);
    if (chosen?.kind === "call" && chosen.to === to) {
      const bar = flights.place(chosen);
      tie(bar, "text");
      fill({ ...bar, right: Math.max(bar.right, bar.left + 4), height: Math.max(bar.height, 3) }, "text");
    }
  }

  private place(item: Move | Mark): Shape {
    const x1 = this.x(item.time);
    if (!isMove(item)) {
      const y = this.y(item.lane) + BAR / 2 + 7;
      return { item, x1, y1: y, x2: x1, y2: y };
    }
    const edge = (Math.sign(item.to.row - item.from.row) * BAR) / 2;
    return { item, x1, y1: this.y(item.from) + edge, x2: this.x(item.received), y2: this.y(item.to) - edge };
  }

  /** Draws events one by one where there is room, and as a ribbon where there is not. */
  private strand(items: (Move | Mark)[]) {
    const [item, { y1, y2 }] = [items[0], this.place(items[0])];
    if (Math.max(y1, y2) < 0 || Math.min(y1, y2) > this.height + ROW) return;
    const [begin, end] = this.state.view;
    const gap = (APART * (end - begin)) / (this.width - this.left - RIGHT);
    for (let at = byEnd.left(items, begin); at < items.length && items[at].time <= end; at++) {
      const first = at;
      for (let last = at; items[at].time <= end; at = last) {
        this.shapes.push(this.place(items[at]));
        last = byTime.right(items, items[at].time + gap, at) - 1;
        if (last === at) break;
      }
      const [from, to] = [items[first].time, items[at].time];
      if (to - from < 2 * gap) this.draw(this.place(items[first]));
      else if (isMove(item)) this.band(item.isFirst ? "planting" : "crowd", from, to, y1, y2 - y1);
      else this.band(hue(item), from, to, y1 - 2, 4);
    }
  }

  private draw(shape: Shape, isSelected = false) {
    this.pen.save();
    if (isMove(shape.item)) this.arrow(shape.item, shape, isSelected);
    else if (isMark(shape.item)) this.mark(shape.item, shape, isSelected);
    this.pen.restore();
  }

  private arrow({ isFirst, visit }: Move, { x1, y1, x2, y2 }: Shape, isSelected: boolean) {
    const { pen } = this;
    pen.strokeStyle = pen.fillStyle = colour(isSelected ? "accent" : isFirst ? "planting" : "warm");
    pen.lineWidth = isSelected ? 2.5 : isFirst ? 2 : 1.2;
    if (isFirst || !visit.back) pen.setLineDash([5, 2]);
    const [head, length] = [4 + 2 * pen.lineWidth, Math.hypot(x2 - x1, y2 - y1)];
    pen.translate(x2, y2);
    pen.rotate(Math.atan2(y2 - y1, x2 - x1));
    pen.stroke(new Path2D(`M${-length} 0H${-head}`));
    pen.fill(new Path2D(`M0 0l${-head} ${head / 2}v${-head}z`));
  }

  private mark(mark: Mark, { x1, y1 }: Shape, isSelected: boolean) {
    const [{ pen }, outline] = [this, OUTLINES[hue(mark)]];
    pen.translate(x1, y1);
    if (isSelected) pen.scale(1.4, 1.4);
    pen.strokeStyle = colour(isSelected ? "accent" : "card");
    pen.fillStyle = colour(hue(mark));
    pen.fill(outline);
    pen.stroke(outline);
  }

  /** Writes its cause beside each arrow that has room. */
  private captions() {
    const arrows = this.shapes.filter((shape) => isMove(shape.item)).sort((a, b) => a.x1 - b.x1);
    for (const same of group(arrows, (shape) => (shape.item as Move).from.process).values()) {
      same.forEach(({ item, x1, y1, x2, y2 }, at) => {
        const y = Math.max(y1, y2) - (ROW - BAR) / 2;
        const x = x1 + ((x2 - x1) * (y - y1)) / (y2 - y1) + 8 + Math.min((x2 - x1) / 4, 40);
        const room = Math.min(same[at + 1]?.x1 ?? Infinity, this.width - RIGHT) - x - 6;
        if (room > 60 && x > this.left) write(this.pen, cause(item as Move), "faint", x, y, room);
      });
    }
  }
}
