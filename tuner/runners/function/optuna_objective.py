"""Calls an Optuna objective with a real `optuna.Trial`.

The trial belongs to a study of its own in the worker. That study's sampler, pruner and storage pass everything on to
the driver, so Optuna's own code checks the calls, and the callbacks of optuna-integration find what they expect.
"""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NoReturn

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial, TrialState

from tuner.core import states
from tuner.core.decisions import Outcome
from tuner.errors import ReportError, TaskError
from tuner.methods.optuna.frozen import DIRECTIONS, distribution_of
from tuner.methods.optuna.study import STUDY, Storage, Study
from tuner.planning.attempts import Attempt
from tuner.planning.messages import Answer, Question, ReadStudy, ShouldPrune, Suggest
from tuner.record.events import ParamSuggested, StudyAttributesSet, TrialAttributesSet
from tuner.record.study import recordable, recordable_options
from tuner.record.text import counted, one_line
from tuner.runners.base import WorkerContext
from tuner.runners.reporter import Reporter
from tuner.runners.reports.attempt import ReportedAttempt
from tuner.runners.reports.metrics import as_number, numbers_among
from tuner.secrets.redaction import redact
from tuner.spec.settings.blocks import FurtherObjective, Objective

RETRY_SECONDS = 0.05  # between questions to a sampler that is still working
PassOn = Callable[[Callable[[], Outcome | None]], None]


def _described(distribution: BaseDistribution) -> dict[str, Any]:
    if isinstance(distribution, CategoricalDistribution):
        return {"options": recordable_options(distribution.choices)}
    described = recordable({key: getattr(distribution, key) for key in ("low", "high", "log", "step")})
    if isinstance(distribution, optuna.distributions.FloatDistribution) and distribution.step:
        described["step"] = float(distribution.step)
    return dict(described)


class _Elsewhere:
    """Stands for the line to the driver in a trial that was pickled."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise _in_another_process()


def _in_another_process() -> TaskError:
    return TaskError("Using a trial in another process is not supported. Call it in the objective's own process.")


class Line:
    """One trial's line to the driver. Any call raises TrialStopped once the attempt has to end.

    Args:
        context: The worker.
        attempt: What is being trained.
        reporter: Takes the events and the questions.
        reported: Takes the intermediate values.
        pass_on: Runs a call for the trial, from any thread, and ends the trial if the call gives an outcome.
    """

    def __init__(
        self, context: WorkerContext, attempt: Attempt, reporter: Reporter, reported: ReportedAttempt, pass_on: PassOn
    ) -> None:
        self.context = context
        self.attempt = attempt
        self._reported = reported
        self._reporter = reporter
        self._pass_on = pass_on
        self._pid = os.getpid()
        self._random = RandomSampler(seed=attempt.seed % 2**32)
        self._values: dict[str, Any] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Line:
        return self  # scikit-learn clones estimators with their callbacks

    def __reduce__(self) -> tuple[Any, ...]:
        return _Elsewhere, ()

    def tell(self, call: Callable[[], Outcome | None]) -> None:
        """Makes a call that reaches the driver."""
        if os.getpid() != self._pid:
            raise _in_another_process()
        self._pass_on(call)

    def report(self, value: float, step: int) -> None:
        """Records an intermediate value."""
        self.tell(partial(self._reported.report, {self.context.settings.objective.metric: value}, step=step))

    def set_on_trial(self, **attributes: Any) -> None:
        """Records attributes of the trial."""
        self.tell(partial(self._reporter.record, TrialAttributesSet, **recordable(attributes)))

    def set_on_study(self, **fields: Any) -> None:
        """Records attributes of the study, or that it is to stop."""
        self.tell(partial(self._reporter.send, StudyAttributesSet(**recordable(fields))))

    def ask(self, question: Question) -> Any:
        """Returns the planner's answer, which is None under `tuner train`."""
        answers: list[Answer] = []

        def ask_until_answered() -> Outcome | None:
            while not (decision := self._reporter.decision):
                if answer := self._reporter.query(question):
                    answers.append(answer)
                    return None
                time.sleep(RETRY_SECONDS)
            return decision.outcome()

        self.tell(ask_until_answered)
        if answers[0].error:
            raise ValueError(answers[0].error)
        return answers[0].value

    def should_prune(self) -> bool:
        """Returns the pruner's verdict. It has let the trial pass at the steps that are on record already."""
        return not self._reporter.is_replaying and bool(self.ask(ShouldPrune()))

    def value_of(self, name: str, distribution: BaseDistribution) -> Any:
        """Returns the trial's value for a parameter. Where no sampler chooses, it is the recorded one, or random."""
        if name in self._values:
            return self._values[name]
        dimension = _described(distribution)
        recorded = distribution_of(dimension)
        suggested = self.ask(Suggest(name, dimension))
        if suggested:
            value = suggested[name]
        else:
            nothing: Any = None
            drawn = self._random.sample_independent(nothing, nothing, name, recorded)
            value = self.attempt.params.get(name, recordable(drawn))
            self.tell(partial(self._reporter.record, ParamSuggested, name=name, value=value, dimension=dimension))
        if isinstance(distribution, CategoricalDistribution):
            value = distribution.choices[int(recorded.to_internal_repr(value))]
        self._values[name] = value
        return value


