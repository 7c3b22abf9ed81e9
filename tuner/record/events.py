"""Everything that can happen in a run. The ledger is a list of these, and all else is computed from it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, dataclass_transform

from tuner.core.cards import Card
from tuner.core.files import MediaFile, SavedFile
from tuner.core.objective import Objective
from tuner.core.progress import START, Progress
from tuner.core.series import Series
from tuner.core.states import AttemptKind, Cause, CheckKind, CheckOutcome, Phase, SearchState, TrialState
from tuner.secrets.placeholders import map_texts
from tuner.secrets.redaction import redact

Numbers = dict[str, float | None]  # None stands for a number that is not finite
E = TypeVar("E", bound="Event")


@dataclass_transform(kw_only_default=True, frozen_default=True)
def _event(kind: type[E]) -> type[E]:
    """Declares a dataclass that only mypy holds frozen.

    Every command defines all kinds of event and makes thousands, and a frozen dataclass takes three times as long
    for both.
    """
    return dataclass(kw_only=True, eq=False, repr=False)(kind)


@_event
class Event:
    """One line of the ledger."""

    time: float = 0.0  # set as it is recorded

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


def redacted(event: E) -> E:
    """Returns the event without the secrets in its free text. Its configs have had placeholders since loading."""
    free_text = ("reason", "traceback", "error", "message", "warm_starts", "why_fixed")
    texts = {name: map_texts(value, redact) for name in free_text if (value := getattr(event, name, None))}
    return replace(event, **texts) if texts else event


@_event
class UnknownEvent(Event):
    """A line that this release cannot read, though it is not damaged."""

    kind: str


@_event
class DriverStarted(Event):
    """A `tune-run` took the run over, with this search file and this code."""

    line: int = 0  # its own place in the ledger, which no other driver shares
    task: str
    command: list[str] | None = None  # its words, where a command takes the place of a task
    has_own_loop: bool = False  # it is a function or a command, and not a Task
    base: dict[str, Any]
    written_base: dict[str, Any]  # before its references were resolved
    space: dict[str, Any]  # a description of each dimension
    written_space: dict[str, Any]
    loop: dict[str, Any]  # the settings that scores depend on
    objective: Objective
    settings: dict[str, Any]
    overrides: dict[str, Any] = field(default_factory=dict)  # from the command line, by their dotted keys
    arguments: dict[str, Any] | None = None  # how a command is given its values, as `Passing` has it
    configs: int | None = None  # the most trials that the space and `runs` give, if that is finite
    scratch: str = ""  # the temporary folder, on the driver's machine, with the frozen state of the user's folder
    # Where the code came from. A simulation has none.
    folder: str = ""
    search_file: str = ""
    folder_from_run: str | None = None
    root_from_folder: str = "."
    git: dict[str, Any] | None = None
    code: str = ""  # the path of its archive
    source: str = ""  # a digest of its source files
    is_source_python_only: bool = False  # the digest leaves out the other scripts that a command names
    code_changed: bool = False
    packages: dict[str, str] = field(default_factory=dict)


@_event
class SearchEnded(Event):
    """The driver stopped, with the search finished, failed or interrupted."""

    state: SearchState
    reason: str
    traceback: str | None = None  # of the sampler or the pruner that stopped it


@_event
class Cleaned(Event):
    """`tuner clean` frees the saved state of these trials. The events that follow name the files."""

    trials: list[int]


@_event
class ConfirmationStarted(Event):
    """The search is over, and these trials' configs are retrained on these seeds."""

    finalists: list[int]
    baseline: int | None  # one of the finalists
    seeds: list[int]
    reserved: dict[str, float] = field(default_factory=dict)  # what the budget and the timeout kept back for it


@_event
class RungsChanged(Event):
    """Finished curves have changed the rungs at which halving judges trials. Each is given as a share of the length."""

    dropped: list[float]  # ranks there have misled
    kept: list[float]


