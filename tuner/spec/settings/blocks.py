"""The blocks of a search file that have fixed keys. The descriptions reach editors through `tuner schema`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from tuner.core import objective
from tuner.core.conditions import parse_conditions
from tuner.errors import suggest
from tuner.record.values import KeyPath
from tuner.spec.files.scalars import without_quotes
from tuner.spec.settings.amounts import Amount, parse_amount, parse_bytes, parse_length, parse_time


def _whole(value: Any) -> Any:
    """Accepts a float such as 1e3 where an int is expected."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _switch(value: Any) -> Any:
    """Reads `true` as a block with its defaults, and `false` as no block."""
    if value is True:
        return {}
    if value is False:
        return None
    return value


def _listed(value: Any) -> Any:
    """Accepts a single item where a list is expected."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _condition(text: str) -> str:
    parse_conditions(text)
    return text


def _gpus(value: Any) -> Any:
    is_share = type(value) in (int, float) and value >= 0 and (value < 1 or value % 1 == 0)
    if value != "auto" and not is_share:
        raise ValueError(f"expected auto, a whole number or a fraction below 1, got {value!r}.")
    return value


def _cpus(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError(f"expected a whole number or a fraction below 1, got {value!r}. Round it.")
    return value


def _variables(value: Any) -> Any:
    """Returns variables by name, with None for one that is passed on. No error shows a value, as it may be secret."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        value = dict.fromkeys(value)
    if not isinstance(value, dict):
        raise ValueError("expected a list of names, like [HF_TOKEN], or a mapping of names to values.")
    variables = {}
    for name, text in value.items():
        if assigned := re.match(r"(\w*)\s*[=:]", str(name)):
            raise ValueError(f"{assigned[1]} has its value in its name. Write a mapping: {{{assigned[1]}: VALUE}}.")
        if type(text) not in (str, int, float, type(None)):
            raise ValueError(f"the value of {name} is not text. Put quotes around it.")
        variables[name] = text
        if text is not None:
            variables[name] = str(text)
    return variables


def _pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"this is not a regular expression: {error}. Check it, and put it in single quotes.") from None
    if groups != 1:
        raise ValueError(f"this has {groups} groups, and needs one around the number, like 'loss is (\\S+)'.")
    return text


def _use(value: Any) -> Any:
    if value in ("best", "last"):
        return value
    if isinstance(value, dict) and list(value) == ["mean_of_last"]:
        count = _whole(value["mean_of_last"])
        if type(count) is int and 1 <= count < 2**63:
            return {"mean_of_last": count}
    raise ValueError(f"expected best, last, or a count of evaluations like {{mean_of_last: 20}}, got {value!r:.80}.")


def _length_text(length: Amount) -> str | None:
    if length.is_unlimited:
        return None
    return str(length)


_AS_TEXT = WithJsonSchema({"type": "string"})
Span = Annotated[Amount, PlainValidator(parse_amount), PlainSerializer(str), _AS_TEXT]
Length = Annotated[Amount, PlainValidator(parse_length), PlainSerializer(_length_text), _AS_TEXT]
Delay = Annotated[
    Amount, PlainValidator(lambda text: parse_amount(text, allow_zero=True)), PlainSerializer(str), _AS_TEXT
]
Time = Annotated[Amount, PlainValidator(parse_time), PlainSerializer(str), _AS_TEXT]
Bytes = Annotated[int, PlainValidator(parse_bytes), PlainSerializer(lambda size: f"{size} B"), _AS_TEXT]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Positive = Annotated[float, Field(gt=0)]
_MEAN_OF_LAST = {
    "type": "object",
    "properties": {"mean_of_last": {"type": "integer", "minimum": 1}},
    "required": ["mean_of_last"],
    "additionalProperties": False,
}
Use = Annotated[Any, PlainValidator(_use), WithJsonSchema({"anyOf": [{"enum": ["best", "last"]}, _MEAN_OF_LAST]})]
Gpus = Annotated[Any, PlainValidator(_gpus), WithJsonSchema({"anyOf": [{"type": "number"}, {"const": "auto"}]})]


class Block(BaseModel):
    """A block of settings. Its keys are fixed, and its values are not converted between types."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _accept_quoted_values(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Reads `"1"` as 1 and `"true"` as true, but only for a setting that does not take that text."""
        try:
            return validate(value)
        except ValidationError:
            if not isinstance(value, str):
                raise
            return validate(without_quotes(value))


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
    series: Annotated[str, Field(min_length=1)] | None = _about("For a command: which of several series is the score")
    step: Annotated[str, Field(min_length=1)] | None = _about("The number beside a score that says how far training is")
    on_nan: Literal["diverge", "skip"] = _about("What a score that is not finite does to its trial", "diverge")
    also: Annotated[list[FurtherObjective], Field(max_length=8), BeforeValidator(_listed)] = _about(
        "Further objectives; the search looks for their Pareto front", []
    )
    subject_to: Annotated[list[Annotated[str, AfterValidator(_condition)]], BeforeValidator(_listed)] = _about(
        "Conditions on metrics, like `latency < 20`; a trial that breaks one never wins", []
    )

    @model_validator(mode="after")
    def _check_metrics_differ(self) -> Objective:
        names = [self.metric, *(each.metric for each in self.also)]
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


