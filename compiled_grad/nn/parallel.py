"""Wrappers that spread a module over several devices or processes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..autograd.modes import is_grad_enabled
from ..distributed.replica import Replica
from ..ir.context import context
from ..ir.errors import ProgramError
from .module import Module

__all__ = ["DataParallel", "DistributedDataParallel"]


class DataParallel(Module):
    """Just calls the module."""

    def __init__(
        self, module: Module, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        self.module = module

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.module(*inputs, **keywords)


class DistributedDataParallel(Module):
    """A model of which each rank has a copy. All start as rank 0's, and `backward` averages their gradients.

    With `broadcast_buffers`, each such backward also gives every rank the buffers of rank 0.
    The other options change nothing: parameters that a rank does not use are always found.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Any = None,
        output_device: Any = None,
        *,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        self.module, self._replica = module, Replica(module, broadcast_buffers)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        for name, parameter in self.module.named_parameters() if is_grad_enabled() else ():
            self._replica.require_hooked(name, parameter)
        return self.module(*inputs, **keywords)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within it, gradients add up on each rank alone. The next backward outside averages the sums."""
        if context.graph is not None:
            raise ProgramError("a compiled function cannot use no_sync()", help="put it around the call")
        was_paused, self._replica.is_paused = self._replica.is_paused, True
        try:
            yield
        finally:
            self._replica.is_paused = was_paused
