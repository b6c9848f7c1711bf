// Light and dark. The style sheet has every colour, and canvases look them up here.

import { byId, element } from "./dom";

export const FONT = "12px system-ui, sans-serif";

const dark = matchMedia("(prefers-color-scheme: dark)");
const colours = new Map<string, string>();

export function colour(name: string): string {
  if (!colours.has(name)) {
    const probe = document.body.appendChild(element("span"));
    probe.style.color = `var(--${name})`;
    colours.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return colours.get(name)!;
}

export function watchTheme(changed: () => void) {
  const { style } = document.documentElement;
  dark.onchange = () => {
    colours.clear();
    changed();
  };
  byId("theme").onclick = () => {
    style.colorScheme = style.colorScheme ? "" : dark.matches ? "light" : "dark";
    dark.dispatchEvent(new Event("change"));
  };
}
