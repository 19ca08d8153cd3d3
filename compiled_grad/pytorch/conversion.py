"""Swap our tensors and modules for what PyTorch code expects, and back, wherever they are held.

A module gets a *twin*: an instance of its PyTorch class, made for one call. Any other object is changed in
place, so that what the code does to it, as to a key-value cache, is there afterwards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, GeneratorType, MethodType
from typing import Any

import torch

from ..autograd.ctx import FunctionCtx
from ..guards import holders
from ..guards.kinds import Kind
from ..guards.origins import Origin
from ..ir.errors import UnsupportedError
from ..nn.module import Module
from . import twins
from .wrappers import Wrapper, shared, unwrap_leaf, wrap_leaf


class Conversion:
    """What has been swapped for one call, and for the calls back to our code within it."""

    def __init__(self, resume: Callable[[Conversion, Any], Any] | None = None) -> None:
        """`resume` makes a generator of ours from one that PyTorch code has left behind."""
        self._resume = resume
        self._twins: dict[Module, Any] = {}
        self._foreign: dict[int, Any] = {}  # PyTorch's own tensors and modules that were given, and stay so
        self._originals: dict[int, tuple[Any, Any]] = {}  # of what cannot change in place: copy and source

    @property
    def modules(self) -> list[Module]:
        return list(self._twins)

    def enter(self, item: Any) -> Any:
        return _Pass(self._entering, self._remember, self._is_theirs).visit(item)

    def leave(self, item: Any) -> Any:
        return _Pass(self._leaving, self._recall, lambda cell: id(cell) in self._foreign).visit(item)

    def _is_theirs(self, cell: CellType) -> bool:
        """A variable of a PyTorch function that may still be running, as a hook's closure has."""
        content = holders.get(cell, holders.CELL)
        if is_theirs := isinstance(content, torch.Tensor) or twins.is_theirs(content):
            self._foreign[id(cell)] = cell
        return is_theirs

    def _entering(self, item: Any, walk: _Pass) -> Any:
        if isinstance(item, Module):
            twin = walk.seen[id(item)] = self._twins[item] = twins.blank(item, self._twins.get(item))
            twins.fill(twin, item, walk.visit)
            return twin
        if isinstance(item, torch.Tensor | torch.nn.Module | torch.optim.Optimizer | GeneratorType):
            return self._foreign.setdefault(id(item), item)
        return wrap_leaf(item)

    def _leaving(self, item: Any, walk: _Pass) -> Any:
        if id(item) in self._foreign and type(item) is not Wrapper:
            return item
        if type(item) is GeneratorType and self._resume:
            return self._resume(self, item)
        if isinstance(item, torch.optim.Optimizer):
            raise UnsupportedError(
                "PyTorch's optimizers cannot train an imported model", help="use those of compiled_grad.optim"
            )
        if twins.is_theirs(item):
            module = walk.seen[id(item)] = twins.module_of(item)
            twins.write_back(item, module, walk.visit)
            self._twins[module] = item
            return module
        if isinstance(item, torch.Tensor) and type(item) is not Wrapper:
            return shared(item).clone()
        return unwrap_leaf(item)

    def _remember(self, old: Any, new: Any) -> Any:
        self._originals[id(new)] = new, old
        return new

    def _recall(self, old: Any, new: Any) -> Any:
        """The object that `old` was copied from on entering, so that a compiled function sees no change."""
        return self._originals.get(id(old), (old, new))[1]


class _Pass:
    """One visit to each object."""

    def __init__(
        self, convert: Callable[..., Any], copied: Callable[..., Any], skips: Callable[..., bool]
    ) -> None:
        self._convert, self._copied, self._skips = convert, copied, skips
        self.seen: dict[int, Any] = {}
        self._alive: list[Any] = []

    def visit(self, item: Any) -> Any:
        if type(item) in holders.PLAIN:
            return item
        if id(item) not in self.seen:
            self._alive.append(item)
            self.seen[id(item)] = item
            self.seen[id(item)] = self._visit(item)
        return self.seen[id(item)]

    def _visit(self, item: Any) -> Any:
        kind: Any = type(item)
        if (fields := _fields(kind)) is not None:
            for key, value in holders.contents(item, fields).items():
                if (new := self.visit(value)) is not value:
                    holders.put(item, key, new)
        elif kind is FunctionType:
            self.visit(tuple(cell for cell in item.__closure__ or () if not self._skips(cell)))
        elif type(item) is MethodType:
            return self._rebuilt(item, (item.__func__, item.__self__), lambda new: MethodType(*new))
        elif type(item) is functools.partial:
            rebuild: Any = functools.partial
            parts, keywords = (item.func, *item.args), self.visit(item.keywords)
            return self._rebuilt(item, parts, lambda new: rebuild(*new, **keywords))
        elif kind is tuple or (isinstance(item, tuple) and hasattr(kind, "__match_args__")):
            return self._rebuilt(
                item, item, functools.partial(tuple.__new__, kind) if hasattr(kind, "_make") else kind
            )
        else:
            new = self._convert(item, self)
            return self._copied(item, new) if isinstance(item, tuple) else new
        return item

    def _rebuilt(self, item: Any, parts: Iterable[Any], make: Callable[[list[Any]], Any]) -> Any:
        new = list(map(self.visit, parts))
        return item if all(a is b for a, b in zip(parts, new)) else self._copied(item, make(new))


@functools.lru_cache(maxsize=1 << 10)
def _fields(kind: Any) -> list[Any] | None:
    """The fields to convert, or None unless objects of this class are changed in place."""
    about = Kind(kind)
    is_ours = about.origin is Origin.LIBRARY and kind is not FunctionCtx
    special = Module | torch.nn.Module | torch.optim.Optimizer | FunctionType | type
    is_special = issubclass(kind, special) or about.is_module
    if (
        is_ours
        or is_special
        or about.is_tensor
        or about.is_internal
        or not (about.is_assignable or kind is CellType)
    ):
        return None
    return [field for field in about.fields.values() if field is not holders.CLASS]
