// The buttons above the timeline, and the keys that do the same.

import { byId } from "./dom";
import type { State } from "./state";

export function controls(state: State) {
  const pan = (share: number) => {
    const [begin, end] = state.view;
    state.look(begin + (end - begin) * share, end + (end - begin) * share);
  };
  /** About the selection, if it is in view. */
  const scale = (factor: number) => {
    const [[begin, end], at] = [state.view, state.selection?.time ?? NaN];
    const pivot = begin <= at && at <= end ? at : (begin + end) / 2;
    state.look(pivot - (pivot - begin) * factor, pivot + (end - pivot) * factor);
  };
  const actions: [button: string, keys: string[], action: () => void][] = [
    ["previous", ["p"], () => state.step(-1)],
    ["next", ["n"], () => state.step(1)],
    ["in", ["+", "="], () => scale(1 / 2)],
    ["out", ["-"], () => scale(2)],
    ["fit", ["0"], () => state.look(0, Infinity)],
    ["filter", ["escape"], () => (state.filter ? state.setFilter() : state.select())],
    ["", ["z"], () => state.focus()],
    ["", ["arrowleft"], () => pan(-1 / 5)],
    ["", ["arrowright"], () => pan(1 / 5)],
  ];
  for (const [button, , action] of actions) if (button) byId(button).onclick = action;
  document.onkeydown = (event) => {
    const action = actions.find(([, keys]) => keys.includes(event.key.toLowerCase()))?.[2];
    if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target instanceof HTMLInputElement)
      return;
    event.preventDefault();
    action();
  };
  state.on(["filter"], () => {
    byId("filter").hidden = !state.filter;
    byId("filter").textContent = `✕ Only ${state.filter?.label}`;
  });
}
