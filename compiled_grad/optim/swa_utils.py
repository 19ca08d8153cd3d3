"""Averages of a model's weights over training, as in `torch.optim.swa_utils`."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..autograd.modes import no_grad
from ..core.options import require_one_of, require_probability
from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ir.types import int64
from ..nn.module import Module
from ..nn.modules.batchnorm import _BatchNorm
from ..ops.creation import zeros
from .lr_scheduler.base import LRScheduler, per_group
from .lr_scheduler.curves import between, eased
from .optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

Average = Callable[[Tensor, Tensor, Any], Tensor]
AverageAll = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


def _mean(average: Tensor, current: Tensor, count: Tensor) -> Tensor:
    return average + (current - average) / (count + 1)


def _fading_mean(decay: float, average: Tensor, current: Tensor, count: Any) -> Tensor:
    return decay * average + (1 - decay) * current


def _for_each(function: Average, averages: Sequence[Tensor], currents: Sequence[Tensor], count: Any) -> None:
    with no_grad():
        for average, current in zip(averages, currents, strict=True):
            average.copy_(function(average, current, count))


def get_swa_avg_fn() -> Average:
    """An `avg_fn` for the plain mean."""
    return _mean


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` for the exponential moving average."""
    require_probability("decay", decay)
    return functools.partial(_fading_mean, decay)


def get_swa_multi_avg_fn() -> AverageAll:
    """A `multi_avg_fn` for the plain mean."""
    return functools.partial(_for_each, _mean)


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageAll:
    """A `multi_avg_fn` for the exponential moving average."""
    return functools.partial(_for_each, get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model, whose weights are the average of those that `update_parameters` has seen."""

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageAll | None = None,
        use_buffers: bool = False,
    ) -> None:
        if avg_fn and multi_avg_fn:
            raise ArgumentError("give avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", zeros((), dtype=int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **keywords: Any) -> Any:
        return self.module(*args, **keywords)

    def update_parameters(self, model: Module) -> None:
        """Add the model's parameters to the average. Its buffers are copied, unless `use_buffers`."""
        parameters = zip(self.module.parameters(), model.parameters(), strict=True)
        buffers = zip(self.module.buffers(), model.buffers(), strict=True)
        average_all = self.multi_avg_fn or functools.partial(_for_each, self.avg_fn or _mean)
        by_kind: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        for own, theirs in itertools.chain(parameters, buffers if self.use_buffers else ()):
            by_kind.setdefault((own.device, own.dtype), []).append(
                (own.detach(), theirs.detach().to(own.device))
            )
        for pairs in by_kind.values():
            averages, currents = map(list, zip(*pairs))
            average_all(averages, currents, self.n_averaged)
            for average, current in pairs:  # a select, so that the first call needs no trace of its own
                average.copy_(average.where(self.n_averaged > 0, current))
        for own, theirs in buffers:
            own.detach().copy_(theirs.detach())
        self.n_averaged += 1


def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Measure the statistics of each batch norm anew, over all of the loader's batches."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    for norm in momenta:
        norm.reset_running_stats()
        norm.momentum = None
    model.train()
    try:
        with no_grad():
            for batch in loader:
                input = batch[0] if isinstance(batch, list | tuple) else batch
                model(input if device is None else input.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Takes the rate that it finds to `swa_lr` in `anneal_epochs` steps, and holds it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: Any,
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        require_one_of("anneal_strategy", anneal_strategy, ("cos", "linear"))
        if anneal_epochs < 0:
            raise ArgumentError(f"anneal_epochs must not be negative, and is {anneal_epochs}")
        for group, rate in zip(optimizer.param_groups, per_group("swa_lr", swa_lr, optimizer)):
            group["swa_lr"] = rate
        self.anneal_epochs, self.anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _left(self, step: int) -> float:
        """The share of the way."""
        share = step / self.anneal_epochs
        return 1 - (eased(share) if self.anneal_strategy == "cos" else share)

    def get_lr(self) -> list[float]:
        step = self._step_count - 1
        kept = 0 if step >= self.anneal_epochs else self._left(step) / self._left(step - 1) if step else 1
        groups = self.optimizer.param_groups
        return [between(group["swa_lr"], rate, kept) for group, rate in zip(groups, self._rates())]
