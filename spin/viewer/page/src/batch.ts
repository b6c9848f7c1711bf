// Unpacks what `src/batch.rs` packs. Times are nanoseconds since a copy's start, by its own clock.

export interface Source {
  name: string;
  events: number;
  damaged: number;
  repeated: number;
  cut: boolean;
  full: boolean;
  shrunk: boolean;
  lost: string | null;
}

/** A `start` line. Its `time` and `wall` are in seconds. */
interface Start {
  source: number;
  process: string;
  pid: number;
  time: number;
  wall: number;
  domain: string;
  home: string;
  program: string;
  parent: string | null;
}

export interface Batch {
  sources: Source[];
  copies: Start[];
  phrases: string[][];
  moves: number[];
  requests: number[];
  replies: number[];
  runs: number[];
  labels: number[];
  marks: number[];
}

/** A move as one end saw it. Only the sender knows `departing`. */
export interface Half {
  time: number;
  epoch: number;
  what: [from: string, to: string, cause: string, instruction: string, where: string];
  stack: string[];
  bytes: number;
  pages: number;
  labelled: number;
  departing?: number;
  planting?: number;
  arriving?: number;
  abroad?: number;
}

/** A call visit. */
export interface Request {
  time: number;
  what: [to: string, cause: string, where: string, operation: string, secret: string, key: string];
  stack: string[];
  bytes: number;
  reply?: { time: number; bytes: number; abroad?: number; failure?: string };
}

export interface Note {
  time: number;
  /** Of the move that brought word of it home, if it happened abroad. */
  epoch?: number;
  /** For the release or the fault that ends a call visit, that call's place in `requests`. */
  call?: number;
  what: [event: string, subject: string, where: string, reason: string];
  bytes: number;
}

export interface Sample {
  time: number;
  secret: string;
  bytes: number;
  pages: number;
}

/** A process in one domain. */
export interface Copy extends Start {
  halves: Half[];
  requests: Request[];
  runs: { time: number; length: number; tracked: number }[];
  samples: Sample[];
  notes: Note[];
}

const known = (value: number) => (value < 0 ? undefined : value);

/** Spells out the characters that would hide text or reorder it. */
const legible = (text: string) =>
  text.replace(/[\p{Cc}\p{Cf}]/gu, (found) => `\\u{${found.codePointAt(0)!.toString(16)}}`);

export class Traces {
  sources: Source[] = [];
  copies: Copy[] = [];
  private phrases: string[][] = [];

  add({ sources, copies, phrases, moves, requests, replies, runs, labels, marks }: Batch) {
    this.sources = sources;
    for (const phrase of phrases) this.phrases.push(phrase.map(legible));
    for (const start of copies) {
      const [domain, home, program] = [start.domain, start.home, start.program].map(legible);
      const events = { halves: [], requests: [], runs: [], samples: [], notes: [] };
      this.copies.push({ ...start, domain, home, program, ...events });
    }
    this.each(moves, (copy, next) =>
      copy.halves.push({
        time: next(),
        epoch: next(),
        what: this.phrases[next()] as Half["what"],
        stack: this.phrases[next()] ?? [],
        bytes: next(),
        pages: next(),
        labelled: next(),
        departing: known(next()),
        planting: known(next()),
        arriving: known(next()),
        abroad: known(next()),
      }),
    );
    this.each(requests, (copy, next) =>
      copy.requests.push({
        time: next(),
        what: this.phrases[next()] as Request["what"],
        stack: this.phrases[next()] ?? [],
        bytes: next(),
      }),
    );
    this.each(replies, (copy, next) => {
      const request = copy.requests[next()];
      request.reply = {
        time: next(),
        bytes: next(),
        abroad: known(next()),
        failure: this.phrases[next()]?.[0],
      };
    });
    this.each(runs, (copy, next) => copy.runs.push({ time: next(), length: next(), tracked: next() }));
    this.each(labels, (copy, next) =>
      copy.samples.push({ time: next(), secret: this.phrases[next()][0], bytes: next(), pages: next() }),
    );
    this.each(marks, (copy, next) =>
      copy.notes.push({
        time: next(),
        epoch: known(next()),
        call: known(next()),
        what: this.phrases[next()] as Note["what"],
        bytes: next(),
      }),
    );
  }

  /** Each row of a table starts with its copy, and `read` takes the rest. */
  private each(table: number[], read: (copy: Copy, next: () => number) => void) {
    let at = 0;
    const next = () => table[at++];
    while (at < table.length) read(this.copies[next()], next);
  }
}
