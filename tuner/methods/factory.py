"""Puts together the sampler and the scheduler that a search file asks for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tuner.errors import InputError
from tuner.methods.base_config import nearest_to_base
from tuner.methods.history import History
from tuner.methods.limits import Limits
from tuner.methods.optuna.host import Host
from tuner.methods.reference import Reference
from tuner.methods.samplers.base import GridSampler, RandomSampler, Sampler
from tuner.methods.schedulers.asha import StoppingAsha
from tuner.methods.schedulers.base import FifoScheduler, Scheduler
from tuner.methods.schedulers.mutation import Mutator
from tuner.methods.schedulers.pbt import PopulationBasedTraining
from tuner.methods.schedulers.promotion import PromotionAsha
from tuner.methods.schedulers.rungs import Rungs
from tuner.record.state import RunState
from tuner.record.trials import TrialRecord
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.blocks import EXHAUSTIVE

if TYPE_CHECKING:
    from tuner.methods.optuna.pruner import OptunaPruner
    from tuner.methods.optuna.sampler import OptunaSampler
    from tuner.methods.surrogate.model import Surrogate

OLDEST_OPTUNA = (5, 1)  # as in pyproject.toml


@dataclass(frozen=True)
class Method:
    """A search method: a sampler, the history that it learns from, and a scheduler."""

    sampler: Sampler
    history: History
    scheduler: Scheduler
    reference: Reference
    rungs: Rungs | None  # which the scheduler keeps up to date
    surrogate: Surrogate | None  # which only `auto` has
    study: OptunaSampler | None = None  # the sampler, or the one inside it, if that is Optuna's
    pruner: OptunaPruner | None = None  # the scheduler, if that is Optuna's

    def observe(self, trial: TrialRecord) -> None:
        """Takes note of a trial that is new or has changed."""
        self.reference.observe(trial)
        self.history.observe(trial)
        self.scheduler.observe(trial)
        if self.study:
            self.study.observe(trial)


def build_method(spec: SearchFile, state: RunState, limits: Limits, host: Host) -> Method:
    """Returns the method that the file names."""
    method = _plain_method(spec, state, limits, host)
    if not spec.earlier or spec.settings.search.method in EXHAUSTIVE:
        return method
    from tuner.methods.samplers.transfer import TransferSampler
    from tuner.methods.surrogate.earlier_searches import EarlierSearches
    from tuner.methods.surrogate.encoding import Encoding

    earlier = EarlierSearches(spec.earlier, Encoding(spec.configs.space))
    return replace(method, sampler=TransferSampler(method.sampler, earlier, method.surrogate))


def _check_optuna_version() -> None:
    """Raises InputError if a package that was installed after tuner has brought an older Optuna."""
    from optuna import __version__ as version

    if tuple(map(int, version.split(".")[:2])) < OLDEST_OPTUNA:
        oldest = ".".join(map(str, OLDEST_OPTUNA))
        fix = "Uninstall what holds it back, such as hydra-optuna-sweeper, and run `pip install --upgrade optuna`."
        raise InputError(f"Optuna {version} is installed, and tuner needs {oldest} or later. {fix}")


def _optuna_parts(
    spec: SearchFile, state: RunState, history: History, host: Host
) -> tuple[OptunaSampler | None, OptunaPruner | None]:
    """Returns the search's sampler and its pruner, each only if it is Optuna's."""
    search = spec.settings.search
    is_built_in = search.method in ("tpe", "gp")
    if not (is_built_in or search.sampler or search.pruner):
        return None, None
    _check_optuna_version()
    from tuner.methods.optuna.built_in import BuiltInSampler
    from tuner.methods.optuna.classes import named_pruner, named_sampler
    from tuner.methods.optuna.pruner import OptunaPruner
    from tuner.methods.optuna.sampler import OptunaSampler
    from tuner.methods.optuna.space import OptunaSpace

    space = OptunaSpace(spec.configs, history)
    sampler = BuiltInSampler(spec, space.weighted) if is_built_in else named_sampler(spec, len(state.trials))
    pruner = named_pruner(spec)
    return (
        None if sampler is None else OptunaSampler(sampler, pruner, spec, state, space, host),
        None if pruner is None else OptunaPruner(pruner, spec.name, state, space, host),
    )


def _plain_method(spec: SearchFile, state: RunState, limits: Limits, host: Host) -> Method:
    """Returns the method without `search.learn_from`."""
    search = spec.settings.search
    history = History(spec.configs, state)
    reference = Reference(state)
    rungs: Rungs | None = None
    if search.halving and state.tradeoffs:
        from tuner.methods.schedulers.tradeoff_rungs import TradeoffRungs

        rungs = TradeoffRungs(state, search, reference)
    elif search.halving:
        rungs = Rungs(state, search, reference)
    study, pruner = _optuna_parts(spec, state, history, host)
    scheduler: Scheduler = pruner or FifoScheduler()
    if rungs:
        scheduler = PromotionAsha(rungs, state, limits) if search.method == "auto" else StoppingAsha(rungs)
    if search.method == "pbt":
        scheduler = PopulationBasedTraining(state, limits, Mutator(spec.configs, state))
    sampler: Sampler
    surrogate = None
    # NumPy, SciPy and Optuna take a second to import, so only the methods that use them do.
    if search.method == "auto" and state.tradeoffs:
        from tuner.methods.samplers.tradeoffs import TradeoffSampler
        from tuner.methods.surrogate.model import Surrogate
        from tuner.methods.surrogate.tradeoffs import TradeoffModel

        surrogate = Surrogate(history)
        sampler = TradeoffSampler(TradeoffModel(surrogate, state))
    elif search.method == "auto":
        from tuner.methods.samplers.auto import AutoSampler
        from tuner.methods.surrogate.model import Surrogate

        surrogate = Surrogate(history)
        sampler = AutoSampler(surrogate, limits, nearest_to_base(spec.configs))
    elif study:
        sampler = study
    else:
        sampler = GridSampler(spec.configs) if search.method == "grid" else RandomSampler()
    return Method(sampler, history, scheduler, reference, rungs, surrogate, study, pruner)
