"""Schedules whose rate is a function of the epoch alone."""

import math
from collections.abc import Callable
from typing import Any

from ...core.number import MATH
from ...core.options import require_one_of, require_probability
from ...ir.errors import ArgumentError
from ..optimizer import Optimizer
from .base import LRScheduler, per_group


def between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


def eased(share: float) -> float:
    return (1 - MATH["cos"](math.pi * share)) / 2


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(epoch)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas)]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half cosines down to `eta_min`: the first of `T_0` steps, each later one `T_mult` times as long."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if min(T_0, T_mult) < 1:
            raise ArgumentError(f"T_0 {T_0} and T_mult {T_mult} must be at least 1")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        time, period = self.last_epoch, self.T_0
        while time >= period and self.T_mult > 1:
            time, period = time - period, period * self.T_mult
        return [between(base, self.eta_min, eased(time % period / period)) for base in self.base_lrs]


class _WithMomentum(LRScheduler):
    """Moves the momentum, or Adam's first beta, against the rate."""

    def _cycle_momentum(
        self, optimizer: Optimizer, enabled: bool, least: Any, most: Any, is_new: bool
    ) -> None:
        if enabled and not {"momentum", "betas"}.intersection(optimizer.defaults):
            raise ArgumentError(
                f"{type(optimizer).__name__} has no momentum", help="pass cycle_momentum=False"
            )
        self.cycle_momentum = enabled
        self.base_momentums = per_group("base_momentum", least, optimizer)
        self.max_momentums = per_group("max_momentum", most, optimizer)
        if enabled and is_new:
            for group, least, most in zip(optimizer.param_groups, self.base_momentums, self.max_momentums):
                group.update(max_momentum=most, base_momentum=least)

    def _momentum_range(self, group: dict[str, Any], most: float, least: float) -> tuple[float, float]:
        return most, least

    def _height(self) -> float:
        """1 where the rate is highest, and 0 where the momentum is."""
        raise NotImplementedError

    def _move(self, epoch: Any) -> None:
        super()._move(epoch)
        if self.cycle_momentum:
            groups = self.optimizer.param_groups
            for group, most, least in zip(groups, self.max_momentums, self.base_momentums):
                momentum = between(*self._momentum_range(group, most, least), self._height())
                if "betas" in group:
                    group["betas"] = momentum, *group["betas"][1:]
                else:
                    group["momentum"] = momentum


class CyclicLR(_WithMomentum):
    """Moves the rate up and down between `base_lr` and `max_lr`, in triangles."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: Any,
        max_lr: Any,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.8,
        max_momentum: Any = 0.9,
        last_epoch: int = -1,
    ) -> None:
        require_one_of("mode", mode, ("triangular", "triangular2", "exp_range"))
        require_one_of("scale_mode", scale_mode, ("cycle", "iterations"))
        self._cycle_momentum(optimizer, cycle_momentum, base_momentum, max_momentum, last_epoch == -1)
        self.max_lrs = per_group("max_lr", max_lr, optimizer)
        self.total_size = step_size_up + (step_size_up if step_size_down is None else step_size_down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_fn, self.scale_mode = mode, gamma, scale_fn, scale_mode
        self._attach(optimizer)
        base_lrs = per_group("base_lr", base_lr, optimizer)
        if last_epoch == -1:
            self._set_rates(base_lrs)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    def _height(self) -> float:
        cycles, share = (
            self.last_epoch // self.total_size,
            self.last_epoch % self.total_size / self.total_size,
        )
        height = share / self.step_ratio if share <= self.step_ratio else (1 - share) / (1 - self.step_ratio)
        if self.scale_fn:
            return height * self.scale_fn(cycles + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.mode == "exp_range":
            return height * self.gamma**self.last_epoch
        return height * (0.5**cycles if self.mode == "triangular2" else 1)

    def get_lr(self) -> list[float]:
        return [between(low, high, self._height()) for low, high in zip(self.base_lrs, self.max_lrs)]


class OneCycleLR(_WithMomentum):
    """Takes the rate up to `max_lr`, and then far below where it began."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: Any,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.85,
        max_momentum: Any = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        require_one_of("anneal_strategy", anneal_strategy, ("cos", "linear"))
        require_probability("pct_start", pct_start)
        self.total_steps = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        if self.total_steps < 1:
            raise ArgumentError("OneCycleLR needs a positive total_steps, or epochs and steps_per_epoch")
        self._cycle_momentum(optimizer, cycle_momentum, base_momentum, max_momentum, last_epoch == -1)
        top = pct_start * self.total_steps - 1
        # Each corner of the curve: its step, and the entry of a parameter group that holds its rate.
        back = [(2 * top, "initial_lr")] if three_phase else []
        self.corners = [(0, "initial_lr"), (top, "max_lr"), *back, (self.total_steps - 1, "min_lr")]
        self.anneal_strategy = anneal_strategy
        if last_epoch == -1:
            for group, peak in zip(optimizer.param_groups, per_group("max_lr", max_lr, optimizer)):
                group.update(
                    initial_lr=peak / div_factor, max_lr=peak, min_lr=peak / div_factor / final_div_factor
                )
        super().__init__(optimizer, last_epoch)

    def _momentum_range(self, group: dict[str, Any], most: float, least: float) -> tuple[float, float]:
        return group.get("max_momentum", most), group.get("base_momentum", least)

    def _follow(self, value_at: Callable[[str], float]) -> float:
        if self.last_epoch > self.total_steps:
            raise ArgumentError(f"this is step {self.last_epoch} of a cycle of {self.total_steps}")
        phase = sum(self.last_epoch > step for step, _ in self.corners[1:-1])
        (start, first), (end, last) = self.corners[phase : phase + 2]
        share = (self.last_epoch - start) / (end - start) if end != start else 1
        return between(
            value_at(first), value_at(last), eased(share) if self.anneal_strategy == "cos" else share
        )

    def _height(self) -> float:
        return self._follow(lambda corner: corner == "max_lr")

    def get_lr(self) -> list[float]:
        return [self._follow(group.__getitem__) for group in self.optimizer.param_groups]
