"""Schedules that change the rate that they find, so that several can act on one optimizer."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ...core.number import MATH, answer, as_float
from ...core.options import require_probability
from ...ir.errors import ArgumentError
from ..optimizer import Optimizer
from .base import LRScheduler, per_group


class _Relative(LRScheduler):
    """A schedule that computes each rate from the one before."""

    _steps_on_resume = False  # given `last_epoch`, PyTorch's schedules differ in this

    def _next_rate(self, rate: float, epoch: int, group: int) -> float:
        """The rate for this epoch, given that of the one before."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        resuming = self._step_count == 1 and self.last_epoch > 0
        if resuming and not self._steps_on_resume:
            return self._rates()
        return [self._next_rate(rate, self.last_epoch, group) for group, rate in enumerate(self._rates())]

    def _get_closed_form_lr(self) -> list[float]:
        if not isinstance(self.last_epoch, int):
            raise ArgumentError(f"{type(self).__name__} steps by whole epochs, not to {self.last_epoch}")
        rates = self.base_lrs
        for epoch in range(self.last_epoch + 1):
            rates = [self._next_rate(rate, epoch, group) for group, rate in enumerate(rates)]
        return rates


class MultiplicativeLR(_Relative):
    """Multiplies the rate by `lr_lambda(epoch)` on each step."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def _next_rate(self, rate: float, epoch: int, group: int) -> float:
        return rate * as_float(self.lr_lambdas[group](epoch)) if epoch else rate

    def _get_closed_form_lr(self) -> list[float]:
        """It has none, so a jump multiplies the present rate."""
        factors = (as_float(factor(self.last_epoch)) for factor in self.lr_lambdas)
        return [rate * factor for rate, factor in zip(self._rates(), factors)]


class ExponentialLR(_Relative):
    """Multiplies the rate by `gamma` on each step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _next_rate(self, rate: float, epoch: int, group: int) -> float:
        return rate * self.gamma if epoch else rate


class StepLR(_Relative):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    _steps_on_resume = True

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _next_rate(self, rate: float, epoch: int, group: int) -> float:
        return rate * self.gamma if epoch and epoch % self.step_size == 0 else rate


class MultiStepLR(_Relative):
    """Multiplies the rate by `gamma` at each milestone."""

    _steps_on_resume = True

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _next_rate(self, rate: float, epoch: int, group: int) -> float:
        return rate * self.gamma ** answer(Counter(self.milestones).__getitem__, epoch)


class _Ramp(_Relative):
    """The rate is the initial one times a factor that settles after `total_iters` steps."""

    total_iters: int

    def _factor(self, epoch: int) -> float:
        raise NotImplementedError

    def _next_rate(self, rate: float, epoch: int, group: int) -> float:
        if epoch > self.total_iters:
            return rate
        return rate * self._factor(epoch) / (self._factor(epoch - 1) if epoch else 1)


class ConstantLR(_Relative):
    """Holds the rate at `factor` times itself for the first `total_iters` steps."""

    _steps_on_resume = True

    def __init__(
        self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1
    ) -> None:
        require_probability("factor", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _next_rate(self, rate: float, epoch: int, group: int) -> float:
        if not epoch:
            return rate * self.factor
        return rate / self.factor if epoch == self.total_iters else rate

    def _get_closed_form_lr(self) -> list[float]:
        return [base * (self.factor if self.last_epoch < self.total_iters else 1) for base in self.base_lrs]


class LinearLR(_Ramp):
    """Moves a factor on the rate from `start_factor` to `end_factor` in equal steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ArgumentError(
                f"start_factor {start_factor} must be in (0, 1], and end_factor {end_factor} in [0, 1]"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.start_factor + (self.end_factor - self.start_factor) * epoch / (self.total_iters or 1)


class PolynomialLR(_Ramp):
    """Takes the rate to zero in `total_iters` steps, along a power of the time that is left."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return MATH["pow"](1 - epoch / (self.total_iters or 1), self.power)


class CosineAnnealingLR(_Relative):
    """Takes the rate to `eta_min` in `T_max` steps, along half a cosine."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _next_rate(self, rate: float, epoch: int, group: int) -> float:
        before, now = ((1 + MATH["cos"](math.pi * e / self.T_max)) / 2 for e in (epoch - 1, epoch))
        if epoch and (epoch - 1) % (2 * self.T_max) == self.T_max:  # no factor leads up from the bottom
            return rate + as_float(self.base_lrs[group] - self.eta_min) * now
        return self.eta_min + (rate - self.eta_min) * now / before if epoch else rate
