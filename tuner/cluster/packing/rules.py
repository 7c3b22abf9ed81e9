"""Which searches may share their cards, and what running more trials at once costs their method."""

from __future__ import annotations

import re

from tuner.core.capabilities import BUILT_IN_LOOP
from tuner.core.tradeoffs import Tradeoffs
from tuner.spec.search_file import SearchFile
from tuner.spec.settings.blocks import EXHAUSTIVE, Loop, Settings

WASTED_TRIALS = 1.0  # for each trial that runs beside the first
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


def usefulness(settings: Settings, at_once: float, trials: float) -> float:
    """Returns what a trial is worth among this many at once, where one that knows all earlier results is worth 1.

    Args:
        settings: The search's settings.
        at_once: The trials that run at once, on all cards.
        trials: How many trials the search is expected to have in all.
    """
    if settings.search.method in (*EXHAUSTIVE, "random"):
        return 1.0
    return 1 / (1 + WASTED_TRIALS * (at_once - 1) / trials)
