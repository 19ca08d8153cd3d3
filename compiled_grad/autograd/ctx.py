"""The object that a Function's `forward` and `backward` share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ProgramError


class FunctionCtx:
    """What `forward` leaves for `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: tuple[Any, ...] | None = ()  # None between forward and backward, when the step has them
        self._saved_for_forward: tuple[Any, ...] = ()
        self._made: Sequence[Tensor] = ()  # during backward, those of its tensors that forward made
        self._dirty: Sequence[Tensor] = ()
        self._non_differentiable: Sequence[Tensor] = ()
        self._materialize = True

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """The tensors given to `save_for_backward`, with the values that they had when `forward` ended."""
        if self._saved is None:
            raise ProgramError("saved_tensors can be read only while the Function's backward runs")
        return self._saved

    @saved_tensors.setter
    def saved_tensors(self, tensors: Iterable[Tensor | None]) -> None:
        self._saved = tuple(tensors)

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep the tensors for `saved_tensors`."""
        self._saved = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """These are the `saved_tensors` that `jvp` sees."""
        self._saved_for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """These inputs were changed in place. Each must be returned too."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """These outputs get no history."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Whether an output that no gradient reaches gets zeros, or None."""
        self._materialize = value


def holds_data(ctx: FunctionCtx) -> bool:
    """Whether there are tensors on it, or in its lists and dicts."""
    return _has_tensor(vars(ctx))


def _has_tensor(item: Any, depth: int = 4) -> bool:
    if depth and isinstance(item, tuple | list | dict):
        return any(_has_tensor(x, depth - 1) for x in (item.values() if isinstance(item, dict) else item))
    return isinstance(item, Tensor)


@contextmanager
def showing(
    ctx: FunctionCtx, attributes: Mapping[str, Any], proxies: Iterable[tuple[Tensor, Tensor]]
) -> Iterator[None]:
    """For the length of a block `ctx` has these attributes, and each pair's first tensor is its second.

    What is shown may have the Function in its history, so it would make a cycle if it stayed.
    """
    changes: list[tuple[Any, str, Any]] = [(ctx, name, value) for name, value in attributes.items()]
    changes += [(tensor, "_state", other._state) for tensor, other in proxies if tensor is not other]
    before = [getattr(holder, name) for holder, name, _ in changes]
    try:
        for change in changes:
            _set(*change)
        yield
    finally:
        for (holder, name, shown), old in zip(changes, before):
            if getattr(holder, name, None) is shown:
                _set(holder, name, old)


def _set(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, Tensor):
        holder._state.changed()
    setattr(holder, name, value)
