// The page's own words, each of which explains itself when it is pointed at or has the focus.

import { byId, element } from "./dom";

const TWIN = "A twin is the copy of a process that runs at a peer, and is kept there between visits.";
const CHECKPOINT =
  "A checkpoint is all of a process's memory, less the bytes of secrets that the peer may not read. It is sent once, to make a twin.";
const DELTA =
  "A delta is the memory that has changed since the last move, less the bytes of secrets that the receiver may not read.";

const TERMS = {
  native: "The program runs directly on the CPU, or waits in the kernel.",
  tracked:
    "Spin follows every instruction, because the program is using memory that holds a secret. This is slower than native.",
  abroad:
    "The time at the peer: its twin running the process, or its work on a call. The peer's own trace divides a twin's time into native and tracked.",
  moving: `Departing is making a delta, and arriving is applying one. ${DELTA}`,
  way: "The time in the network, in each side's Spry, and in any queue. Only the sum of the two ways is known, so they are shown as equal.",
  planting: `Making a twin, by sending a checkpoint and restoring it. ${TWIN}`,
  twin: TWIN,
  warm: `The whole process goes to a twin that is already there, or comes home, as a delta. ${TWIN}`,
  first: `The process's first move to a peer, which must wait for a twin to be planted. ${TWIN}`,
  crowd:
    "A grey ribbon stands for moves that are too close together to draw. Zoom in to part them, or sort the Visits table to find one.",
  call: "One call's input goes to the secret's owner, and the result comes back. The process stays at home. Calls that are in flight together are stacked.",
  failed: "The time spent waiting for a visit that brought no result.",
  release:
    "A result that was computed from a secret, such as a signature, is made public, as the owner's policy allows. A green line stands for many.",
  refusal:
    "Spin refused a system call or stopped the process, to keep a secret in, or a peer could not be reached.",
  pingpong: "Four or more process visits in a row that each spend longer in moving than in running.",
  labelled:
    "The bytes that are marked as a secret's, or as computed from one. This includes holes, whose values are in another domain.",
  time: "How the processes that visit spend their time. Waiting for work, or for a call visit, counts as at home. Without home's trace, the time at home is unknown.",
  kind: "In a call visit, one call's input goes to the peer. In a process visit, the whole process does. A first visit is a process visit that also plants a twin.",
  took: "How long home waited, from leaving to being back. ≥ means that the traces have only part of the visit.",
  percentile: "The time within which this percentage of visits ended, counting those that failed.",
  cost: "The time spent in planting, departing, arriving and on the way, and not in the peer's work.",
  checkpoint: CHECKPOINT,
  delta: DELTA,
  request:
    "The input of one call, such as the digest to be signed. The peer gets nothing else of the process.",
  reply: "The result of one call, such as a signature.",
  received: `${CHECKPOINT} ${DELTA} A request is one call's input, and a reply is its result. A release is the part of a delta or a reply that was computed from a secret.`,
  key: "The start of the public key's fingerprint.",
};

export type Term = keyof typeof TERMS;

export function term(name: Term, text: string) {
  const made = element("span", "", text);
  made.dataset.term = name;
  made.tabIndex = 0;
  return made;
}

export function explainTerms() {
  const tip = byId("tip");
  let explained: HTMLElement | null = null;
  const show = (target: EventTarget | null) => {
    explained?.removeAttribute("aria-describedby");
    explained = target instanceof Element ? target.closest("[data-term]") : null;
    tip.hidden = !explained;
    if (!explained) return;
    explained.setAttribute("aria-describedby", tip.id);
    tip.textContent = TERMS[explained.dataset.term as Term];
    const [{ left, top, bottom }, { clientWidth }] = [
      explained.getBoundingClientRect(),
      document.documentElement,
    ];
    const above = top - tip.offsetHeight - 6;
    tip.style.left = `${scrollX + Math.max(8, Math.min(left, clientWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${scrollY + (above > 0 ? above : bottom + 6)}px`;
  };
  for (const event of ["pointerover", "focusin"]) addEventListener(event, ({ target }) => show(target));
  addEventListener("focusout", () => show(null));
  addEventListener("keydown", ({ key }) => key === "Escape" && show(null));
}
