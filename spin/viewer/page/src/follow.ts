// Keeps up with traces that grow, by asking `spin view` for what is new.

import { type Batch, Traces } from "./batch";
import { byId } from "./dom";
import type { State } from "./state";

/** In milliseconds. A large trace is asked for less often, so that the page is mostly idle. */
const PAUSE = 500;
const IDLE_FOR_BUSY = 8;

interface News {
  /** The number of the present traces' first batch, and of the next. */
  first: number;
  next: number;
  batches: Batch[];
}

export async function follow(state: State) {
  let [traces, first, next] = [new Traces(), 0, 0];
  state.load(traces);
  for (;;) {
    let [status, busy] = ["Following", 0];
    try {
      const response = await fetch(String(next));
      if (!response.ok) throw new Error(await response.text());
      const news: News = await response.json();
      const [began, isReplaced] = [performance.now(), news.first !== first];
      if (isReplaced) traces = new Traces();
      ({ first, next } = news);
      news.batches.forEach((batch) => traces.add(batch));
      if (isReplaced || news.batches.length) state.load(traces);
      if (isReplaced) state.look(0, Infinity);
      busy = performance.now() - began;
    } catch (error) {
      status = `Not following: ${error instanceof TypeError ? "spin view has ended" : (error as Error).message}`;
    }
    byId("following").textContent = status;
    await new Promise((resolve) => setTimeout(resolve, Math.max(PAUSE, IDLE_FOR_BUSY * busy)));
  }
}
