"""Schedules made of others."""

import bisect
from collections.abc import Sequence

from ...core.options import refuse
from ...ir.errors import ArgumentError
from ..optimizer import Optimizer
from .base import LRScheduler
from .plateau import ReduceLROnPlateau


class _Combined(LRScheduler):
    """A schedule that is made of others."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        if not schedulers or any(isinstance(part, ReduceLROnPlateau) for part in schedulers):
            raise ArgumentError("there must be one or more schedulers, and none that needs a metric")
        self._attach(optimizer or schedulers[0].optimizer)
        if any(part.optimizer is not self.optimizer for part in schedulers):
            raise ArgumentError("the schedulers must all belong to one optimizer")
        self._schedulers = list(schedulers)

    def step(self, epoch: int | None = None) -> None:
        self._move(epoch)

    def get_last_lr(self) -> list[float]:
        return self._rates()


class ChainedScheduler(_Combined):
    """Steps all of its schedulers each time."""

    def _move(self, epoch: int | None) -> None:
        refuse(epoch=epoch is not None)
        for part in self._schedulers:
            part.step()

    def _repeat_first_step(self) -> None:
        for part in self._schedulers:
            part._repeat_first_step()


class SequentialLR(_Combined):
    """Starts the next of its schedulers at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        refuse(last_epoch=last_epoch != -1)
        if len(milestones) != len(schedulers) - 1:
            raise ArgumentError(f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones")
        super().__init__(schedulers, optimizer)
        self._milestones, self.last_epoch = list(milestones), 0
        self._set_rates([group["initial_lr"] for group in optimizer.param_groups])
        self._repeat_first_step()

    def _repeat_first_step(self) -> None:
        self._schedulers[bisect.bisect_right(self._milestones, 0)]._repeat_first_step()

    def _move(self, epoch: int | None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        phase = bisect.bisect_right(self._milestones, self.last_epoch)
        elapsed = self.last_epoch - [0, *self._milestones][phase]
        if elapsed and epoch is None:
            self._schedulers[phase].step()
        else:
            self._schedulers[phase]._move(elapsed)
