"""`torch.cuda`, as it answers on a machine without a GPU. `compile(target="cuda")` is what uses one."""

from typing import Any

from ..devices import does_nothing, never
from ..names import unknown_name
from ..ops.registry import method
from ..tensors import Tensor
from . import amp as amp

is_available = is_initialized = is_bf16_supported = never
manual_seed = manual_seed_all = set_rng_state_all = synchronize = empty_cache = does_nothing
reset_peak_memory_stats = does_nothing


def device_count() -> int:
    return 0


def memory_allocated(device: Any = None) -> int:
    return 0


max_memory_allocated = memory_reserved = memory_allocated


def get_rng_state_all() -> list[Any]:
    return []


@method()
def pin_memory(self: Tensor) -> Tensor:
    return self


def __getattr__(name: str) -> Any:
    raise unknown_name(__name__, name, globals())
