// The axes that the charts share.
import { areLevel } from "lib/run.js";
import { numberText, shortened } from "lib/text.js";

const MAX_LINEAR_RATIO = 30; // between the largest loss and the smallest, beyond which the axis is logarithmic

// Returns users' text as a label. Plotly reads a subset of HTML there.
export const label = (text, most = 80) =>
  shortened(text, most).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export function axis(title, options) {
  return { title: { text: label(title), standoff: 8, font: { size: 12 } }, ...options };
}

// Returns the lowest and the highest of the values that are known, or an empty list.
export function extent(values) {
  const known = values.filter((value) => value != null);
  if (!known.length) return [];
  return [known.reduce((low, value) => Math.min(low, value)), known.reduce((high, value) => Math.max(high, value))];
}

// Whether a few exploded losses would flatten the rest on a linear axis.
export const needsLog = (mode, [low, high]) => mode === "min" && low > 0 && high > MAX_LINEAR_RATIO * low;

export function logTicks([low, high]) {
  // Plotly's own ticks on such an axis show only their first digits.
  if (high < 3 * low) {
    const ticktext = [...new Set([low, Math.sqrt(low * high), high].map((tick) => numberText(tick, 3)))];
    return { type: "log", tickvals: ticktext.map(Number), ticktext };
  }
  let leads = [1, 2, 3, 5, 7];
  if (high > 300 * low) leads = [1];
  else if (high > 10 * low) leads = [1, 3];
  const first = Math.floor(Math.log10(low));
  const last = Math.ceil(Math.log10(high));
  const ticks = [];
  for (let power = first; power <= last; power += Math.ceil((last - first + 1) / 7)) {
    ticks.push(...leads.map((lead) => Number(`${lead}e${power}`)));
  }
  return { type: "log", tickvals: ticks, ticktext: ticks.map((tick) => numberText(tick, 1)) };
}

export function metricAxis({ metric, mode }, values) {
  const [low, high] = extent(values);
  if (needsLog(mode, [low, high])) return axis(metric, logTicks([low, high]));
  if (low && areLevel(low, high)) return axis(metric, { type: "linear", range: extent([0.99 * low, 1.01 * low]) });
  return axis(metric, { type: "linear" });
}

// The same axis, with a range that just holds these values, whatever else is drawn.
export function fittedMetricAxis(objective, values) {
  const fitted = metricAxis(objective, values);
  const [low = 0, high = 1] = fitted.type === "log" ? extent(values).map(Math.log10) : extent(values);
  const margin = 0.08 * (high - low || 1);
  return { range: [low - margin, high + margin], ...fitted };
}

export function parameterAxis(parameter, values) {
  if (parameter.options) {
    const tickvals = parameter.options.map((_, index) => index);
    const ticktext = parameter.options.map((option) => label(option, 22));
    return axis(parameter.label, { type: "linear", tickvals, ticktext, range: [-0.5, tickvals.length - 0.5] });
  }
  const [low, high] = extent(values);
  if (parameter.is_log && low) return axis(parameter.label, logTicks([low, high]));
  const hasFewSteps = values.every(Number.isInteger) && high - low < 8;
  return axis(parameter.label, { type: "linear", dtick: hasFewSteps ? 1 : undefined });
}

// Returns the name of the unit that suits a time, and the seconds in it.
export function timeUnit(seconds) {
  if (seconds > 7200) return ["hours", 3600];
  return seconds > 300 ? ["minutes", 60] : ["seconds", 1];
}
