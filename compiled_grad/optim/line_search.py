"""A step length that meets the strong Wolfe conditions: Nocedal and Wright's algorithms 3.5 and 3.6.

The safeguards are those of minFunc, as PyTorch's are, so that both try the same lengths.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..core.tensor import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    """A point on the line that has been evaluated."""

    length: float
    loss: float
    gradient: Tensor
    slope: float  # of the loss, along the line


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float) -> float:
    """Of the cubic that has the losses and slopes of both trials, kept between `low` and `high`."""
    a, b = sorted((a, b), key=lambda trial: trial.length)
    try:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        best = b.length - (b.length - a.length) * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):  # there is no minimum
        best = math.nan
    return (low + high) / 2 if math.isnan(best) else min(max(best, low), high)


def strong_wolfe(
    attempt: Callable[[float], Trial], start: Trial, length: float, finest: float, budget: int
) -> Trial:
    """Try `length`, then at most `budget` others. Lengths closer than `finest` count as one."""

    def too_high(trial: Trial) -> bool:
        return trial.loss > start.loss + _DECREASE * trial.length * start.slope

    def flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * start.slope

    # Go further until the minimum lies between two trials.
    previous, trial, used = start, attempt(length), 0
    while used < budget and not too_high(trial) and not (used > 1 and trial.loss >= previous.loss):
        if flat(trial):
            return trial
        if trial.slope >= 0:
            break
        least = trial.length + 0.01 * (trial.length - previous.length)
        previous, trial = trial, attempt(_cubic_minimum(previous, trial, least, 10 * trial.length))
        used += 1

    # Narrow that interval.
    best, other = sorted((start if used == budget else previous, trial), key=lambda trial: trial.loss)
    crept = False
    for _ in range(budget - used):
        low, high = sorted((best.length, other.length))
        if high - low < finest:
            break
        length, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        at_edge = min(high - length, length - low) < margin
        if at_edge and (crept or not low < length < high):
            length, at_edge = min(max(length, low + margin), high - margin), False
        trial, crept = attempt(length), at_edge
        if too_high(trial) or trial.loss >= best.loss:
            best, other = sorted((best, trial), key=lambda trial: trial.loss)
        elif flat(trial):
            return trial
        else:
            best, other = trial, best if trial.slope * (other.length - best.length) >= 0 else other
    return best
