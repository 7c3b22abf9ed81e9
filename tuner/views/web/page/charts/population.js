// Charts of population-based training: who descends from whom, and the values that trained the winner.
import { axis, parameterAxis } from "charts/axes.js";
import { chart } from "charts/chart.js";
import { lines, trialMarkers } from "charts/marks.js";
import { colour } from "lib/theme.js";

// Gives each trial a row, below its parent and above the parent's earlier forks, so that no two lines cross.
function rowsOf(trials) {
  const rows = new Map();
  const place = (parent) => {
    const children = trials.filter(({ branch }) => branch.parent === parent);
    for (const { number } of children.sort((a, b) => b.branch.start - a.branch.start)) {
      rows.set(number, rows.size);
      place(number);
    }
  };
  place(null);
  return rows;
}

export function lineage(run) {
  const { unit, schedule } = run.parts.population;
  return chart("lineage", { label: "The trials' family tree", height: 380, inputs: [run] }, () => {
    const rows = rowsOf(run.trials);
    const limb = ({ number, branch: { parent, start, end } }, until = end) =>
      [[start, start, until], [rows.get(parent ?? number), rows.get(number), rows.get(number)]];
    const winnersPath = schedule.map((stage, index) => limb(run.trial(stage.trial), schedule[index + 1]?.at));
    const data = [
      lines(run.trials.map((trial) => limb(trial)), "pruned", 1),
      lines(winnersPath, "ink", 3, { name: "the winner's descent", showlegend: true }),
      ...trialMarkers(run.trials, (trial) => [trial.branch.end, rows.get(trial.number)]),
    ];
    return { data, layout: { xaxis: axis(unit), yaxis: { visible: false, autorange: "reversed" }, showlegend: true } };
  });
}

export function scheduleOf(run, parameter, index) {
  const { unit, schedule } = run.parts.population;
  return chart(`schedule-${index}`, { label: `The winner's ${parameter.label}`, height: 185, inputs: [run] }, () => {
    const values = schedule.map((stage) => parameter.value(run.trial(stage.trial)));
    const steps = {
      mode: "lines",
      x: [...schedule.map((stage) => stage.at), run.winner.branch.end],
      y: [...values, values.at(-1)],
      line: { shape: "hv", color: colour("accent"), width: 2.5 },
      hoverinfo: "x+y",
    };
    return { data: [steps], layout: { xaxis: axis(unit), yaxis: parameterAxis(parameter, values) } };
  });
}
