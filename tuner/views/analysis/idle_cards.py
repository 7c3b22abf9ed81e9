"""Says why cards are mostly idle, from the times that their trials have measured."""

from __future__ import annotations

from collections import defaultdict

from tuner.core.states import TrialState
from tuner.core.usage import Activity
from tuner.record.cards import CardRecord, merged
from tuner.record.state import RunState
from tuner.record.text import number_text, one_line

IDLE_UTILISATION = 0.5
MIN_SECONDS = 10  # for which a card has to be held before it is judged
NO_TRIAL = "no trial"
SHARE = "With `resources: {gpu: shared}`, other trials would fill the gaps."


def _is_idle(record: CardRecord) -> bool:
    total = record.total
    return total.utilisation is not None and total.utilisation < IDLE_UTILISATION and total.seconds >= MIN_SECONDS


def _covered(stretches: list[tuple[float, float]]) -> float:
    """Returns the time that lies in at least one of the stretches."""
    seconds = reached = 0.0
    for since, until in sorted(stretches):
        seconds += max(0.0, until - max(since, reached))
        reached = max(reached, until)
    return seconds


def time_shares(state: RunState, cards: list[CardRecord]) -> dict[str, float]:
    """Returns the share of these cards' time in which they had `NO_TRIAL`, and splits the rest as their trials did."""
    stretches: dict[str, list[tuple[float, float]]] = {record.card.key: [] for record in cards}
    seconds: dict[str, float] = defaultdict(float)
    for trial in state.all_trials():
        for attempt in trial.attempts:
            if not attempt.usage:
                continue
            is_running = trial.state is TrialState.RUNNING and attempt is trial.attempts[-1]
            for key in stretches.keys() & attempt.usage.cards:
                stretches[key].append((attempt.since, state.seconds if is_running else attempt.until))
                for activity, spent in attempt.usage.seconds.items():
                    seconds[activity] += spent
    in_use = min(1.0, sum(map(_covered, stretches.values())) / sum(record.total.seconds for record in cards))
    total = sum(seconds.values()) or 1
    return {NO_TRIAL: 1 - in_use} | {activity: in_use * spent / total for activity, spent in seconds.items()}


def _cause(state: RunState, activity: str, share: str) -> str:
    """Returns sentences that name an activity as the cause, with its remedy."""
    is_task = not state.drivers[-1].has_own_loop
    match activity:
        case Activity.DATA:
            return (
                f"The cause is data loading: trials waited for batches for {share} of the time. "
                "Give the loader more `num_workers` and the trial more `resources.cpu`, or prepare the data once."
            )
        case Activity.UPDATES:
            examples = number_text(state.spent["examples"] / max(1, state.spent["steps"]), 3)
            return (
                f"The likely cause is a small batch: updates took {share} of the time, and with {examples} examples "
                "each they kept the CPU busier than the card. Try a larger batch, `loop.compile` or `loop.graph`."
            )
        case Activity.EVALUATION:
            less_often = "Raise `loop.evaluate_every`" if is_task else "Evaluate less often"
            return (
                f"The cause is evaluation, which took {share} of the time. {less_often}, or use larger batches there."
            )
        case Activity.SAVING:
            fewer = "raise `loop.evaluate_every` and `loop.checkpoint_every`" if is_task else "save less often"
            return f"The cause is saving, which took {share} of the time. Use a faster `storage`, or {fewer}."
        case Activity.SETUP:
            once = "with `trial.cached`" if is_task else "before the search"
            return (
                f"The cause is setup, which took {share} of the time. Do what all trials have in common once, {once}."
            )
        case Activity.OTHER if is_task:
            return (
                f"For {share} of the time, trials were between updates: logging, being checked or waiting for orders."
            )
        case Activity.OTHER:
            return (
                f"Trials spent {share} of the time in their own code, outside torch's data loaders and its saving. "
                "That points to a small batch, or to work on the CPU."
            )
    return (
        f"For {share} of the time there was no trial to run, since workers were in their setup or had no work. "
        "A longer search, or fewer workers, would waste less."
    )


def why_idle(state: RunState) -> str | None:
    """Returns a few sentences on the cards that were idle for most of the time, if there are any."""
    idle = list(filter(_is_idle, state.cards.values()))
    if not idle or not state.drivers:
        return None
    total = merged(record.total for record in idle)
    card = idle[0].card
    subject = f"GPU {card.index} of {one_line(card.node)} was" if len(idle) == 1 else f"{len(idle)} GPUs were"
    shares = time_shares(state, idle)
    activity = max(shares, key=shares.__getitem__)
    sentences = [
        f"{subject} busy for only {total.utilisation:.0%} of the time.",
        _cause(state, activity, f"{shares[activity]:.0%}"),
    ]
    driver = state.drivers[-1]
    gpu = driver.settings["resources"]["gpu"]
    could_share = gpu == 1 or (gpu == "auto" and driver.has_own_loop)
    if could_share and activity != NO_TRIAL and driver.settings["resources"]["workers"] == 1:
        sentences.append(SHARE)
    return " ".join(sentences)
