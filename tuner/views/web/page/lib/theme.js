// Light or dark: the system's choice, unless the address has another.
import * as address from "lib/address.js";
import { redraw } from "lib/dom.js";

const root = document.documentElement;
const preference = matchMedia("(prefers-color-scheme: dark)");
preference.addEventListener("change", redraw);

export const theme = () => address.get("theme") ?? (preference.matches ? "dark" : "light");
export const toggleTheme = () => address.change({ theme: theme() === "dark" ? "light" : "dark" });

export function applyTheme() {
  if (root.dataset.theme !== theme()) root.dataset.theme = theme();
}

// Returns one of the style sheet's colours, for a canvas or a chart.
export const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();

// The name of the colour that tells one of several runs, cards or picked trials from the others.
export const seriesColour = (index) => `series-${index % 6}`;