@_event
class RequestAnswered(Event):
    """The driver has acted on a `tuner stop` or a `tuner add`, or has refused it."""

    request: str  # the name of its file
    action: str  # `stop` or `add`
    trial: int | None = None  # a stop without one is for the whole search
    error: str | None = None


@_event
class CardUsed(Event):
    """Workers have held a GPU for these seconds more. Whatever the card cannot say is None."""

    card: Card
    seconds: float
    utilisation: float | None = None  # the mean, from 0 to 1
    peak_bytes: int | None = None  # of the whole card
    joules: float | None = None
    trials: int = 0  # the most at once


@_event
class PackingChanged(Event):
    """A card may now run this many trials at once."""

    card: str  # its key
    trials: int
    reason: str
    gains: dict[str, float] = field(default_factory=dict)  # the throughput by number of trials, relative to the lowest


@_event
class StudyTrialAdded(Event):
    """The study of an Optuna sampler has a new trial: one of the run's, or a suggestion that is not trained."""

    number: int  # in the study
    trial: int | None = None  # in the run
    params: dict[str, Any] = field(default_factory=dict)  # as the sampler knows them
    # Of a suggestion that is not trained:
    system_attrs: dict[str, Any] = field(default_factory=dict)
    repeats: int | None = None  # the study's trial that had these values first; without one, they break a constraint


@_event
class StudyAttributesSet(Event):
    """An Optuna sampler, pruner or objective has written to its study."""

    user_attrs: dict[str, Any] = field(default_factory=dict)
    system_attrs: dict[str, Any] = field(default_factory=dict)
    stops: bool = False  # it has called `study.stop`


@_event
class TrialEvent(Event):
    """Something that happened to one trial."""

    trial: int


@_event
class TrialCreated(TrialEvent):
    """A config was chosen."""

    name: str | None
    source: str  # `runs`, `base`, `added`, `confirm`, `learn_from`, `random`, or the method that suggested it
    params: dict[str, Any]
    point: dict[str, Any] | None  # where the sampler drew it
    changes: list[Any]  # the pairs of a path and a value that turn the base into its config
    loop: dict[str, Any]
    seeds: list[int]  # one for each repeat
    confirms: int | None = None  # the trial whose config this one retrains on a fresh seed
    has_default_plateau: bool = False  # the search file had no `plateau` key
    parent: int | None = None  # the trial from whose latest checkpoint this one starts


@_event
class FilesReleased(TrialEvent):
    """The run no longer counts on these files, so they may be deleted."""

    paths: list[str]


@_event
class FilesDeleted(TrialEvent):
    """`keep.disk` had no room for these files, which a script wrote."""

    paths: list[str]
    size: int  # in bytes


@_event
class PassedOver(TrialEvent):
    """The trial would win, but has no model and cannot get one. It ranks behind the others until it starts again."""

    reason: str


@_event
class StateChanged(TrialEvent):
    """An attempt ended, or a paused trial was pruned."""

    state: TrialState
    reason: str | None = None
    cause: Cause | None = None
    traceback: str | None = None
    repeat: int | None = None  # None if no attempt ended
    at: Progress | None = None
    repeat_ended: TrialState | None = None  # how the repeat ended, if it has


@_event
class RepeatEvent(TrialEvent):
    """Something that happened in one of a trial's folds or seeds."""

    repeat: int
    restarts: int = 0  # how often the repeat had been wiped and started again


@_event
class AttemptStarted(RepeatEvent):
    """A worker was given the trial."""

    kind: AttemptKind
    slot: int
    leaves_loose_model: bool = False  # nothing stores the script's saves, so its model is whatever files it leaves


@_event
class AttemptMeasured(RepeatEvent):
    """What the trial's latest attempt has taken so far. Only an attempt on a GPU is measured."""

    cards: list[str]  # their keys
    peak_bytes: int | None = None  # of its own memory, on its fullest card
    seconds: dict[str, float] = field(default_factory=dict)  # by `Activity`


