"""Grad mode and the overwrite mode. Each holds per thread, in a `with` block or as a decorator."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar, cast, overload

from ..core.state import tracking
from ..ir.context import context, setting
from ..ir.errors import ArgumentError

F = TypeVar("F", bound=Callable[..., Any])


class Mode:
    """Sets some attributes of `context`, in a `with` block or around a function."""

    _modes: dict[str, Any]
    _entered: list[setting]

    @overload
    def __new__(cls, function: F, /) -> F: ...  # type: ignore[misc]
    @overload
    def __new__(cls, *args: Any, **keywords: Any) -> Self: ...
    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        if len(args) == 1 and callable(args[0]):  # a decorator without parentheses
            return cls()(args[0])
        mode = super().__new__(cls)
        mode._entered = []
        return mode

    def __enter__(self) -> None:
        self._entered.append(block := setting(**self._modes))
        block.__enter__()

    def __exit__(self, *error: object) -> None:
        self._entered.pop().__exit__()

    def __call__(self, function: F) -> F:
        def call(*args: Any, **keywords: Any) -> Any:
            with setting(**self._modes):
                return function(*args, **keywords)

        def generate(*args: Any, **keywords: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **keywords)
            resume, reply = generator.send, None
            while True:
                with setting(**self._modes):
                    try:
                        item = resume(reply)
                    except StopIteration as stop:
                        return stop.value
                try:
                    resume, reply = generator.send, (yield item)
                except BaseException as error:  # from `throw` or `close`
                    resume, reply = generator.throw, error

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return cast(F, functools.wraps(function)(wrapper))


def _grad_mode(enabled: bool) -> dict[str, Any]:
    return {"recording": True, "hidden": False} if enabled else {"recording": False}


class no_grad(Mode):
    """Results have no history, and writes change values but no history."""

    _modes = _grad_mode(False)


class enable_grad(Mode):
    """Keep history again, inside `no_grad`."""

    _modes = _grad_mode(True)


class inference_mode(Mode):
    """The same as `no_grad`: its results may be used anywhere afterwards."""

    def __init__(self, mode: bool = True) -> None:
        self._modes = _grad_mode(not mode)


class Switch(Mode):
    """Takes effect at once, and until the end of the block if there is one."""

    def __init__(self, modes: dict[str, Any]) -> None:
        self._modes = modes
        self._before = {name: getattr(context, name) for name in self._modes}
        vars(context).update(self._modes)

    def __enter__(self) -> None:
        vars(context).update(self._before)
        super().__enter__()

    def __call__(self, function: F) -> F:
        vars(context).update(self._before)
        return super().__call__(function)


class set_grad_enabled(Switch):
    """Takes effect at once, and until the end of the block if there is one."""

    def __init__(self, mode: bool) -> None:
        super().__init__(_grad_mode(mode))


class detect_anomaly(Mode):
    """Warn, with its line and iteration, when an op or its derivative first makes a NaN or an infinity."""

    def __init__(self, check_nan: bool = True) -> None:
        self._modes = {"anomalies": bool(check_nan)}


class set_detect_anomaly(Switch):
    """As `detect_anomaly`, but it takes effect at once, and until the end of the block if there is one."""

    def __init__(self, mode: bool = True, check_nan: bool = True) -> None:
        super().__init__({"anomalies": bool(mode and check_nan)})


def is_anomaly_enabled() -> bool:
    """Whether ops on this thread warn of a NaN or an infinity."""
    return context.anomalies


def is_grad_enabled() -> bool:
    """Whether ops on this thread keep history for backward."""
    return tracking()


def is_strict(mode: str) -> bool:
    if mode not in ("preserve", "error"):
        raise ArgumentError(f'on_overwrite must be "preserve" or "error", not {mode!r}')
    return mode == "error"


class on_overwrite(Mode):
    """What happens when a write destroys elements that backward needs: "preserve" them, or raise an "error".

    The mode that counts is the one in force when the elements are saved.
    """

    def __init__(self, mode: str) -> None:
        self._modes = {"strict": is_strict(mode)}
