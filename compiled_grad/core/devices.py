"""Device names, and which of them this machine has."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..ir.eager import stamps
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError, UnsupportedError
from ..ir.placement import HOST
from ..runtime import precision as switches


@dataclass(frozen=True, init=False, repr=False)
class device:
    """Where a tensor lives."""

    type: str
    index: int | None

    def __init__(self, type: Any, index: int | None = None) -> None:
        name, _, number = (f"cuda:{type}" if isinstance(type, int) else str(type)).partition(":")
        if not name.isalpha() or (number and not number.isdecimal()):
            raise ProgramError(f"{type!r} is not the name of a device")
        object.__setattr__(self, "type", name)
        object.__setattr__(self, "index", int(number) if number else index)

    def __enter__(self) -> None:
        set_default_device(self)

    def __exit__(self, *error: object) -> None:
        """There is only one default to go back to."""

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}{'' if self.index is None else f', index={self.index}'})"


DEVICES = {HOST: device(HOST), "vulkan": device("vulkan", 0), "cuda": device("cuda", 0)}


def check_device(given: Any) -> str | None:
    """The name of the device, which must be there. None stays None."""
    if given is None:
        return None
    wanted = given if isinstance(given, device) else DEVICES.get(str(given)) or device(given)
    if wanted.type == HOST:
        return HOST
    if wanted.type not in DEVICES or wanted.index:
        raise UnsupportedError(
            f"tensors cannot be placed on {str(wanted)!r}",
            help='use "cpu", or the first device of "vulkan" or "cuda"',
        )
    from ..runtime.device import device as open_device  # here, so that code for the host loads no driver

    open_device(wanted.type)
    return wanted.type


def is_present(name: str) -> bool:
    try:
        check_device(name)
    except ProgramError:
        return False
    return True


def set_default_device(device: Any) -> None:
    """Accepts the CPU, and refuses any other."""
    if check_device(device) not in (None, HOST):
        raise UnsupportedError(
            f"{str(device)!r} cannot be the default device", help="pass device=, or move the model with to()"
        )


def get_default_device() -> device:
    """Always the CPU."""
    return DEVICES[HOST]


def set_num_threads(count: int) -> None:
    """How many threads share compiled code on the CPU, up to 32. The results do not depend on it."""
    from ..runtime import team

    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise ProgramError(f"set_num_threads needs a positive integer, and got {count!r}")
    team.resize(int(count))


def get_num_threads() -> int:
    """At first `OMP_NUM_THREADS`, or else the cores that the process may use, within any CPU quota."""
    from ..runtime import team

    return team.size()


def set_flush_denormal(mode: bool) -> bool:
    """Whether compiled code on the CPU flushes denormals to zero, as it does at first. Returns True.

    It holds for all threads, and for functions that are compiled already. An export keeps it for good.
    """
    from ..runtime import denormals

    if not isinstance(mode, bool):
        raise ArgumentTypeError(f"set_flush_denormal needs True or False, and got {mode!r}")
    if denormals.kept.value == mode:
        denormals.kept.value = not mode
        stamps.structure.renew()  # a function that is bound again warns of what it now flushes
    return True


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", compiled float32 products on CUDA may round their operands to TF32.

    With "medium", those on a CPU with units for bfloat16 may round them to it.
    """
    if precision not in ("highest", "high", "medium"):
        raise ArgumentError(f'the precision is "highest", "high" or "medium", not {precision!r}')
    switches.put("matmul", precision)


def get_float32_matmul_precision() -> str:
    """At first "highest"."""
    return switches.get("matmul")


def never(*args: Any, **keywords: Any) -> bool:
    """The answer to whether one of PyTorch's devices or libraries is there."""
    return False


def does_nothing(*args: Any, **keywords: Any) -> None:
    """Stands in for a function that tunes PyTorch's devices or kernels."""


set_num_interop_threads = use_deterministic_algorithms = does_nothing
