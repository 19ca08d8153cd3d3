"""A parameter group, whose floats a compiled step reads at run time."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from .. import changes
from ..ir.context import context
from ..ir.errors import ProgramError
from ..ir.types import float64
from ..ops.creation import tensor
from ..tensors import Tensor


def _is_live(name: str, value: Any) -> bool:
    """A zero stays a constant, so that the term that it switches off is never compiled."""
    return isinstance(value, float) and (value != 0 or name == "lr")


class ParamGroup(dict[str, Any]):
    """A dict that mirrors each of its floats in a tensor."""

    def __init__(self, entries: Any) -> None:
        self._mirrors: dict[tuple[str, int | None], Tensor] = {}
        self._graph = context.graph  # a group made while tracing is new on each call, and needs no mirrors
        self.update(entries)

    def require_settable(self, name: str) -> None:
        if context.graph is not self._graph:
            raise ProgramError(
                f"an optimizer's {name!r} cannot be changed inside a compiled function",
                help="set it, or step the scheduler, outside: that causes no new compile",
            )

    def __setitem__(self, name: str, value: Any) -> None:
        self.require_settable(name)
        if self._graph is None:
            value = float(value) if name == "lr" and isinstance(value, int | np.number) else value
            value = tuple(value) if name == "betas" else value
            before = self.shadow(name) if name in self else self
            for position, item in enumerate(value) if isinstance(value, tuple) else [(None, value)]:
                if not _is_live(name, item):
                    self._mirrors.pop((name, position), None)
                elif (name, position) in self._mirrors:
                    self._mirrors[name, position]._state.variable.storage.data[...] = item
                else:
                    self._mirrors[name, position] = tensor(item, float64)
        super().__setitem__(name, value)
        if self._graph is None and not _same(before, self.shadow(name)):
            changes.structure.renew()

    def __getitem__(self, name: str) -> Any:
        if context.graph is self._graph:
            return super().__getitem__(name)
        return self._with_mirrors(name, context.tracer.number)

    def shadow(self, name: str) -> Any:
        """The entry as a compiled function depends on it: with mirrors in place of the floats."""
        return self._with_mirrors(name, lambda mirror: mirror)

    def _with_mirrors(self, name: str, convert: Any) -> Any:
        def mirrored(position: int | None, item: Any) -> Any:
            return convert(self._mirrors[name, position]) if _is_live(name, item) and self._mirrors else item

        value = super().__getitem__(name)
        if isinstance(value, tuple):
            return tuple(mirrored(position, item) for position, item in enumerate(value))
        return mirrored(None, value)

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # defined only so that `**group` goes through `__getitem__`

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 - dict.get would skip __getitem__

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def update(self, *others: Any, **entries: Any) -> None:
        for name, value in dict(*others, **entries).items():
            self[name] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc,override]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ParamGroup, (dict(self),)

    def __traced__(self) -> dict[str, Any]:
        return {name: self.shadow(name) for name in self}


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second
