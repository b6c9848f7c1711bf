// Keeps up with traces that grow, by asking `spin view` for what is new.

import { type Batch, Traces } from "./batch";
import type { State } from "./state";

/** In milliseconds. A large trace is asked for less often, so that the page is mostly idle. */
const PAUSE = 500;
const IDLE_FOR_BUSY = 8;
/** After so long with nothing new, a line or a process that has no end is worth a remark. */
const QUIET = 2000;

interface News {
  /** The number of the present traces' first batch, and of the next. */
  first: number;
  next: number;
  batches: Batch[];
}

const pause = (milliseconds: number) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export async function follow(state: State) {
  let [traces, first, next, lastNews, isPressed] = [new Traces(), 0, 0, performance.now(), false];
  for (const event of ["pointerdown", "pointerup", "pointercancel", "pointermove"] as const)
    addEventListener(event, ({ buttons }) => (isPressed = !!(buttons & 1)), { capture: true });
  state.load(traces);
  for (;;) {
    let [error, busy]: [string | undefined, number] = [undefined, 0];
    const news = await ask(next).catch((problem: Error) => void (error = problem.message));
    // Nothing may move under the pointer between a press and its release.
    while (isPressed) await pause(50);
    if (news && (news.first !== first || news.batches.length)) {
      const [began, isReplaced] = [performance.now(), news.first !== first];
      if (isReplaced) traces = new Traces();
      ({ first, next } = news);
      news.batches.forEach((batch) => traces.add(batch));
      state.following = { isQuiet: false };
      state.load(traces);
      if (isReplaced) state.look(0, Infinity);
      lastNews = performance.now();
      busy = lastNews - began;
    }
    state.following = { isQuiet: performance.now() - lastNews > QUIET, error };
    state.tell("following");
    await pause(Math.max(PAUSE, IDLE_FOR_BUSY * busy));
  }
}

async function ask(next: number): Promise<News> {
  const response = await fetch(String(next)).catch(() => Promise.reject(new Error("spin view has ended")));
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
