"""What follows a trial's training: its final evaluation and, for the winner, the check that it loads."""

from __future__ import annotations

from tuner.core.states import AttemptKind
from tuner.planning.attempt_builder import loop_of
from tuner.planning.endings import lacks_final
from tuner.planning.safety_net import SafetyNet
from tuner.planning.trials import Trials
from tuner.planning.work import Offer, Turn, Work, WorkSource
from tuner.spec.search_file import SearchFile


class FinalEvaluations(WorkSource):
    """The final evaluations that `loop.final: all` asks for, where a trial's own attempt did not give one."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials

    def offer(self) -> Offer | None:
        trial = next(iter(self._trials.awaiting_final.values()), None)
        if trial is None:
            return None
        repeat = next(index for index, repeat in enumerate(trial.repeats) if lacks_final(repeat))
        return lambda: Work(trial, AttemptKind.FINAL, repeat)


class WinnerChecks(WorkSource):
    """The winner's final evaluation, and then the safety net's check that it loads in a fresh process."""

    turn = Turn.LAST

    def __init__(self, spec: SearchFile, trials: Trials, safety_net: SafetyNet) -> None:
        self._spec = spec
        self._state = trials.state
        self._safety_net = safety_net

    def offer(self) -> Offer | None:
        winner = self._state.winner()
        if winner is None:
            return None
        model = self._state.model_of(winner)
        repeat = self._state.best_repeat(model)
        if lacks_final(model.repeats[repeat]) and loop_of(self._spec, model).final != "none":
            return lambda: Work(model, AttemptKind.FINAL, repeat)
        if self._safety_net.owes_winner_check(model):
            return lambda: Work(model, AttemptKind.CHECK, repeat)
        return None
