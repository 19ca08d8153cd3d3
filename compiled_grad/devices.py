"""Device names. Tensors live in memory that the host can read; `compile(target=...)` says where code runs."""

from dataclasses import dataclass
from typing import Any

from .ir.errors import ProgramError, UnsupportedError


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


CPU = device("cpu")


def check_device(given: Any) -> None:
    if given is not None and device(given).type != "cpu":
        raise UnsupportedError(
            f"tensors cannot be placed on {str(given)!r}",
            help='leave them on "cpu", and choose where code runs with compile(fn, target=...)',
        )


def set_default_device(device: Any) -> None:
    check_device(device)


def get_default_device() -> device:
    return CPU


def never(*args: Any, **keywords: Any) -> bool:
    """The answer to whether one of PyTorch's devices or libraries is there."""
    return False


def does_nothing(*args: Any, **keywords: Any) -> None:
    """Stands in for a function that tunes PyTorch's devices or kernels."""


set_float32_matmul_precision = set_num_threads = set_num_interop_threads = does_nothing
use_deterministic_algorithms = does_nothing
