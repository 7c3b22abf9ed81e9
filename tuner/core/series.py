"""The series that gives a command's trials their scores."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Series:
    """What one source gives under the objective's name in one context, such as one place in one form of line.

    Attributes:
        source: Where it is read, such as `printed` or `wandb.log`.
        name: The words that tell it from the others, its source first. `objective.series` takes this text.
        role: What its labels say it measures, such as `validation`.
        sample: A line or a row that it came from.
        rivals: The names of the series that were passed over for it.
    """

    source: str
    name: str
    role: str
    sample: str
    rivals: tuple[str, ...] = ()

    @property
    def is_validation(self) -> bool:
        """Whether it is labelled as validation, or was reported as the score. No other series overtakes such a one."""
        return self.role.startswith(("validation", "reported"))

    def overtakes(self, chosen: Series) -> bool:
        """Returns whether this is a validation series that the trial which settled the run's never got to."""
        return self.is_validation and not chosen.is_validation and self.name not in chosen.rivals

    def stands_for(self, chosen: Series) -> bool:
        """Returns whether this is the chosen series as another trial gives it.

        A line can hold a word that differs between trials, such as a run's name. So the names need not be equal.
        """
        if self.name == chosen.name:
            return True
        return (self.source, self.role) == (chosen.source, chosen.role) and self.name not in chosen.rivals
