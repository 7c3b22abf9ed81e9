"""What the surrogate tells a scheduler. It stands alone, so that importing it does not import SciPy."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Prediction:
    """The posterior of a trial's final value, on the surrogate's own scale."""

    mean: float
    shortfall: float  # from the best mean of any trial, in standard deviations
    rank_correlation: float  # among trials that trained further, of their scores at this one's point and later
