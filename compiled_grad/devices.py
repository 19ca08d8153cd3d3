"""Device names. Tensors live in memory that the host can read; `compile(target=...)` says where code runs."""

from dataclasses import dataclass
from typing import Any

from .ir.errors import UnsupportedError


@dataclass(frozen=True, init=False)
class device:
    """Where a tensor lives."""

    type: str
    index: int | None

    def __init__(self, type: Any, index: int | None = None) -> None:
        name, _, number = str(type).partition(":")
        object.__setattr__(self, "type", name)
        object.__setattr__(self, "index", int(number) if number else index)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"


CPU = device("cpu")


def check_device(given: Any) -> None:
    if given is not None and device(given).type != "cpu":
        raise UnsupportedError(
            f"tensors cannot be placed on {str(given)!r}",
            help='leave them on "cpu", and choose where code runs with compile(fn, target=...)',
        )
