// The charts under the timeline. They share its view, and are sampled afresh whenever that changes.

import { bisectRight, range, sum } from "d3-array";
import uPlot from "uplot";
import type { Coverage } from "./coverage";
import { byId } from "./dom";
import { count, duration, size } from "./format";
import { gutter } from "./gutter";
import type { Activity, Lane, Process } from "./model";
import { RIGHT } from "./paint";
import type { State } from "./state";
import { colour, FONT } from "./theme";

const HEIGHT = 72;
/** How many colours the style sheet has for secrets. */
const COLOURS = 6;

const steps = uPlot.paths.stepped!({ align: 1 });

/** Keeps a chart in `parent`, and makes it anew when its series change. */
function chart(parent: HTMLElement, state: State, y: uPlot.Scale, axis: () => uPlot.Axis) {
  let [plot, madeFor]: [uPlot | undefined, string] = [undefined, ""];
  return (series: uPlot.Series[], data: (number | null)[][]) => {
    const [width, key] = [byId("canvas").clientWidth, JSON.stringify([series, colour("text"), gutter.width])];
    if (!plot || key !== madeFor) {
      plot?.destroy();
      const style = {
        stroke: colour("faint"),
        font: FONT,
        grid: { stroke: colour("grid"), width: 1 },
        ticks: { show: false },
      };
      const options: uPlot.Options = {
        width,
        height: HEIGHT,
        padding: [8, RIGHT, 8, 0],
        scales: { x: { time: false, range: () => state.view }, y },
        axes: [{ show: false }, { ...style, size: gutter.width, gap: 14, space: 24, ...axis() }],
        cursor: { y: false, drag: { x: false }, points: { show: false } },
        series: [
          { class: "abscissa" },
          ...series.map((one) => ({ ...one, paths: steps, points: { show: false } })),
        ],
      };
      [plot, madeFor] = [new uPlot(options, [[], ...series.map(() => [])], parent), key];
    }
    if (plot.width !== width) plot.setSize({ width, height: HEIGHT });
    // Each sample lasts until the next, so the last is given twice.
    const [[begin, end], samples] = [state.view, data[0]?.length ?? 1];
    const times = range(samples + 1).map((at) => begin + ((end - begin) * at) / samples);
    plot.setData([times, ...data.map((values) => [...values, values.at(-1)!])]);
    plot.setLegend({ idx: undefined });
  };
}

const of = (lanes: Lane[], ...activities: Activity[]) =>
  lanes.flatMap((lane) => activities.map((activity) => lane.activities[activity]));

/** From the top of the stack down, since each area is drawn over the one before. */
const PLACES: [name: string, colour: string, (process: Process) => Coverage[]][] = [
  ["at home", "native", ({ lanes }) => of(lanes.slice(0, 1), "native", "tracked")],
  ["abroad", "abroad", ({ lanes }) => of(lanes.slice(1), "native", "tracked", "abroad")],
  ["moving", "moving", ({ lanes, way }) => [way, ...of(lanes, "moving", "planting")]],
  ["failed visits", "failed", ({ lanes }) => of(lanes, "failed")],
];

/** The processes that visit, if any does. Those that home's trace lacks count only if there are no others. */
function counted(processes: Process[]) {
  const those = (all: Process[], test: (process: Process) => boolean) =>
    all.some(test) ? all.filter(test) : all;
  return those(
    those(processes, (process) => process.seenAtHome),
    (process) => process.lanes.length > 1,
  );
}

/** The shares of the time of the processes that visit. The legend has the totals in view. */
function time(state: State) {
  const axis = (): uPlot.Axis => ({ splits: [0, 0.5, 1], values: ["0", "50%", "100%"] });
  const draw = chart(byId("time"), state, { range: [0, 1] }, axis);
  let [amounts, totals, isHomeKnown]: [Float64Array[], number[], boolean] = [[], [], true];
  state.on(["view", "theme"], () => {
    const samples = Math.max(1, Math.floor((byId("canvas").clientWidth - gutter.width - RIGHT) / 2));
    const processes = counted(state.model.processes);
    isHomeKnown = processes.every((process) => process.seenAtHome);
    const hasFailures = processes.some(({ lanes }) => lanes.some((lane) => !lane.activities.failed.isEmpty));
    const places = hasFailures ? PLACES : PLACES.slice(0, -1);
    amounts = places.map(([, , coverages]) => {
      const parts = new Float64Array(samples);
      for (const coverage of processes.flatMap(coverages)) coverage.spread(...state.view, parts);
      return parts;
    });
    totals = amounts.map((parts) => sum(parts));
    const from = (place: number, at: number) => sum(amounts.slice(place), (parts) => parts[at]);
    const share = (part: number, whole: number) => `${whole ? Math.round((100 * part) / whole) : 0}%`;
    const [begin, end] = state.view;
    /** Without home's trace, a share is of all the time that the processes might have had. */
    const whole = (at: number) => (isHomeKnown ? from(0, at) : ((end - begin) / samples) * processes.length);
    draw(
      places.map(([label, name], place) => ({
        label,
        fill: colour(name),
        stroke: colour(name),
        width: 0,
        value: (_plot, _value, _series, at) => {
          if (!isHomeKnown)
            return place ? duration(at == null ? totals[place] : amounts[place][at]) : "unknown";
          return at == null
            ? `${duration(totals[place])} (${share(totals[place], sum(totals))})`
            : share(amounts[place][at], from(0, at));
        },
      })),
      places.map((_, place) =>
        range(samples).map((at) => (from(0, at) ? from(place, at) / whole(at) : null)),
      ),
    );
  });
}

/** The most that each secret has labelled within each pixel. The legend has the most in view. */
function labels(state: State) {
  let unit: "bytes" | "pages" = "bytes";
  const words = (amount: number) => (unit === "bytes" ? size(amount) : count(amount));
  const axis = (): uPlot.Axis => ({
    incrs: range(48).map((power) => 2 ** power),
    values: (_, splits) => splits.map(words),
  });
  const draw = chart(
    byId("labels"),
    state,
    { range: (_plot, _least, most) => [0, Math.max(most * 1.1, 2)] },
    axis,
  );
  const buttons = [...byId("units").querySelectorAll("button")];
  for (const button of buttons) {
    button.onclick = () => {
      unit = button.value as typeof unit;
      state.tell("view");
    };
  }
  state.on(["view", "theme"], () => {
    for (const button of buttons) button.ariaPressed = String(button.value === unit);
    const [[begin, end], samples] = [
      state.view,
      Math.max(1, byId("canvas").clientWidth - gutter.width - RIGHT),
    ];
    const data = Array.from(state.model.labelled.values(), ({ times, [unit]: amounts }) => {
      let at = bisectRight(times, begin);
      return range(samples).map((sample) => {
        let most = amounts[at - 1] ?? 0;
        for (; times[at] <= begin + ((end - begin) * (sample + 1)) / samples; at++)
          most = Math.max(most, amounts[at]);
        return most;
      });
    });
    const series = Array.from(state.model.labelled.keys(), (label, index): uPlot.Series => ({
      label,
      stroke: colour(`secret-${index % COLOURS}`),
      width: 1.5,
      value: (plot, value, series, at) =>
        at == null ? `up to ${words(Math.max(0, ...(plot.data[series] as number[])))}` : words(value),
    }));
    draw(series, data);
  });
}

export function charts(state: State) {
  time(state);
  labels(state);
}
