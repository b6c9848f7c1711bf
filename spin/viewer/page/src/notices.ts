// The heading, and what a reader should know before trusting the rest.

import { group, least, sum } from "d3-array";
import type { Traces } from "./batch";
import { isHome } from "./clocks";
import { button, byId, element } from "./dom";
import { duration, plural } from "./format";
import { isMove, type Model } from "./model";
import { patch } from "./patch";
import type { State } from "./state";
import { term } from "./terms";

const processes = (number: number) => plural(number, "process", "processes");
const unfinished = (model: Model) => model.processes.filter((process) => process.isUnfinished).length;

/** A trace that is being followed is not expected to have an end, nor a whole last line while it grows. */
function faults({ model, following }: State): string[] {
  const found = model.sources.flatMap(({ name, cut, full, shrunk, lost, damaged, repeated }) => [
    lost !== null && `${name} is no longer followed: ${lost}. What had been read of it is still shown.`,
    shrunk && `${name} is cut short: it has lost events that it had before.`,
    cut && following?.isQuiet !== false && `${name} is cut short: its last line is unfinished.`,
    full && `${name} is cut short: it reached the largest size that a trace may have.`,
    damaged > 0 && `${name} has ${plural(damaged, "line")} that cannot be shown.`,
    repeated > 0 && `${name} repeats ${plural(repeated, "event")}, and each is counted once.`,
  ]);
  if (unfinished(model) && !following)
    found.push(
      `The trace is cut short: it has no end for ${processes(unfinished(model))}, still running or killed.`,
    );
  return found.filter((fault) => fault !== false);
}

/** Says which traces may not belong together. Only a process that two have in common shows that they do. */
function strangers({ sources, copies }: Traces): string[] {
  const name = (source: number) => sources[source].name;
  const bySource = group(copies, (copy) => copy.source);
  const homes = [...bySource].filter(([, own]) => own.some(isHome)).map(([source]) => source);
  const placed = "may be of unrelated runs, and are placed by their wall clocks.";
  if (!homes.length) {
    const [first, ...rest] = [...bySource].map(([source, own]) => ({
      source,
      ids: new Set(own.map((copy) => copy.process)),
    }));
    return rest
      .filter(({ source, ids }) => !copies.some((copy) => copy.source !== source && ids.has(copy.process)))
      .map(({ source }) => `${name(first.source)} and ${name(source)} share no process. They ${placed}`);
  }
  const found = homes.length > 1 ? [`${homes.map(name).join(" and ")} share no process. They ${placed}`] : [];
  const known = new Set(copies.filter(isHome).map((copy) => copy.process));
  for (const [source, own] of bySource) {
    const strays = new Set(own.map((copy) => copy.process).filter((id) => !known.has(id))).size;
    if (strays)
      found.push(
        `${name(source)} has ${processes(strays)} missing from ${homes.map(name).join(" and ")}. Such processes ${placed}`,
      );
  }
  return found;
}

function pingPong(state: State) {
  const table = state.tables.at(-1)!;
  const visits = plural(
    sum(state.rallies, (rally) => rally.visits.length),
    "visit",
  );
  return element(
    "li",
    "",
    term("pingpong", "Ping-pong"),
    `: for ${visits}, moving took longer than running, mostly in ${table.columns[0].text(table.rows[0])}. `,
    button("Show", () => state.choose(table, table.rows[0])),
  );
}

function heading({ processes: all, lanes, items, visits, sources, end }: Model) {
  const names = least(all, (process) => process.lanes[0].begin)?.programs.map(({ name }) => name);
  const title = names && [...new Set(names)].join(" → ");
  patch(byId("title"), [new Text(title ?? "Spin trace")]);
  document.title = title ? `${title} – Spin trace` : "Spin trace";
  const calls = sum(visits, (visit) => Number(visit.kind === "call"));
  const moves = sum(items, (item) => Number(isMove(item)));
  const events = sum(sources, (source) => source.events);
  const counts = [
    plural(new Set(lanes.map((lane) => lane.domain)).size, "domain"),
    processes(all.length),
    ...(moves || !calls ? [plural(moves, "move")] : []),
    ...(calls ? [plural(calls, "call visit")] : []),
    duration(end),
    `${plural(events, "event")} in ${sources.map(({ name }) => name.split("/").at(-1)).join(", ")}`,
  ];
  patch(byId("summary"), [new Text(all.length ? counts.join("  ·  ") : "Waiting for the first event…")]);
}

function status({ model, following }: State) {
  const lost = model.sources.filter((source) => source.lost !== null).length;
  if (following?.error || (lost && lost === model.sources.length)) return "Not following";
  if (lost) return `Following ${model.sources.length - lost} of ${model.sources.length} traces`;
  const open = following?.isQuiet ? unfinished(model) : 0;
  return open ? `Following: ${processes(open)} idle, killed or cut short` : "Following";
}

export function notices(state: State) {
  let apart: string[] = [];
  state.on(["model"], () => {
    heading(state.model);
    apart = strangers(state.traces);
  });
  state.on(["model", "following"], () => {
    byId("following").hidden = !state.following;
    patch(byId("following"), [new Text(status(state))]);
    const error = state.following?.error;
    const texts = [...(error ? [`Not following: ${error}.`] : []), ...faults(state), ...apart];
    const list = texts.map((text) => element("li", "", text));
    patch(byId("notices"), state.rallies.length ? [...list, pingPong(state)] : list);
  });
}
