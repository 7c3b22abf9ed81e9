"""The blocks of a search file that have fixed keys. The descriptions reach editors through `tuner schema`."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from tuner.core import objective
from tuner.core.progress import Progress
from tuner.spec.settings.amounts import Amount
from tuner.spec.settings.types import (
    Bytes,
    Condition,
    Count,
    Cpus,
    Delay,
    Gpus,
    Instance,
    Length,
    Pattern,
    Positive,
    Span,
    Text,
    Time,
    Use,
    Variables,
    Whole,
    as_list,
    as_switch,
)
from tuner.spec.settings.validation import Block


def _about(description: str, default: Any = None) -> Any:
    """Returns a setting with a description and a default."""
    return Field(default, description=description)


class FurtherObjective(Block):
    """A metric that is traded off against the objective."""

    metric: str = Field(min_length=1, description="A number that the evaluation returns")
    mode: Literal["max", "min"]


class Objective(Block):
    """The metric that the search optimises."""

    metric: str = Field(min_length=1, description="A number that the evaluation returns")
    mode: Literal["max", "min"]
    use: Use = _about("Which evaluations give a trial its score", "best")
    pattern: Pattern | None = _about("For a command: a regular expression whose one group is the metric's value")
    series: Text | None = _about("For a command: which of several series is the score")
    step: Text | None = _about("The number beside a score that says how far training is")
    on_nan: Literal["diverge", "skip"] = _about("What a score that is not finite does to its trial", "diverge")
    also: Annotated[list[FurtherObjective], Field(max_length=8), BeforeValidator(as_list)] = _about(
        "Further objectives; the search looks for their Pareto front", []
    )
    subject_to: Annotated[list[Condition], BeforeValidator(as_list)] = _about(
        "Conditions on metrics, like `latency < 20`; a trial that breaks one never wins", []
    )

    @model_validator(mode="after")
    def _check_metrics_differ(self) -> Objective:
        names = [self.metric, *(further.metric for further in self.also)]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"{name!r} is an objective twice. Remove it from `also`.")
        return self

    @property
    def primary(self) -> objective.Objective:
        """The objective that gives trials their scores."""
        return objective.Objective(self.metric, self.mode, self.use)


class Confirm(Block):
    """Retraining the best configs on fresh seeds, to tell skill from luck."""

    top: Annotated[Count, Field(le=100)] = _about("How many of the best trials are retrained, with the baseline", 3)
    seeds: Annotated[Count, Field(le=100)] = _about("How many fresh seeds each of them gets", 3)


MIN_FACTOR = 1.5  # between rungs


class Halving(Block):
    """The rungs of asynchronous successive halving (ASHA)."""

    first: Span | None = _about("The first rung; by default the first evaluation")
    last: Span | None = _about("No rung comes after this")
    factor: Annotated[float, Field(ge=MIN_FACTOR)] = _about("One trial in this many passes each rung", 3.0)


EXHAUSTIVE = ("grid", "queue")  # the methods that train each config to its end, and need no limit
LIMITS = ("trials", "budget", "timeout", "target")  # the settings that end a search


class Search(Block):
    """How configs are chosen, and when the search ends."""

    method: Literal["auto", "tpe", "gp", "random", "grid", "queue", "pbt", "optuna"] = "auto"
    trials: Count | None = _about("The most trials, over the run's whole life")
    budget: Span | None = _about("Training summed over trials")
    timeout: Time | None = _about("Time spent searching, summed over resumes")
    target: float | None = _about("Stop once a trial's score reaches this")
    halving: Annotated[Halving | None, BeforeValidator(as_switch)] = _about("Stop trials that trail the others")
    sampler: Instance | None = _about("Any Optuna sampler, like {class: optuna.samplers.CmaEsSampler, sigma0: 0.2}")
    pruner: Instance | None = _about("Any Optuna pruner, in place of halving")
    concurrency: Count | None = _about("The most trials at once; by default as many as fit")
    seed: Whole = 0
    trial_timeout: Time | None = _about("A trial fails once it has held a worker for this long")
    retries: Whole = _about("New seeds for a trial that diverges; 2 for a queue", 0)
    on_diverged: Literal["continue", "stop"] = _about("What the search does once the retries are spent", "continue")
    verify: bool = _about("Check that a resumed trial and the loaded winner are what was saved", True)
    confirm: Annotated[Confirm | None, BeforeValidator(as_switch)] = _about("Retrain the best few on fresh seeds")
    learn_from: Annotated[list[Text], BeforeValidator(as_list)] = _about(
        "Earlier runs, or CSV files of results, that guide the sampler", []
    )
    population: Annotated[int, Field(ge=2, le=10_000)] = _about("Under pbt: how many models train side by side", 8)
    exploit_every: Span | None = _about("Under pbt: how often the worst are replaced; by default at each evaluation")

    def generation(self, at: Progress, evaluations: int) -> int:
        """Returns how many intervals of `exploit_every` a trial has finished at its evaluation of this number."""
        return self.exploit_every.times_passed(at) if self.exploit_every else evaluations


class Loop(Block):
    """How one trial is trained and evaluated."""

    length: Length = Field(description="Required for a Task; a function or a command may go without")
    evaluate_every: Span = _about("Default: 1 epoch", Amount(1, "epochs"))
    evaluate_first: bool = _about("Also evaluate before training", False)
    log_every: Span | None = _about("Default: at each evaluation, and every 10 s")
    histograms: bool = _about("Log histograms of weights and gradients", False)
    checkpoint_every: Span | None = _about("Default: every minute, or less often if saving is slow")
    accumulate: Count = _about("Batches in one update", 1)
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    compile: Literal[False, True, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = False
    graph: bool = _about("Replay a task's whole update as a CUDA graph", False)
    kernels: Literal["default", "benchmark", "deterministic"] = "default"
    sync_batchnorm: bool = _about("Share batch statistics between a trial's ranks", False)
    diverge_after: Count = _about("Skipped updates in a row that mean divergence", 10)
    final: Literal["all", "best", "none"] = _about("Which trials get a final evaluation", "all")
    seed: Whole | None = _about("Default: from the search's seed and the trial's number")


# The loop settings that a score depends on. The others may change when a run resumes.
SCORING_KEYS = (
    "length",
    "evaluate_every",
    "accumulate",
    "precision",
    "clip_norm",
    "clip_value",
    "sync_batchnorm",
    "seed",
)


class Plateau(Block):
    """The rule that ends a trial whose score has stopped moving."""

    beta: Annotated[float, Field(ge=0, lt=1)] = _about("The weight of the past in the moving average", 0.75)
    ewma_delta: Positive | None = _about("Absolute; by default a share of the scores' own scale")
    step_delta: Positive | None = _about("Absolute; by default a share of the scores' own scale")
    after: Delay | None = _about("No evaluation is flat before this")
    patience: Count = _about("Flat evaluations in a row that end the trial", 3)


class Resources(Block):
    """What each trial asks of the cluster."""

    workers: Count = _about("Ranks in a trial", 1)
    cpu: Cpus = _about("For each rank", 1.0)
    gpu: Gpus = "auto"


class Repeats(Block):
    """Training each config on several folds or seeds."""

    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    seeds: Annotated[int, Field(ge=1, le=1000)] | None = None

    @property
    def count(self) -> int:
        """The number of times that each config is trained."""
        return self.folds or self.seeds or 1


class Keep(Block):
    """Which weights and checkpoints are kept."""

    best: Count = _about("Trials whose weights are kept", 3)
    disk: Bytes = _about("For weights, checkpoints and what scripts write; default: 20 GB", 20 * 10**9)
    checkpoints: Whole = _about("The last checkpoints to keep of each trial whose weights are kept", 0)


class Comet(Block):
    """Logging to Comet."""

    project: str | None = _about("Default: Comet's own setting, or the search's name")
    workspace: str | None = None
    offline: bool = False
    notify: Literal["none", "search", "trial"] = _about("Notify when the search ends, or each trial too", "search")
    upload_weights: bool = _about("Upload the winner's weights", False)


class Wandb(Block):
    """Logging to W&B."""

    project: str | None = _about("Default: W&B's own setting, or the search's name")
    entity: str | None = _about("The user or the team; default: W&B's own setting")
    offline: bool = _about("Only write W&B's files into the run's folder", False)


class Mlflow(Block):
    """Logging to MLflow."""

    uri: str | None = _about("The tracking server or store; default: MLflow's own setting")
    experiment: str | None = _about("Default: MLFLOW_EXPERIMENT_NAME, or the search's name")


class Tracking(Block):
    """Where a search can be watched."""

    comet: Annotated[Comet | None, BeforeValidator(as_switch)] = None
    wandb: Annotated[Wandb | None, BeforeValidator(as_switch)] = None
    mlflow: Annotated[Mlflow | None, BeforeValidator(as_switch)] = None
    tensorboard: bool = False
    dashboard: bool = _about("Start the Ray dashboard with embedded Ray", True)

    def missing_packages(self) -> list[tuple[tuple[str, ...], str]]:
        """Returns the path and the message of an error for each tracker that is on and not installed."""
        faults: list[tuple[tuple[str, ...], str]] = []
        for key in ("wandb", "mlflow"):
            # A folder of logs that is named `wandb` would import too, but has no origin.
            if getattr(self, key) and not getattr(find_spec(key), "origin", None):
                faults.append(((key,), f"{key} is not installed. Run `pip install 'tuner[{key}]'`, or remove this."))
        return faults


class Environment(Block):
    """What workers need besides the task's folder."""

    packages: list[str] = _about("Local packages or modules outside the task's folder", [])
    pip: list[str] = _about("Requirements for Ray to install on each node", [])
    variables: Variables = _about(
        "Names to pass on to workers, or a mapping with their values; values are never recorded", {}
    )


class Settings(Block):
    """The blocks of a search file that are the same for every trial."""

    objective: Objective
    optuna: Text | None = _about("In place of task and space: an Optuna objective, like train.py:objective")
    search: Search = Search()
    plateau: Annotated[Plateau | None, BeforeValidator(as_switch)] = None
    resources: Resources = Resources()
    repeats: Repeats = Repeats()
    keep: Keep = Keep()
    tracking: Tracking = Tracking()
    environment: Environment = Environment()
