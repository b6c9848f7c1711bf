// Call visits, which only home's trace has. The process stays at home, and may have many in flight.

import type { Request } from "./batch";
import type { Call, Lane, Program } from "./model";

/** `last` is the last that is known of the program. A call with no reply lasts until then. */
export function calls(
  requests: Request[],
  program: Program,
  from: Lane,
  laneTo: (peer: string) => Lane,
  last: number,
): Call[] {
  /** For each lane, when each of its slots becomes free. */
  const slots = new Map<Lane, number[]>();
  return requests.map((request, number): Call => {
    const { reply, what, bytes } = request;
    const [to, begin] = [laneTo(what[0]), program.begin + request.time];
    const end = Math.max(begin, reply ? program.begin + reply.time : last);
    const ends = slots.get(to) ?? slots.set(to, []).get(to)!;
    let [slot, others] = [ends.length, 0];
    for (let at = ends.length - 1; at >= 0; at--) {
      if (ends[at] > begin) others++;
      else slot = at;
    }
    ends[slot] = reply ? end : Infinity;
    return {
      kind: "call",
      request,
      program,
      number,
      from,
      to,
      cause: what[1],
      time: begin,
      begin,
      end,
      isFinished: !!reply,
      seenAtHome: true,
      sent: bytes,
      returned: reply?.bytes,
      abroad: reply?.abroad,
      failure: reply?.failure,
      slot,
      others,
    };
  });
}
