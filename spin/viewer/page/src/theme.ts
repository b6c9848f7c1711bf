// Light and dark. The style sheet has every colour, and canvases look them up here.

import { byId, element } from "./dom";

export const FONT = "12px system-ui, sans-serif";

const THEME = "spin-view-theme";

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

/** The browser may forbid storage, and then the choice lasts only as long as the page. */
function stored(use: (storage: Storage) => string | null | void) {
  try {
    return use(localStorage) ?? "";
  } catch {
    return "";
  }
}

export function watchTheme(changed: () => void) {
  const { style } = document.documentElement;
  style.colorScheme = stored((storage) => storage.getItem(THEME));
  dark.onchange = () => {
    colours.clear();
    changed();
  };
  byId("theme").onclick = () => {
    const isDark = style.colorScheme ? style.colorScheme === "dark" : dark.matches;
    // Choosing what the system prefers goes back to following the system.
    style.colorScheme = isDark !== dark.matches ? "" : isDark ? "light" : "dark";
    stored((storage) => storage.setItem(THEME, style.colorScheme));
    dark.dispatchEvent(new Event("change"));
  };
}
