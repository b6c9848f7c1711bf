// A strip that shows where in the whole trace the events are, and which part is in view.

import { byId, prepare } from "./dom";
import { byTime, type State } from "./state";
import { colour } from "./theme";

/** In pixels. */
const COLUMN = 3;

export function overview(state: State) {
  const canvas = byId<HTMLCanvasElement>("overview");
  canvas.onpointerdown = canvas.onpointermove = ({ buttons, offsetX, pointerId }) => {
    if (!buttons) return;
    canvas.setPointerCapture(pointerId);
    const [time, half] = [
      (offsetX / canvas.clientWidth) * state.model.end,
      (state.view[1] - state.view[0]) / 2,
    ];
    state.look(time - half, time + half);
  };
  state.on(["filter", "view", "theme"], () => {
    const [{ pen, width, height }, { shown, view, model }] = [prepare(canvas), state];
    const before = (column: number) => byTime.left(shown, ((column * COLUMN) / width) * model.end);
    const counts = Array.from(
      { length: width / COLUMN + 1 },
      (_, column) => before(column + 1) - before(column),
    );
    const most = Math.max(...counts);
    const [left, right] = view.map((time) => (time / model.end) * width);
    pen.fillStyle = colour("chosen");
    pen.fillRect(left, 0, right - left, height);
    pen.fillStyle = colour("line");
    counts.forEach((count, column) => {
      if (count)
        pen.fillRect(column * COLUMN, height, COLUMN - 1, -3 - (height - 6) * Math.sqrt(count / most));
    });
    pen.strokeStyle = colour("accent");
    pen.strokeRect(Math.min(left + 0.5, width - 2), 0.5, Math.max(right - left - 1, 1), height - 1);
  });
}
