"""Wrappers that spread a module over several devices, as they behave on a machine without a GPU."""

from typing import Any

from ..distributed import init_process_group
from .module import Module


class DataParallel(Module):
    """Just calls the module."""

    def __init__(
        self, module: Module, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        self.module = module

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.module(*inputs, **keywords)


class DistributedDataParallel(Module):
    """Cannot be made, but `isinstance` may ask for it."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        init_process_group()
