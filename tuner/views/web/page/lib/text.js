// Numbers as short text, in the way that the terminal shows them.

export function numberText(number, digits) {
  const size = Math.abs(number);
  if (size >= 10 ** digits && size < 1e9) return number.toFixed(0);
  const rounded = Number(number.toPrecision(digits));
  return size && (size < 1e-4 || size >= 1e9) ? rounded.toExponential() : String(rounded);
}

export function scoreText(score, spread) {
  if (score == null) return "–";
  return spread == null ? numberText(score, 5) : `${numberText(score, 5)} ± ${numberText(spread, 2)}`;
}

export function valueText(value) {
  if (typeof value !== "number") return value ?? "";
  return Number.isSafeInteger(value) ? String(value) : numberText(value, 4);
}

export function durationText(seconds) {
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 100) return `${seconds.toFixed(0)} s`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(0)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function sizeText(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${numberText(bytes / 1000 ** power, 3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function agoText(time) {
  const seconds = Date.now() / 1000 - time;
  if (seconds < 100) return "just now";
  return seconds < 86400 ? `${durationText(seconds)} ago` : new Date(1000 * time).toLocaleDateString();
}

const grouped = new Intl.NumberFormat("en");

export const countText = (count) => grouped.format(count);
export const counted = (count, noun) => `${countText(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percentText = (share) => `${Math.round(100 * share)}%`;
export const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
export const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
export const trainedText = (trial) =>
  trial.progress == null ? counted(trial.evaluations, "report") : percentText(trial.progress);
