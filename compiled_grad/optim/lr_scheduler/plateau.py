import math
from typing import Any

from ...core.number import number_from
from ...core.options import require_one_of
from ...core.tensor import Tensor
from ...ir.context import context
from ...ir.errors import ArgumentError
from ...ir.types import DType, float64, int64
from ...ops.arithmetic import where
from ...ops.creation import as_tensor
from ..optimizer import Optimizer
from .base import LRScheduler, per_group


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: Any = 0,
        eps: float = 1e-8,
    ) -> None:
        require_one_of("mode", mode, ("min", "max"))
        require_one_of("threshold_mode", threshold_mode, ("rel", "abs"))
        if factor >= 1:
            raise ArgumentError(f"factor must be less than 1, and is {factor}")
        self._attach(optimizer)
        self.mode, self.factor, self.patience, self.cooldown = mode, factor, patience, cooldown
        self.threshold, self.threshold_mode, self.eps = threshold, threshold_mode, eps
        self.min_lrs = per_group("min_lr", min_lr, optimizer)
        self.default_min_lr = None if isinstance(min_lr, list | tuple) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def _improves(self, metric: Any) -> Any:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar

    def step(self, metrics: Any, epoch: Any = None) -> None:  # type: ignore[override]
        """Note this value of the metric, and lower the rates if it has stopped improving."""
        metric, rates = _operand(metrics, float64), [_operand(rate, float64) for rate in self._rates()]
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        cooling, improves = _operand(self.cooldown_counter, int64), self._improves(metric)
        bad_epochs = _choose(improves | (cooling > 0), 0, _operand(self.num_bad_epochs, int64) + 1)
        lowers = bad_epochs > self.patience
        if lowers is not False and len(self.min_lrs) != len(rates):
            least = self.min_lrs if self.default_min_lr is None else self.default_min_lr
            self.min_lrs = per_group("min_lr", least, self.optimizer)
        self.best = number_from(_choose(improves, metric, self.best))
        self.num_bad_epochs = number_from(_choose(lowers, 0, bad_epochs))
        self.cooldown_counter = number_from(
            _choose(lowers, self.cooldown, _choose(cooling > 0, cooling - 1, 0))
        )
        for group, (rate, least) in enumerate(zip(rates, self.min_lrs)):
            lower = _choose(rate * self.factor < least, least, rate * self.factor)
            rates[group] = _choose(lowers & (rate - lower > self.eps), lower, rate)
        self._set_rates(rates)


def _operand(x: Any, dtype: DType) -> Any:
    """While tracing it is a tensor, so that the graph decides and no outcome needs a trace of its own."""
    if context.graph is None:
        return float(x) if dtype is float64 else x
    return as_tensor(x, dtype).detach().reshape(())


def _choose(condition: Any, first: Any, second: Any) -> Any:
    return (
        where(condition, first, second) if isinstance(condition, Tensor) else first if condition else second
    )
