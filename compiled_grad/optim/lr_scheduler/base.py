"""What all schedules share."""

import inspect
from collections.abc import Sequence
from typing import Any

from ...core.number import as_float, number_from
from ...core.tensor import Tensor
from ...ir.context import context
from ...ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..optimizer import Optimizer


class LRScheduler:
    """Sets an optimizer's learning rates on each `step`. A subclass defines `get_lr`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise ArgumentError(
                    "resuming from last_epoch needs 'initial_lr' in each parameter group",
                    help="load the optimizer's state_dict first",
                )
            group.setdefault("initial_lr", as_float(group["lr"]))
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch, self._step_count = last_epoch, 0
        self.step()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ArgumentTypeError(f"a scheduler needs an optimizer, and got {type(optimizer).__name__}")
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def get_lr(self) -> list[float]:
        """Each group's rate for `last_epoch`."""
        raise UnsupportedError(f"{type(self).__name__} has no get_lr method")

    def get_last_lr(self) -> list[float]:
        """The learning rate that was last set, for each group."""
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Move on by one step, and set the learning rates."""
        self._step_count += 1
        self._move(epoch)

    def _move(self, epoch: Any) -> None:
        """To the next epoch, or by a jump to the given one."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def _get_closed_form_lr(self) -> list[float]:
        """The rates after a jump. Subclasses written for PyTorch define it under this name."""
        return self.get_lr()

    def _repeat_first_step(self) -> None:
        self.last_epoch, self._step_count = self.last_epoch - 1, 0
        self.step()

    def _rates(self) -> list[float]:
        return [_read(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        groups = self.optimizer.param_groups
        for group, rate in zip(groups, per_group("the schedule", list(rates), self.optimizer)):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = _read(rate)
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        """Everything but the optimizer and plain functions, which the resuming program makes again."""
        return {name: _saved(value) for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        for name, saved in state_dict.items():
            setattr(self, name, _restored(vars(self).get(name), saved))


def _read(rate: Any) -> Any:
    is_traced = isinstance(rate, Tensor) and context.graph is not None
    return number_from(rate.detach().double().reshape(()).clone()) if is_traced else as_float(rate)


def _saved(value: Any) -> Any:
    if not _is_made_again(value):
        return value
    if isinstance(value, list):
        return list(map(_saved, value))
    if isinstance(value, LRScheduler):
        return value.state_dict()
    if inspect.isroutine(value) or isinstance(value, type | Optimizer):
        return None
    return {name: x for name, x in getattr(value, "__dict__", {}).items() if not _is_made_again(x)}


def _restored(value: Any, saved: Any) -> Any:
    if not _is_made_again(value):
        return saved
    if isinstance(value, list):
        return [_restored(*pair) for pair in zip(value, saved, strict=True)]
    if isinstance(value, LRScheduler) and saved:
        value.load_state_dict(saved)
    elif saved:
        vars(value).update(saved)
    return value


def _is_made_again(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_made_again, value))
    return callable(value) or isinstance(value, Optimizer | LRScheduler)


def per_group(name: str, given: Any, optimizer: Optimizer) -> list[Any]:
    count = len(optimizer.param_groups)
    values = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(values) != count:
        raise ArgumentError(f"{name} has {len(values)} entries, and there are {count} parameter groups")
    return values
