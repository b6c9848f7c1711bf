// The panel that describes the selection.

import { sum } from "d3-array";
import { byId, element } from "./dom";
import { duration, moment, plural, size } from "./format";
import { headline, route } from "./groups";
import { isMove, type Lane, type Mark, type Move, type Visit } from "./model";
import type { State } from "./state";

const KEYS = [
  ["N P", "next and previous event"],
  ["+ −", "zoom, as does the wheel"],
  ["← →", "pan, as does dragging"],
  ["↑ ↓", "scroll the lanes"],
  ["Z", "zoom to the selection"],
  ["0", "show the whole trace"],
  ["Esc", "drop the filter or the selection"],
];

export function details(state: State) {
  state.on(["selection"], () => {
    const item = state.selection;
    byId("details").replaceChildren(...(!item ? help() : isMove(item) ? move(item) : mark(item)));
  });
}

function help() {
  const keys = (names: string) =>
    element("dt", "", ...names.split(" ").map((name) => element("kbd", "", name)));
  return [
    element("h2", "", "Nothing selected"),
    element(
      "p",
      "faint",
      "Choose an arrow to see why the process moved, from which function, and what it cost.",
    ),
    element("dl", "", ...KEYS.flatMap(([names, effect]) => [keys(names), element("dd", "", effect)])),
  ];
}

/** Those with no value are left out. */
function facts(...pairs: [name: string, value: string, className?: string][]) {
  const given = pairs.filter(([, value]) => value);
  return element(
    "dl",
    "",
    ...given.flatMap(([name, value, className]) => [
      element("dt", "", name),
      element("dd", className, value),
    ]),
  );
}

const when = ({ process }: Lane, time: number) =>
  `${process.program}, pid ${process.pid}, at ${moment(time)}`;

function mark(mark: Mark) {
  const [{ note, lane, time }, [event, , where, reason]] = [mark, mark.note.what];
  const bytes = event === "release" ? plural(note.bytes, "byte") : "";
  return [
    element("h2", "", headline(mark)),
    element("p", "faint", when(lane, time)),
    facts(["Domain", lane.domain], ["Function", where, "code"], ["Released", bytes], ["Reason", reason]),
  ];
}

function move(move: Move) {
  const { what, bytes, pages, labelled, stack } = move.half;
  const [, , cause, instruction, where] = what;
  const kind = element(
    "span",
    move.isFirst ? "badge first" : "badge",
    move.isFirst ? "first visit" : "warm move",
  );
  return [
    element("h2", "", route(move), " ", kind),
    element("p", "faint", when(move.from, move.time)),
    facts(
      ["Cause", cause, "code"],
      ["Instruction", instruction, "code"],
      ["Sent", `${size(bytes)}, for ${plural(pages, "page")}${move.isFirst ? ", after a checkpoint" : ""}`],
      ["Labelled", size(labelled)],
    ),
    ...phases(move),
    element("h3", "", "Call stack"),
    element("ol", "stack", ...(stack.length ? stack : [where]).map(frame)),
  ];
}

function frame(text: string) {
  const [, symbol, place] = /^(.*) \(([^()]*)\)$/.exec(text) ?? ["", "", text];
  return element(
    "li",
    "",
    ...(symbol ? [element("b", "", symbol), " "] : []),
    element("span", "faint", place),
  );
}

type Phase = [name: string, colour: string, length: number, move?: Move];

/** As much of a round trip as the traces tell. */
function roundTrip({ out, back, planting, seenAtHome, seenAbroad }: Visit): Phase[] {
  const [home, twin] = [out.from.domain, out.to.domain];
  const running = (mode: "native" | "tracked") =>
    out.to.activities[mode].between(out.end, back?.begin ?? out.to.end);
  const phases: (Phase | false | undefined)[] = [
    seenAtHome && [`departing ${home}`, "moving", out.time - out.begin - planting, out],
    planting > 0 && ["planting a twin", "planting", planting, out],
    seenAtHome && back && ["on the way out", "line", out.received - out.time, out],
    seenAbroad && [`arriving at ${twin}`, "moving", out.end - out.received, out],
    seenAbroad && ["running abroad, native", "native", running("native")],
    seenAbroad && ["running abroad, tracked", "tracked", running("tracked")],
    !seenAbroad && back && ["running abroad", "abroad", back.begin - out.end],
    seenAbroad && back && [`departing ${twin}`, "moving", back.time - back.begin, back],
    seenAtHome && back && ["on the way back", "line", back.received - back.time, back],
    seenAtHome && back && [`arriving at ${home}`, "moving", back.end - back.received, back],
  ];
  return phases.filter((phase) => !!phase);
}

function phases(move: Move) {
  const { visit } = move;
  const all = roundTrip(visit);
  const total = sum(all, ([, , length]) => length);
  let before = 0;
  const rows = all.map(([name, colour, length, owner]) => {
    const bar = element("i", colour);
    Object.assign(bar.style, { left: `${(100 * before) / total}%`, width: `${(100 * length) / total}%` });
    before += length;
    const cells = [
      element("th", "", name),
      element("td", "track", bar),
      element("td", "number", duration(length)),
    ];
    return element("tr", owner && owner !== move ? "faint" : "", ...cells);
  });
  const remark = !visit.back
    ? "No move back is in the trace."
    : !visit.seenAbroad
      ? `The twin's arriving is counted as on the way, and its departing as running. Add ${visit.out.to.domain}'s trace to part them.`
      : !visit.seenAtHome
        ? `Add ${visit.out.from.domain}'s trace for the rest.`
        : "";
  return [
    element("h3", "", "This visit", element("span", "number", duration(total))),
    element("table", "phases", ...rows),
    ...(remark ? [element("p", "faint small", remark)] : []),
  ];
}