@_event
class Restarted(RepeatEvent):
    """A trial was reopened. With a seed, the repeat is wiped and trains from its start."""

    reason: str
    seed: int | None = None
    checkpoint: str | None = None  # the path that it resumes from otherwise
    retry: int | None = None  # which of `search.retries` this is
    is_rescored: bool = False  # the command runs on, and its scores are read again from another series


@_event
class SeriesChosen(RepeatEvent):
    """A command's trial takes its scores from this series. The first that is settled is the run's, unless overtaken."""

    series: Series
    is_settled: bool = False  # until then, a better one may still appear and take its place


@_event
class ParamSuggested(RepeatEvent):
    """An Optuna objective has asked for a value. The trial keeps it in all its repeats and attempts."""

    name: str
    value: Any
    dimension: dict[str, Any]  # its `options`, or its `low`, `high`, `log` and `step`


@_event
class TrialAttributesSet(RepeatEvent):
    """An Optuna sampler, pruner or objective has written to the trial."""

    user_attrs: dict[str, Any] = field(default_factory=dict)
    system_attrs: dict[str, Any] = field(default_factory=dict)
    was_told: bool = False  # the sampler has heard how it ended


@_event
class ModelBuilt(RepeatEvent):
    """The task was set up for the first time."""

    parameters: int  # that are trainable
    warm_starts: list[dict[str, Any]]
    device: str | None = None  # like `cuda:0 (NVIDIA H100)`
    rate: float | None = None  # the learning rate before training, under a schedule that the config does not declare


@_event
class Measured(RepeatEvent):
    """Numbers and files that the trial gave."""

    metrics: Numbers | None
    files: dict[str, MediaFile] = field(default_factory=dict)
    at: Progress = START


@_event
class Logged(Measured):
    """Training metrics. They are kept apart from the ledger, since no decision depends on them."""

    histograms: dict[str, Any] = field(default_factory=dict)


@_event
class EvaluatedBefore(Measured):
    """The evaluation before training, which gives no score."""


@_event
class Evaluated(Measured):
    """An evaluation during training."""

    score: float | None
    weights: SavedFile | None = None  # saved if this evaluation now gives the trial its score
    is_unsaved: bool = False  # it has no weights and an earlier one has, so the result stays with those
    infinite: dict[str, int] = field(default_factory=dict)  # the sign of each metric that is None for being infinite
    is_returned: bool = False  # a function returned the score, which then stands whatever it reported before
    weights_score: float | None = None  # that of the report whose checkpoint goes with a returned score
    rate: float | None = None  # the learning rate, where that is known
    phase: Phase | None = None  # of the schedule, where a task says


@_event
class FinalEvaluated(Measured):
    """The final evaluation of the weights that gave the score. If it failed, it has an error and no metrics."""

    error: str | None = None
    traceback: str | None = None


@_event
class CheckpointSaved(RepeatEvent):
    """The trial can resume from here."""

    file: SavedFile
    at: Progress


@_event
class ModelSaved(RepeatEvent):
    """A script has saved these files by itself. They and the evaluation that they earned are now its result."""

    file: SavedFile
    evaluation: int  # its index in the repeat


@_event
class SnapshotSaved(RepeatEvent):
    """A schedule saved the weights, as a member of an ensemble."""

    file: SavedFile


@_event
class KeysProbed(RepeatEvent):
    """The trial's checkpoint was loaded under other values, to see which keys a fork may change."""

    why_fixed: dict[str, str | None]  # by the id of each dimension; None if a fork may change it
    temporary: list[str] = field(default_factory=list)  # the ids for which that None holds only up to this checkpoint
    noisy_paths: list[str] = field(default_factory=list)  # of the plain values in which two equal setups differ


@_event
class Checked(RepeatEvent):
    """The safety net made one of its checks."""

    kind: CheckKind
    outcome: CheckOutcome
    of: str | None  # the path of the checkpoint or the weights
    message: str | None = None
    attributes: list[str] | None = None  # the task's values that it suspects
