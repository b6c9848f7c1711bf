// Finds where a process bounces between domains, spending longer in moving than in running.

import type { Model, ProcessVisit } from "./model";

/** Fewer visits in a row are no pattern. */
const FEWEST = 4;

export interface Rally {
  visits: ProcessVisit[];
  begin: number;
  end: number;
}

/** Planting is left out, since it is paid once. */
const moving = ({ out, back, planting }: ProcessVisit) =>
  out.end - out.begin - planting + (back!.end - back!.begin);

export function rallies(model: Model): Rally[] {
  const found: Rally[] = [];
  for (const process of model.processes) {
    let visits: ProcessVisit[] = [];
    const finish = () => {
      if (visits.length >= FEWEST)
        found.push({ visits, begin: visits[0].out.time, end: visits.at(-1)!.back!.end });
      visits = [];
    };
    for (const visit of process.visits) {
      if (!visit.back || !visit.seenAtHome || !visit.isFinished || visit.failure) {
        finish();
        continue;
      }
      const abroad = visit.back.begin - visit.out.end;
      const atHome = visit.out.begin - (visits.at(-1)?.back!.end ?? visit.out.begin);
      if (atHome + abroad > moving(visit)) finish();
      if (abroad <= moving(visit)) visits.push(visit);
    }
    finish();
  }
  return found.sort((a, b) => a.begin - b.begin);
}
