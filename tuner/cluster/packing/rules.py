"""Which searches may share their cards, and what running more trials at once costs their method."""

from __future__ import annotations

import math
import re

from tuner.core.capabilities import BUILT_IN_LOOP
from tuner.core.tradeoffs import Tradeoffs
from tuner.planning.status import SearchStatus
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.blocks import Loop, Search, Settings

MODEL_BASED = ("auto", "tpe", "gp")
MOST_AT_ONCE = 0.25  # of the trials that a search with a model can afford
ASSUMED_TRIALS = 32  # of a search whose limits do not show yet how many it will have
# Nothing marks a metric as a timing, so its name has to tell. A wrong match only costs throughput.
_SPEED = re.compile(
    r"latency|throughput|speed|duration|elapsed|flops|(?<![a-z])(run|wall|step)?time(?![a-z])"
    r"|(?<![a-z])(s|ms|us|secs?|(milli)?seconds?|minutes?|hours?|[fqst]ps|mfu)(?![a-z])"
)


def wants_sharing(spec: SearchFile) -> bool:
    """Returns whether `resources.gpu` leaves the number of trials on a card to the search."""
    resources = spec.settings.resources
    is_default = resources.gpu == "auto" and spec.capabilities is BUILT_IN_LOOP
    return resources.workers == 1 and (is_default or resources.gpu == "shared")


def reason_not_to_share(settings: Settings, loop: Loop) -> str | None:
    """Returns why a trial's result would depend on its speed, if it would."""
    search = settings.search
    amounts = {
        "search.trial_timeout": search.trial_timeout,
        "loop.length": None if loop.length.is_unlimited else loop.length,
        "loop.evaluate_every": loop.evaluate_every,
        "search.halving.first": search.halving and search.halving.first,
        "search.halving.last": search.halving and search.halving.last,
        "plateau.after": settings.plateau and settings.plateau.after,
    }
    for key, amount in amounts.items():
        if amount and amount.value and amount.unit == "seconds":
            return f"{key} is a time"
    for metric in [settings.objective.metric, *Tradeoffs.of(settings.objective.model_dump()).metrics]:
        if _SPEED.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", metric).lower()):
            return f"{metric} seems to measure speed"
    return None


def informed_trials(search: Search, status: SearchStatus) -> float:
    """Returns the number of trials that the search is on course for, or infinity if no trial learns from another."""
    if search.method not in MODEL_BASED:
        return math.inf
    started = len(status.state.trials)
    if started and status.share_used:
        return min(search.trials or math.inf, started / status.share_used)
    return search.trials or max(ASSUMED_TRIALS, 2 * started)


def usefulness(at_once: int, trials: float) -> float:
    """Returns what a trial is worth among this many at once, where one that knows all earlier results is worth 1.

    In simulations, each trial that runs beside the first wastes about one of a search's `informed_trials`.
    """
    return 1 / (1 + (at_once - 1) / trials)


def most_at_once(search: Search, trials: float) -> float:
    """Returns how many may run at once in a search that cannot make up for wasted trials, since it has a fixed cost."""
    return 1 + MOST_AT_ONCE * trials if search.trials or search.budget else math.inf
