// The heading, and what a reader should know before trusting the rest.

import { sum } from "d3-array";
import { button, byId, element } from "./dom";
import { duration, plural } from "./format";
import { isMove, type Model } from "./model";
import type { State } from "./state";
import { choose } from "./tables";

/** A trace that is being followed is not expected to have an end. */
function faults({ sources, processes }: Model, isFollowing: boolean): string[] {
  const unfinished = processes.filter((process) => process.isUnfinished).length;
  const found = sources.flatMap(({ name, cut, full, damaged }) => [
    cut && !isFollowing && `${name} is cut short: its last line is unfinished.`,
    full && `${name} is cut short: it reached the largest size that a trace may have.`,
    damaged > 0 && `${name} has ${plural(damaged, "line")} that cannot be shown.`,
  ]);
  if (unfinished && !isFollowing) {
    found.push(
      `The trace is cut short: it has no end for ${plural(unfinished, "process", "processes")}, still running or killed.`,
    );
  }
  return found.filter((fault) => fault !== false);
}

export function notices(state: State, isFollowing: boolean) {
  byId("following").hidden = !isFollowing;
  let told = "";
  state.on(["model"], () => {
    const { model, rallies, tables } = state;
    const { processes, lanes, items, sources } = model;
    if (processes.length) byId("title").textContent = processes[0].program;
    document.title = processes.length ? `${processes[0].program} – Spin trace` : "Spin trace";
    const counts = [
      plural(new Set(lanes.map((lane) => lane.domain)).size, "domain"),
      plural(processes.length, "process", "processes"),
      plural(
        sum(items, (item) => Number(isMove(item))),
        "move",
      ),
      duration(model.end),
      `${plural(
        sum(sources, (source) => source.events),
        "event",
      )} in ${sources.map(({ name }) => name.split("/").at(-1)).join(", ")}`,
    ];
    byId("summary").textContent = processes.length ? counts.join("  ·  ") : "Waiting for the first event…";

    const list = faults(model, isFollowing).map((fault) => element("li", "", fault));
    if (rallies.length) {
      const worst = () => state.tables.at(-1)!.rows[0];
      const visits = plural(
        sum(rallies, (rally) => rally.visits.length),
        "visit",
      );
      const text = `Ping-pong: for ${visits}, moving took longer than running, mostly in ${tables.at(-1)!.rows[0].cells[0]}. `;
      list.push(
        element(
          "li",
          "",
          text,
          button("Show", () => choose(state, worst())),
        ),
      );
    }
    if (told !== (told = list.map((notice) => notice.textContent).join()))
      byId("notices").replaceChildren(...list);
  });
}
