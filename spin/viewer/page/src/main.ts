import "uplot/dist/uPlot.min.css";
import "./style.css";

import { type Batch, Traces } from "./batch";
import { charts } from "./charts";
import { controls } from "./controls";
import { details } from "./details";
import { byId } from "./dom";
import { follow } from "./follow";
import { notices } from "./notices";
import { overview } from "./overview";
import { State } from "./state";
import { tables } from "./tables";
import { explainTerms } from "./terms";
import { watchTheme } from "./theme";
import { timeline } from "./timeline";

const batch: Batch | null = JSON.parse(byId("data").textContent!);
byId("data").remove();

const state = new State();
if (!batch) state.following = { isQuiet: false };
for (const part of [notices, controls, timeline, overview, charts, tables, details]) part(state);
watchTheme(() => state.tell("theme"));
explainTerms();

if (batch) {
  const traces = new Traces();
  traces.add(batch);
  state.load(traces);
} else {
  follow(state).catch((error: Error) => {
    state.following = { isQuiet: true, error: `the page failed (${error.message}); reload it` };
    state.tell("following");
    throw error;
  });
}
