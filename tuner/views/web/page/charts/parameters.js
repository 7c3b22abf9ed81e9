// Charts of how the score depends on the parameters.
import { fittedMetricAxis, parameterAxis } from "charts/axes.js";
import { chart } from "charts/chart.js";
import { CROWDED, markers, rings, trialMarkers } from "charts/marks.js";
import { hasCrashed } from "lib/run.js";
import { colour } from "lib/theme.js";

// Spreads out the trials of one option, each by the same amount every time.
function jittered(parameter, trial, step = 0.618) {
  return parameter.value(trial) + (parameter.options ? 0.4 * (((trial.number * step) % 1) - 0.5) : 0);
}

// Crashed trials have no score, so they sit in a strip below.
export function scoreAgainst(run, selection, parameter, index) {
  const options = { label: `The score against ${parameter.label}`, height: 220, inputs: [selection, parameter] };
  return chart(`parameter-${index}`, options, () => {
    const active = selection.drawn.filter((trial) => parameter.value(trial) != null);
    const scored = active.filter((trial) => trial.score != null);
    const crashed = active.filter(hasCrashed);
    const place = (trial) => [jittered(parameter, trial), trial.score ?? 0];
    // One range for all parameters' charts, so that they can be compared.
    const scores = (selection.focus ?? selection.drawn).map((trial) => trial.score);
    const layout = {
      xaxis: parameterAxis(parameter, active.map(parameter.value)),
      yaxis: { ...fittedMetricAxis(run.objective, scores), title: undefined },
    };
    if (crashed.length) {
      layout.xaxis.anchor = "y2";
      layout.yaxis.domain = [0.12, 1];
      layout.yaxis2 = { domain: [0, 0.08], visible: false, range: [-1, 1] };
    }
    const data = [...trialMarkers(scored, place), ...trialMarkers(crashed, place, { yaxis: "y2" })];
    return { data: [...data, ...rings(run, selection, scored, place)], layout };
  });
}

// Two parameters against each other, with each trial coloured by its rank.
export function parameterPair(run, selection, across, up) {
  const options = { label: `${up.label} against ${across.label}`, height: 280, inputs: [selection, across, up] };
  return chart("pair", options, () => {
    const hasBoth = (trial) => across.value(trial) != null && up.value(trial) != null;
    const trials = selection.drawn.filter((trial) => trial.rank && hasBoth(trial)).reverse();
    const place = (trial) => [jittered(across, trial), jittered(up, trial, 0.755)];
    const marker = {
      size: trials.length > CROWDED ? 7 : 10,
      color: trials.map((trial) => 1 - trial.rank / run.trials.length),
      colorscale: ["worst", "middling", "best"].map((name, index) => [index / 2, colour(name)]),
      cmin: 0,
      cmax: 1,
    };
    const data = [markers(trials, place, "trials", marker), ...rings(run, selection, trials, place)];
    const [xaxis, yaxis] = [across, up].map((parameter) => parameterAxis(parameter, trials.map(parameter.value)));
    return { data, layout: { xaxis, yaxis } };
  });
}
