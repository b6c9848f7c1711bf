// Draws the timeline. The work depends on how many pixels there are, and hardly on how many events.

import { bisector, group } from "d3-array";
import { type ScaleLinear, scaleLinear } from "d3-scale";
import { prepare } from "./dom";
import { moment } from "./format";
import { ACTIVITIES, isMove, type Item, type Lane, type Mark, type Move } from "./model";
import { byTime, type State } from "./state";
import { colour, FONT } from "./theme";

/** In pixels. The style sheet has the two margins too. */
export const [LEFT, RIGHT, AXIS, ROW] = [200, 16, 26, 46];
const BAR = 18;
/** How close two arrows of one route, or two marks, may be drawn. */
const APART = 6;

const OUTLINES = { release: new Path2D("M0-5L5 0L0 5L-5 0z"), refusal: new Path2D("M0-5L6 5H-6z") };
const hue = (mark: Mark) => (mark.note.what[0] === "release" ? "release" : "refusal");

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
  const layer = (item: Item) => (isMove(item) ? Number(item.isFirst) : hue(item) === "release" ? 2 : 3);
  const place = (item: Item) => (isMove(item) ? item.from.row * 2 ** 24 + item.to.row : item.lane.row);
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
  private x: ScaleLinear<number, number>;

  constructor(
    canvas: HTMLCanvasElement,
    private state: State,
    private scroll: number,
  ) {
    ({ pen: this.pen, width: this.width, height: this.height } = prepare(canvas));
    this.x = scaleLinear(state.view, [LEFT, this.width - RIGHT]);
    Object.assign(this.pen, { font: FONT, textBaseline: "middle" });
  }

  paint(strands: Item[][]) {
    const { pen, state, scroll, width, height } = this;
    const lanes = state.model.lanes.slice(Math.floor(scroll / ROW), Math.ceil((scroll + height) / ROW));
    lanes.forEach((lane) => this.name(lane));
    pen.save();
    pen.beginPath();
    pen.rect(LEFT, AXIS, width - LEFT - RIGHT + APART, height);
    pen.clip();
    for (const tick of this.ticks()) this.box("grid", Math.round(this.x(tick)), AXIS, 1, height);
    this.backdrops();
    lanes.forEach((lane) => this.bar(lane));
    strands.forEach((strand) => this.strand(strand));
    this.captions();
    if (state.selection) this.draw(this.place(state.selection), true);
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
    const [left, right] = [Math.max(this.x(begin), LEFT), Math.min(this.x(end), this.width - RIGHT)];
    if (left <= right) this.box(name, left, y, Math.max(right - left, 1), height);
  }

  private text(
    text: string,
    name: string,
    x: number,
    y: number,
    room: number,
    align: CanvasTextAlign = "left",
  ) {
    const { pen } = this;
    let fitted = text.slice(0, room / 3);
    while (fitted.length > 1 && pen.measureText(fitted).width > room) fitted = `${fitted.slice(0, -2)}…`;
    Object.assign(pen, { fillStyle: colour(name), textAlign: align });
    pen.fillText(fitted, x, y);
  }

  private ticks() {
    return this.x.ticks(Math.max(2, (this.width - LEFT) / 130));
  }

  private axis() {
    this.box("card", 0, 0, this.width, AXIS);
    this.box("rule", 0, AXIS - 1, this.width, 1);
    const ticks = this.ticks();
    for (const tick of ticks) {
      const x = Math.round(this.x(tick));
      this.box("rule", x, AXIS - 14, 1, 14);
      if (x < this.width - 90)
        this.text(moment(tick, ticks[1] - ticks[0] || 1), "faint", x + 4, AXIS / 2 + 1, 200);
    }
  }

  private name(lane: Lane) {
    const [{ process }, y] = [lane, this.y(lane)];
    this.text(lane.domain, "text", LEFT - 14, y, 84, "right");
    if (lane !== process.lanes[0]) return;
    if (lane.row) this.box("rule", 0, y - ROW / 2, this.width, 1);
    this.pen.font = `600 ${FONT}`;
    this.text(process.program, "text", 14, y - 7, 84);
    this.pen.font = FONT;
    this.text(`pid ${process.pid}`, "faint", 14, y + 8, 84);
  }

  /** Behind a process's lanes: where it ping-pongs, and the selected visit. */
  private backdrops() {
    const behind = (name: string, { process: { lanes } }: Lane, begin: number, end: number) =>
      this.band(name, begin, end, this.y(lanes[0]) - ROW / 2 + 1, lanes.length * ROW - 1);
    for (const { visits, begin, end } of this.state.rallies)
      behind("pingpong", visits[0].out.from, begin, end);
    const visit = this.state.selection?.visit;
    if (visit) behind("chosen", visit.out.from, visit.out.begin, (visit.back ?? visit.out).end);
  }

  /** Each column of pixels is shared out among all that happened in it, however briefly. */
  private bar(lane: Lane) {
    const [y, columns] = [this.y(lane), Math.max(0, this.width - LEFT - RIGHT)];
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
        if (height) this.box(ACTIVITIES[at], LEFT + from, y - BAR / 2 + top, to - from, height);
        top += height;
      });
      [from, stack] = [to, next];
    }
  }

  private place(item: Item): Shape {
    const x1 = this.x(item.time);
    if (!isMove(item)) {
      const y = this.y(item.lane) + BAR / 2 + 7;
      return { item, x1, y1: y, x2: x1, y2: y };
    }
    const edge = (Math.sign(item.to.row - item.from.row) * BAR) / 2;
    return { item, x1, y1: this.y(item.from) + edge, x2: this.x(item.received), y2: this.y(item.to) - edge };
  }

  /** Draws events one by one where there is room, and as a ribbon where there is not. */
  private strand(items: Item[]) {
    const { item, y1, y2 } = this.place(items[0]);
    if (Math.max(y1, y2) < 0 || Math.min(y1, y2) > this.height + ROW) return;
    const [begin, end] = this.state.view;
    const gap = (APART * (end - begin)) / (this.width - LEFT - RIGHT);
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
    else this.mark(shape.item, shape, isSelected);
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
        if (room > 60 && x > LEFT) this.text((item as Move).half.what[2], "faint", x, y, room);
      });
    }
  }
}
