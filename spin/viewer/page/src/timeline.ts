// The timeline: zooming, scrolling and picking, by pointer or keyboard.

import { least } from "d3-array";
import { scaleLinear } from "d3-scale";
import { pointer, select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity } from "d3-zoom";
import { byId } from "./dom";
import { duration } from "./format";
import { cause, headline, route } from "./groups";
import { fitGutter, gutter } from "./gutter";
import { isMark, type Item, type Model, origin } from "./model";
import { AXIS, Painter, RIGHT, ROW, type Shape, strands } from "./paint";
import { NARROWEST, type State } from "./state";
import { took } from "./visits";

/** How near to an event a click must be, in pixels. */
const REACH = 10;

export function timeline(state: State) {
  const [frame, lanes, surface] = ["timeline", "lanes", "surface"].map((id) => byId(id));
  const canvas = byId<HTMLCanvasElement>("canvas");
  let [drawn, shapes]: [Item[][], Shape[]] = [[], []];

  const whole = () => scaleLinear([0, state.model.end], [0, surface.clientWidth]);
  const zoomer = zoom<HTMLElement, unknown>()
    .clickDistance(4)
    .on("zoom", ({ transform, sourceEvent }: D3ZoomEvent<HTMLElement, unknown>) => {
      if (sourceEvent) state.look(...(transform.rescaleX(whole()).domain() as [number, number]));
    });
  select(surface)
    .call(zoomer)
    .on("dblclick.zoom", () => state.focus());

  /** An event near the pointer, or else the visit under it. */
  const pick = (event: MouseEvent): Item | undefined => {
    const [x, y] = pointer(event, canvas);
    const nearest = least(shapes, (shape) => distance(shape, x, y));
    if (nearest && distance(nearest, x, y) <= REACH) return nearest.item;
    const time = scaleLinear([gutter.width, canvas.clientWidth - RIGHT], state.view)(x);
    const visits = state.model.lanes[Math.floor((y - AXIS + frame.scrollTop) / ROW)]?.process.visits;
    return state.filter ? undefined : visits?.find(({ begin, end }) => begin <= time && time <= end)?.out;
  };
  surface.onclick = (event) => {
    state.select(pick(event));
    frame.focus({ preventScroll: true });
  };
  surface.onmousemove = (event) => {
    const item = event.buttons ? undefined : pick(event);
    surface.style.cursor = item ? "pointer" : "";
    surface.title = !item
      ? ""
      : isMark(item)
        ? headline(item)
        : `${route(item)}: ${cause(item)}, ${took(item.kind === "call" ? item : item.visit)}`;
  };

  state.on(["model"], () => {
    lanes.style.height = `${AXIS + Math.max(state.model.lanes.length, 2) * ROW + 4}px`;
    fitGutter(state.model.lanes);
    const present = marksOf(state.model, state.rallies.length > 0);
    for (const entry of document.querySelectorAll<HTMLElement>(".legend [data-term]"))
      entry.hidden = present[entry.dataset.term!] === false;
  });
  state.on(["filter"], () => (drawn = strands(state.shown)));
  let revealed: unknown;
  state.on(["selection"], () => {
    const item = state.selection;
    if (!item || revealed === (revealed = origin(item))) return;
    const top = (isMark(item) ? item.lane.row : Math.max(item.from.row, item.to.row)) * ROW;
    frame.scrollTop = Math.min(
      Math.max(frame.scrollTop, top + ROW + AXIS - frame.clientHeight),
      Math.max(top - ROW, 0),
    );
  });
  state.on(["filter", "selection", "view", "theme"], () => {
    const [[begin, end], total] = [state.view, state.model.end];
    canvas.style.height = `${frame.clientHeight}px`;
    const painter = new Painter(canvas, state, frame.scrollTop);
    painter.paint(drawn);
    shapes = painter.shapes;
    byId("range").textContent = `${duration(end - begin)} of ${duration(total)}`;
    zoomer.scaleExtent([1, total / NARROWEST]).translateExtent([
      [0, -Infinity],
      [surface.clientWidth, Infinity],
    ]);
    select(surface).call(
      zoomer.transform,
      zoomIdentity.scale(total / (end - begin)).translate(-whole()(begin), 0),
    );
  });
  frame.onscroll = () => state.tell("view");
  new ResizeObserver(() => state.tell("view")).observe(frame);
}

/** Whether a model has a use for each of the legend's entries that not all do. */
function marksOf({ visits, lanes }: Model, pingpong: boolean): Record<string, boolean> {
  const moves = visits.some((visit) => visit.kind === "process");
  return {
    ...Object.fromEntries(["moving", "planting", "warm", "first", "crowd"].map((name) => [name, moves])),
    abroad: lanes.some((lane) => !lane.activities.abroad.isEmpty),
    call: lanes.some((lane) => lane.isForCalls),
    failed: visits.some((visit) => visit.failure !== undefined),
    pingpong,
  };
}

function distance({ x1, y1, x2, y2 }: Shape, x: number, y: number) {
  const [dx, dy] = [x2 - x1, y2 - y1];
  const along = Math.max(0, Math.min(1, ((x - x1) * dx + (y - y1) * dy) / (dx * dx + dy * dy || 1)));
  return Math.hypot(x - x1 - along * dx, y - y1 - along * dy);
}
