"""What a learning curve shows of the schedule behind it. Every curve here is signed so that higher is better."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from tuner.methods.plateau import EWMA_SHARE
from tuner.record.trials import Repeat

BLOCKS = 12  # into which a curve is cut to look for jumps
# Code with no known end is ended once it has been flat for this many times as long as it improved.
STALL_FACTOR = 10
MIN_IMPROVING = 20  # evaluations that it is credited with, since a quick start says little of a late drop in the rate
NEVER_IMPROVED = 100  # the same, for a curve that may not have begun


def noise_of(curve: Sequence[float]) -> float:
    """Returns the standard deviation of the scores around their trend, which a few jumps do not raise."""
    bends = [abs(a - 2 * b + c) for a, b, c in zip(curve, curve[1:], curve[2:], strict=False)]
    # The second difference of white noise has 6 times its variance, and a normal's median size is 0.6745 sd.
    noise = statistics.median_low(bends or [0.0]) / (0.6745 * math.sqrt(6))
    # A short curve bends without any noise, but only noise makes it fall back.
    return min(noise, max([0.0, *(earlier - later for earlier, later in pairwise(curve))]))


def _least_gain(curve: Sequence[float]) -> float:
    """Returns the smallest gain that counts: more than luck gives, and than the plateau rule would call flat."""
    scale = min(max(curve) - min(curve), abs(max(curve)) or math.inf)
    return max(EWMA_SHARE * scale, 4 * noise_of(curve))


def last_gain(curve: Sequence[float]) -> int:
    """Returns the index from which the curve gains nothing more that counts."""
    enough = max(curve) - _least_gain(curve)
    return next(index for index, value in enumerate(curve) if value >= enough)


def has_stalled(curve: Sequence[float]) -> bool:
    """Returns whether the curve has been flat for far longer than it improved."""
    if len(curve) <= STALL_FACTOR * MIN_IMPROVING:
        return False
    return len(curve) > STALL_FACTOR * (last_gain(curve) or NEVER_IMPROVED)


def flat_start(curve: Sequence[float]) -> int:
    """Returns how many evaluations pass before the curve takes off, or 0 if it is as steep from the start."""
    gain = max(curve) - curve[0]
    if gain <= _least_gain(curve):
        return 0
    tenth, fifth = (
        next(index for index, value in enumerate(curve) if value >= curve[0] + share * gain) for share in (0.1, 0.2)
    )
    return tenth if tenth > 1 + 2 * (fifth - tenth) else 0


def jumps(curve: Sequence[float]) -> list[int]:
    """Returns the indices by which the curve has sped up again, as it does after a warm-up or a drop in the rate."""
    size = max(1, len(curve) // BLOCKS)
    levels = [statistics.median(curve[start : start + size]) for start in range(0, len(curve), size)]
    gains = [later - earlier for earlier, later in pairwise(accumulate(levels, max))]
    least = _least_gain(curve)
    blocks = [block for block, (before, gain) in enumerate(pairwise(gains), 2) if gain > max(least, 2 * before)]
    return [min((block + 1) * size, len(curve)) - 1 for block in blocks]


def projected(curve: Sequence[float], share: float) -> float:
    """Returns where a curve that is at this share of its length would end, if its gains went on shrinking as they do.

    Gains that fall geometrically are the usual model of convergence (Aitken's method). Those within noise do not count.
    """
    stride = len(curve) // 3
    if not stride:
        return curve[-1]
    noise = 2 * noise_of(curve)
    earlier = curve[-1 - stride] - curve[-1 - 2 * stride]
    latest = curve[-1] - curve[-1 - stride] - noise
    if latest <= 0:
        return curve[-1]
    strides_left = len(curve) * (1 / share - 1) / stride
    if latest >= earlier:
        return curve[-1] + latest * strides_left
    ratio = latest / earlier
    return float(curve[-1] + latest * ratio * (1 - ratio**strides_left) / (1 - ratio))


@dataclass(frozen=True, slots=True)
class Shape:
    """What one training shows. Each position is a share of the length, and 0 where there is no such thing."""

    noise: float
    flat_until: float
    last_gain: float
    jumps: int
    last_jump: float
    warmup_end: float  # where the learning rate peaked
    rate_drops: int
    last_rate_change: float

    @classmethod
    def of(cls, repeat: Repeat, sign: int) -> Shape | None:
        """Reads a training's evaluations. Returns None if it has reported no score."""
        reports = [report for report in repeat.evaluations if not report.is_returned]
        positions = [report.at.fraction for report in reports if report.score is not None]
        curve = [sign * report.score for report in reports if report.score is not None]
        if not curve:
            return None
        flat = flat_start(curve)
        found = jumps(curve)
        rates = [(report.rate, report.at.fraction) for report in reports if report.rate is not None]
        changes = [(later - earlier, at) for (earlier, _), (later, at) in pairwise(rates) if later != earlier]
        drops = [at for change, at in changes if change < 0]
        rises = [at for change, at in changes if change > 0 and (not drops or at < drops[0])]
        return cls(
            noise=noise_of(curve),
            flat_until=positions[flat - 1] if flat else 0.0,
            last_gain=positions[last_gain(curve)],
            jumps=len(found),
            last_jump=positions[found[-1]] if found else 0.0,
            warmup_end=max(rises, default=0.0),
            rate_drops=len(drops),
            last_rate_change=changes[-1][1] if changes else 0.0,
        )
