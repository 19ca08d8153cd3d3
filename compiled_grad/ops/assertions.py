"""Assertions as functions. On a tensor, a compiled function checks them in each call."""

from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor
from ..ir.eager.checks import require_none
from ..ir.errors import ArgumentTypeError
from ..ir.primitives.control import FAILURES
from ..ir.types import bool_
from .exchange import require_one_element
from .promotion import value_of


def _require(condition: Any, message: str, kind: str) -> None:
    if isinstance(condition, Tensor):
        require_one_element(condition, "an assertion")
        require_none(~value_of(condition, bool_), message, kind)
    elif not condition:
        raise FAILURES[kind](message)


def _assert(condition: Any, message: str) -> None:
    """`assert condition, message`, even under `python -O`."""
    _require(condition, str(message), "assertion")


def _assert_async(input: Tensor, assert_msg: str = "a tensor that must be nonzero is zero") -> None:
    """Raise a `RuntimeError` if the only element is zero."""
    _require(input, assert_msg, "runtime")


def _check(cond: Any, message: Callable[[], Any] | None = None) -> None:
    """Raise a `RuntimeError` with `message()` unless the condition holds. It may compare dynamic sizes."""
    if not isinstance(cond, bool | Tensor) or not (message is None or callable(message)):
        raise ArgumentTypeError("_check takes a bool, and a function that returns the message")
    if cond is not True:
        _require(cond, str(message()) if message else "a condition that must hold does not", "runtime")