class _Sampler(RandomSampler):
    def __init__(self, line: Line) -> None:
        super().__init__()
        self._line = line

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._line.value_of(param_name, param_distribution)


class _Pruner(optuna.pruners.BasePruner):
    def __init__(self, line: Line) -> None:
        self._line = line

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        return self._line.should_prune()


class _Storage(Storage):
    """Holds the one trial, passes on what is written to it, and reads the rest of the study from the driver."""

    def __init__(self, name: str, directions: Sequence[str], line: Line) -> None:
        super().__init__(name, directions)
        self._line = line
        self.trial_id = super().create_new_trial(STUDY)
        self.get_trial(self.trial_id).number = line.attempt.number

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> NoReturn:
        raise TaskError("Adding trials from inside an objective is not supported. Use `runs`, or `tuner add`.")

    def set_trial_state_values(self, trial_id: int, state: TrialState, values: Any = None) -> NoReturn:
        raise TaskError("`study.tell` inside an objective is not supported. Return the value, or raise TrialPruned.")

    def set_trial_param(
        self, trial_id: int, param_name: str, param_value_internal: float, distribution: BaseDistribution
    ) -> None:
        self._line.value_of(param_name, distribution)  # Optuna asks no sampler where there is only one value
        super().set_trial_param(trial_id, param_name, param_value_internal, distribution)

    def set_trial_intermediate_value(self, trial_id: int, step: int, intermediate_value: float) -> None:
        self._line.report(intermediate_value, step)

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        super().set_trial_user_attr(trial_id, key, value)
        self._line.set_on_trial(user_attrs={key: value})

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        super().set_trial_system_attr(trial_id, key, value)
        self._line.set_on_trial(system_attrs={key: value})

    def set_study_user_attr(self, study_id: int, key: str, value: Any) -> None:
        super().set_study_user_attr(study_id, key, value)
        self._line.set_on_study(user_attrs={key: value})

    def get_study_user_attrs(self, study_id: int) -> dict[str, Any]:
        study = self._line.ask(ReadStudy())
        return dict(study[1] if study else super().get_study_user_attrs(study_id))

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        study = self._line.ask(ReadStudy())
        trials = study[0] if study else [self.get_trial(self.trial_id)]
        return copy.deepcopy([trial for trial in trials if states is None or trial.state in states])

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        return optuna.storages.BaseStorage.get_best_trial(self, study_id)  # which goes through all trials


class _Study(Study):
    def __init__(self, storage: _Storage, line: Line) -> None:
        super().__init__(storage, _Sampler(line), _Pruner(line))
        self._line = line

    def stop(self) -> None:
        self._line.set_on_study(stops=True)


def _as_metrics(returned: Any, names: list[str]) -> dict[str, float]:
    is_several = isinstance(returned, Sequence) and not isinstance(returned, str)
    values = [as_number(value) for value in (returned if is_several else [returned])]
    numbers = [value for value in values if value is not None]
    if len(numbers) < len(values):
        raise TaskError(f"The objective returned {returned!r:.80}, which is not a number.")
    if len(numbers) != len(names):
        raise ReportError(
            f"The objective returned {counted(len(numbers), 'value')}, and the search has "
            f"{counted(len(names), 'objective')}. Give a mode for each, like `objective: {{mode: [min, max]}}`."
        )
    return dict(zip(names, numbers, strict=True))


def _call(objective: Callable[[optuna.Trial], Any], line: Line) -> dict[str, float] | None:
    """Returns the objective's values as metrics, along with the user attributes that are numbers."""
    first = line.context.settings.objective
    objectives: list[Objective | FurtherObjective] = [first, *first.also]
    name = str(line.context.store).rstrip("/").rpartition("/")[2]
    storage = _Storage(name, [DIRECTIONS[objective.mode] for objective in objectives], line)
    trial = optuna.Trial(_Study(storage, line), storage.trial_id)
    try:
        returned = objective(trial)
    except optuna.TrialPruned as pruned:
        reason = one_line(redact(str(pruned))).removesuffix(".") or "the objective raised TrialPruned"
        line.tell(lambda: Outcome(states.TrialState.PRUNED, reason))
        return None
    user_attrs = storage.get_trial(storage.trial_id).user_attrs
    return numbers_among(user_attrs) | _as_metrics(returned, [objective.metric for objective in objectives])


def as_function(objective: Callable[[optuna.Trial], Any], line: Line) -> Callable[[dict[str, Any]], Any]:
    """Returns the objective as a function that takes a config, which it has no use for."""
    return lambda config: _call(objective, line)
