// The panel that describes the selection, or else what each domain has received.

import { group } from "d3-array";
import { byId, element } from "./dom";
import { count, duration, moment, plural, size } from "./format";
import { headline, route } from "./groups";
import { type Call, isMark, isMove, type Lane, type Mark, type Move, origin } from "./model";
import type { ProcessVisit, Program, Visit } from "./model";
import { patch } from "./patch";
import { howMany, inAll, type Receipt, UNTRACED } from "./received";
import type { State } from "./state";
import { type Term, term } from "./terms";
import { took } from "./visits";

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
  const panel = byId("details");
  let described: unknown;
  state.on(["selection"], () => {
    const item = state.selection;
    patch(
      panel,
      !item ? overall(state.receipts) : isMove(item) ? move(item) : isMark(item) ? mark(item) : call(item),
    );
    if (described !== (described = item && origin(item))) panel.scrollTop = 0;
  });
}

function overall(receipts: Receipt[]) {
  const domains = [...group(receipts, (receipt) => receipt.domain)].flatMap(([domain, own]) => [
    element("h3", "", domain, element("span", "total", inAll(own))),
    element(
      "table",
      "receipts",
      ...own.map((receipt) =>
        element(
          "tr",
          "",
          element("td", "", term(receipt.term, howMany(receipt)), ` ${receipt.about}`),
          element("td", "number", receipt.bytes === undefined ? "" : size(receipt.bytes)),
        ),
      ),
    ),
  ]);
  const keys = (names: string) =>
    element("dt", "", ...names.split(" ").map((name) => element("kbd", "", name)));
  return [
    element("h2", "", "What each domain received"),
    element("p", "faint small", domains.length ? UNTRACED : `No process and no call. ${UNTRACED}`),
    ...domains,
    element("h3", "", "Nothing selected"),
    element("p", "faint", "Choose a visit to see its cause, its call stack and what it cost."),
    element("dl", "", ...KEYS.flatMap(([names, effect]) => [keys(names), element("dd", "", effect)])),
  ];
}

/** Those with no value are left out. */
function facts(...pairs: [name: string | Node, value: string | undefined, className?: string][]) {
  return element(
    "dl",
    "",
    ...pairs.flatMap(([name, value, className]) =>
      value ? [element("dt", "", name), element("dd", className, value)] : [],
    ),
  );
}

const when = ({ name }: Program, { process }: Lane, time: number) =>
  element("p", "faint", `${name}, pid ${process.pid}, at ${moment(time)}`);

const badge = (name: Term, text: string) => Object.assign(term(name, text), { className: `badge ${name}` });

const callStack = (stack: string[], where: string) => [
  element("h3", "", "Call stack"),
  element("ol", "stack", ...(stack.length ? stack : [where]).map(frame)),
];

function mark(mark: Mark) {
  const [{ note, program, lane, time, visit }, [event, , where, reason]] = [mark, mark.note.what];
  const bytes = event === "release" ? plural(note.bytes, "byte") : "";
  return [
    element("h2", "", headline(mark)),
    when(program, lane, time),
    facts(
      ["Domain", lane.domain],
      ["Function", where, "code"],
      [term("release", "Released"), bytes],
      ["Reason", reason],
      ["Visit", visit && `${visit.cause}, ${took(visit)}`],
    ),
  ];
}

function move(move: Move) {
  const [{ what, bytes, pages, labelled, stack }, { visit, isFirst }] = [move.half, move];
  const [, , cause, instruction, where] = what;
  const remark = !visit.isFinished
    ? ["No move back is in the trace."]
    : !visit.seenAtHome
      ? [`Add ${visit.from.domain}'s trace for the rest.`]
      : !visit.seenAbroad && visit.back
        ? [
            "The ",
            term("twin", "twin"),
            `'s arriving is counted as on the way, and its departing as running. Add ${visit.to.domain}'s trace to part them.`,
          ]
        : [];
  return [
    element("h2", "", route(move), " ", isFirst ? badge("first", "first visit") : badge("warm", "warm move")),
    when(visit.program, move.from, move.time),
    facts(
      ["Cause", cause, "code"],
      ["Failed", visit.failure, "bad"],
      ["Instruction", instruction, "code"],
      [
        term("delta", "Sent"),
        `${size(bytes)}, for ${plural(pages, "page")}${isFirst ? ", after a checkpoint" : ""}`,
      ],
      [term("labelled", "Labelled"), size(labelled)],
    ),
    ...phases(visit, roundTrip(visit), remark, move),
    ...callStack(stack, where),
  ];
}

