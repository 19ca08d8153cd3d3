"""`torch.cuda`. Only the first GPU is used."""

from typing import TYPE_CHECKING, Any

from ..core.devices import check_device, does_nothing, is_present
from ..core.names import unknown_name
from ..ir.errors import ArgumentError
from ..ops.random import default_generator
from . import amp

__all__ = [
    "amp",
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_rng_state_all",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device",
    "set_rng_state_all",
    "synchronize",
]

set_rng_state_all = reset_peak_memory_stats = does_nothing


def synchronize(device: Any = None) -> None:
    """Wait for all the compiled calls so far, on Vulkan too."""
    from ..runtime.device import gpu_memories  # here, so that code for the host loads no driver

    for memory in gpu_memories():
        memory.queue.synchronize()


def empty_cache() -> None:
    """Hand the memory that no tensor uses back to the driver, on Vulkan too."""
    from ..runtime.device import gpu_memories

    for memory in gpu_memories():
        memory.empty_cache()


def is_available() -> bool:
    """Whether there is an NVIDIA GPU with a working driver."""
    return is_present("cuda")


is_initialized = is_bf16_supported = is_available


def manual_seed(seed: int) -> None:
    """If there is a GPU, seed the default generator, from which all devices draw."""
    if is_available():
        default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def device_count() -> int:
    """1 if there is a GPU, since only the first is used, and otherwise 0."""
    return int(is_available())


def current_device() -> int:
    """Always 0. Raises if there is no GPU."""
    check_device("cuda")
    return 0


def set_device(device: Any) -> None:
    """Choose the GPU. Refuses any but the first."""
    check_device(device)


def _driver(device: Any) -> Any:
    if check_device("cuda" if device is None else device) != "cuda":
        raise ArgumentError(f"{device} is not a CUDA device")
    from ..runtime import cuda

    return cuda


def get_device_name(device: Any = None) -> str:
    """As NVIDIA's driver gives it."""
    return str(_driver(device).gpu_name())


def get_device_capability(device: Any = None) -> tuple[int, int]:
    """The GPU's compute capability: its major and its minor number."""
    major, minor = _driver(device).capability()
    return major, minor


def memory_allocated(device: Any = None) -> int:
    """Always 0. IREE's allocations are not counted."""
    return 0


max_memory_allocated = memory_reserved = memory_allocated


def get_rng_state_all() -> list[Any]:
    """An empty list: all devices draw from the one default generator."""
    return []


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
