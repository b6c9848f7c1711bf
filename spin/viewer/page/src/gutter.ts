// The names to the left of the timeline. The gutter is as wide as the domains' whole names need.

import { max } from "d3-array";
import type { Lane } from "./model";
import { colour, FONT } from "./theme";

/** In pixels: the margins, the room for a program's name, and the least and most for a domain's. */
const [MARGIN, PROGRAM, NARROWEST, WIDEST] = [14, 96, 76, 170];
const LINE = 14;

/** The style sheet has its width too. */
export const gutter = { width: 2 * MARGIN + PROGRAM + NARROWEST };

const ruler = Object.assign(document.createElement("canvas").getContext("2d")!, { font: FONT });

/** Breaks a name into lines that fit, after a dot or a hyphen where it can. */
function wrap(name: string): string[] {
  const lines: string[] = [];
  for (let rest = name; rest; rest = rest.slice(lines.at(-1)!.length)) {
    let line = rest.slice(0, WIDEST);
    while (line.length > 1 && ruler.measureText(line).width > WIDEST) line = line.slice(0, -1);
    lines.push((line !== rest && /^.{16,}[-._]/.exec(line)?.[0]) || line);
  }
  return lines;
}

export function fitGutter(lanes: Lane[]) {
  const lines = [...new Set(lanes.map((lane) => lane.domain))].flatMap(wrap);
  const widest = Math.ceil(max(lines, (line) => ruler.measureText(line).width) ?? 0);
  gutter.width = 2 * MARGIN + PROGRAM + Math.max(NARROWEST, widest + 6);
  document.documentElement.style.setProperty("--left", `${gutter.width}px`);
}

/** Writes as much of a text as there is room for. */
export function write(
  pen: CanvasRenderingContext2D,
  text: string,
  hue: string,
  x: number,
  y: number,
  room: number,
) {
  let fitted = text.slice(0, room / 3);
  while (fitted.length > 1 && pen.measureText(fitted).width > room) fitted = `${fitted.slice(0, -2)}…`;
  pen.fillStyle = colour(hue);
  pen.fillText(fitted, x, y);
}

/** A process is named by the programs that it runs within the view. */
export function nameLane(
  pen: CanvasRenderingContext2D,
  lane: Lane,
  y: number,
  [begin, end]: [number, number],
) {
  const [{ programs, pid, lanes }, lines] = [lane.process, wrap(lane.domain)];
  pen.textAlign = "right";
  const height = Math.min(LINE, 42 / lines.length);
  lines.forEach((line, at) =>
    write(pen, line, "text", gutter.width - MARGIN, y + (at - (lines.length - 1) / 2) * height, Infinity),
  );
  pen.textAlign = "left";
  if (lane !== lanes[0])
    return write(pen, lane.isForCalls ? "call visits" : "process visits", "faint", MARGIN, y, PROGRAM);
  const inView = programs.filter(
    (program, at) => (!at || program.begin <= end) && !(programs[at + 1]?.begin <= begin),
  );
  pen.font = `600 ${FONT}`;
  write(pen, [...new Set(inView.map(({ name }) => name))].join(" → "), "text", MARGIN, y - 7, PROGRAM);
  pen.font = FONT;
  write(pen, `pid ${pid}`, "faint", MARGIN, y + 8, PROGRAM);
}