function call(call: Call) {
  const { request, begin, end, abroad, failure, isFinished, returned } = call;
  const [, , where, operation, secret, key] = request.what;
  const way = (end - begin - (abroad ?? 0)) / 2;
  const steps: Phase[] =
    failure !== undefined
      ? [["waiting in vain", "failed", end - begin]]
      : abroad === undefined
        ? [["waiting for the reply", "call", end - begin]]
        : [
            ["on the way out", "way", way],
            [`working at ${call.to.domain}`, "abroad", abroad],
            ["on the way back", "way", way],
          ];
  return [
    element("h2", "", route(call), " ", badge("call", "call visit")),
    when(call.program, call.from, begin),
    facts(
      ["Operation", operation, "code"],
      ["Secret", secret, "code"],
      [term("key", "Key"), key, "code"],
      ["Failed", failure, "bad"],
      [term("request", "Request"), size(call.sent)],
      [term("reply", "Reply"), returned === undefined || failure !== undefined ? "" : size(returned)],
      [
        "In flight",
        call.others
          ? `with ${count(call.others)} more of this process's, when it began`
          : "alone, when it began",
      ],
    ),
    ...phases(call, steps, isFinished ? [] : ["No reply is in the trace."]),
    ...callStack(request.stack, where),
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

/** Its term also names its colour. */
type Phase = [name: string, term: Term, length: number, move?: Move];

/** As much of a round trip as the traces tell. */
function roundTrip(visit: ProcessVisit): Phase[] {
  const { out, back, planting, seenAtHome, seenAbroad, failure } = visit;
  const isBack = seenAtHome && visit.isFinished && failure === undefined;
  const [home, twin] = [out.from.domain, out.to.domain];
  const running = (mode: "native" | "tracked") =>
    out.to.activities[mode].between(out.end, back?.begin ?? (visit.isFinished ? visit.end : out.to.end));
  const phases: (Phase | false | undefined)[] = [
    seenAtHome && [`departing ${home}`, "moving", out.time - out.begin - planting, out],
    planting > 0 && ["planting a twin", "planting", planting, out],
    isBack && ["on the way out", "way", out.received - out.time, out],
    seenAbroad && [`arriving at ${twin}`, "moving", out.end - out.received, out],
    seenAbroad && ["running abroad, native", "native", running("native")],
    seenAbroad && ["running abroad, tracked", "tracked", running("tracked")],
    !seenAbroad && back && ["running abroad", "abroad", back.begin - out.end],
    seenAbroad && back && [`departing ${twin}`, "moving", back.time - back.begin, back],
    isBack && back && ["on the way back", "way", back.received - back.time, back],
    isBack && back && [`arriving at ${home}`, "moving", back.end - back.received, back],
    failure !== undefined && [
      "waiting in vain",
      "failed",
      out.to.activities.failed.between(out.end, visit.end),
    ],
  ];
  return phases.filter((phase) => !!phase);
}

/** The steps that belong to the visit's other move are faint. */
function phases(visit: Visit, all: Phase[], remark: (string | Node)[], move?: Move) {
  const total = all.reduce((sum, [, , length]) => sum + length, 0);
  let before = 0;
  const rows = all.map(([name, kind, length, owner]) => {
    const bar = element("i", kind);
    Object.assign(bar.style, { left: `${(100 * before) / total}%`, width: `${(100 * length) / total}%` });
    before += length;
    const cells = [
      element("th", "", term(kind, name)),
      element("td", "track", bar),
      element("td", "number", duration(length)),
    ];
    return element("tr", owner && owner !== move ? "faint" : "", ...cells);
  });
  return [
    element("h3", "", "This visit", element("span", "number", took(visit))),
    element("table", "phases", ...rows),
    element("p", "faint small", ...remark),
  ];
}
