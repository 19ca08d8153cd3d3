"""Checks on the options of layers, optimizers and loaders."""

from collections.abc import Collection
from typing import Any

from ..ir.errors import ArgumentError, UnsupportedError


def refuse(**options: Any) -> None:
    """For PyTorch's options that we lack: each must be left off."""
    for name, value in options.items():
        if value:
            raise UnsupportedError(f"{name}={value!r} is not supported", help="leave it at its default")


def require_one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ArgumentError(f"{name} must be between 0 and 1, not {value}")