class Halving(Block):
    """The rungs of asynchronous successive halving (ASHA)."""

    first: Span | None = _about("The first rung; by default the first evaluation")
    last: Span | None = _about("No rung comes after this")
    factor: Annotated[float, Field(ge=1.5)] = _about("One trial in this many passes each rung", 3.0)


LIMITS = ("trials", "budget", "timeout", "target")  # the settings that end a search


class Search(Block):
    """How configs are chosen, and when the search ends."""

    method: Literal["auto", "tpe", "gp", "random", "grid", "queue"] = "auto"
    trials: Count | None = _about("The most trials, over the run's whole life")
    budget: Span | None = _about("Training summed over trials")
    timeout: Time | None = _about("Time spent searching, summed over resumes")
    target: float | None = _about("Stop once a trial's score reaches this")
    halving: Annotated[Halving | None, BeforeValidator(_switch)] = _about("Stop trials that trail the others")
    concurrency: Count | None = _about("The most trials at once; by default as many as fit")
    seed: Whole = 0
    trial_timeout: Time | None = _about("A trial fails once it has held a worker for this long")
    retries: Whole = _about("New seeds for a trial that diverges; 2 for a queue", 0)
    on_diverged: Literal["continue", "stop"] = _about("What the search does once the retries are spent", "continue")
    verify: bool = _about("Check that a resumed trial and the loaded winner are what was saved", True)
    confirm: Annotated[Confirm | None, BeforeValidator(_switch)] = _about("Retrain the best few on fresh seeds")
    learn_from: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = _about(
        "Earlier runs, or CSV files of results, that guide the sampler", []
    )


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
    cpu: Annotated[float, Field(ge=0.001), AfterValidator(_cpus)] = _about("For each rank", 1.0)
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


class Tracking(Block):
    """Where a search can be watched."""

    comet: Annotated[Comet | None, BeforeValidator(_switch)] = None
    tensorboard: bool = False
    dashboard: bool = _about("Start the Ray dashboard with embedded Ray", True)


class Environment(Block):
    """What workers need besides the task's folder."""

    packages: list[str] = _about("Local packages or modules outside the task's folder", [])
    pip: list[str] = _about("Requirements for Ray to install on each node", [])
    variables: Annotated[
        dict[str, str | None], BeforeValidator(_variables), WithJsonSchema({"type": ["array", "object"]})
    ] = _about("Names to pass on to workers, or a mapping with their values; values are never recorded", {})


class Settings(Block):
    """The blocks of a search file that are the same for every trial."""

    objective: Objective
    search: Search = Search()
    plateau: Annotated[Plateau | None, BeforeValidator(_switch)] = None
    resources: Resources = Resources()
    repeats: Repeats = Repeats()
    keep: Keep = Keep()
    tracking: Tracking = Tracking()
    environment: Environment = Environment()


B = TypeVar("B", bound=BaseModel)
_EXAMPLES = {
    "objective": "objective: {metric: accuracy, mode: max}",
    "metric": "metric: accuracy",
    "mode": "mode: max",
    "length": "length: 20 epochs",
}


def _keys_of(model: Any, path: KeyPath) -> list[str]:
    """Returns the keys of the block at a path inside a model."""
    for key in path:
        if isinstance(key, int):  # an index into a list of blocks
            continue
        annotation = model.model_fields[key].annotation
        model = next(each for each in (annotation, *get_args(annotation)) if hasattr(each, "model_fields"))
    return list(model.model_fields)


def _message_for(error: Mapping[str, Any], model: type[BaseModel]) -> str:
    """Turns one of pydantic's errors into a message that says what is wrong and how to fix it."""
    path = error["loc"]
    kind = error["type"]
    if kind == "extra_forbidden":
        return f"unknown key. {suggest(str(path[-1]), _keys_of(model, path[:-1]))}"
    if kind == "missing":
        return f"this key is required. Add it, like `{_EXAMPLES.get(str(path[-1]), path[-1])}`."
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "model_type":
        expected = f"expected a mapping of {', '.join(_keys_of(model, path))}"
        if path == ("environment",):  # its input may hold secrets
            return f"{expected}."
        return f"{expected}; got {error['input']!r:.80}."
    return f"{error['msg'].replace('Input should be', 'expected')}, got {error['input']!r:.80}."


def validated(model: type[B], data: Any) -> tuple[B | None, list[tuple[KeyPath, str]]]:
    """Validates data as a block of settings.

    Returns:
        The block and an empty list, or else None and the path and message of each error.
    """
    try:
        return model.model_validate(data), []
    except ValidationError as failure:
        return None, [(error["loc"], _message_for(error, model)) for error in failure.errors()]
