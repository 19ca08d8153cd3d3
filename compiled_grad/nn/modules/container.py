"""Modules that hold other modules, or parameters. The entries are attributes, like any module's."""

import itertools
import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from ...core.tensor import Tensor
from ...ir.errors import RangeError
from ..module import Module
from ..parameter import Parameter


class _Container(Module):
    """A module that only holds modules or parameters."""

    _kind: type = Module
    _keys: tuple[str, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, self._kind) and name not in self._keys:
            self._keys += (name,)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._keys = tuple(key for key in self._keys if key != name)

    def _put(self, key: str, item: Any) -> None:
        if self._kind is Parameter and isinstance(item, Tensor) and not isinstance(item, Parameter):
            item = Parameter(item)
        self._register(key, item, self._kind)
        if key not in self._keys:  # None too keeps its place
            self._keys += (key,)

    def _entries(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self._keys}

    def __len__(self) -> int:
        return len(self._keys)


class _List(_Container):
    """A container with a list's methods."""

    def _key(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise RangeError(f"index {index} is out of range for a {type(self).__name__} of {len(self)}")
        return self._keys[index]

    def _renumber(self, items: list[Any]) -> None:
        for key in self._keys:
            delattr(self, key)
        self.extend(items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries().values())

    def __getitem__(self, index: Any) -> Any:
        return self._slice(index) if isinstance(index, slice) else getattr(self, self._key(index))

    def _slice(self, index: slice) -> Any:
        return (ModuleList if self._kind is Module else ParameterList)(list(self)[index])

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._key(index), item)

    def __delitem__(self, index: Any) -> None:
        self.pop(index)

    def pop(self, key: Any = -1) -> Any:
        """Remove the member at a position, and return it."""
        result, items = self[key], list(self)
        del items[key]
        self._renumber(items)
        return result

    def insert(self, index: int, module: Any) -> Self:
        """Add a member before a position. Those after it are numbered again."""
        *items, member = self.append(module)  # first, so that a refusal leaves the list whole
        self._renumber([*items[:index], member, *items[index:]])
        return self

    def append(self, module: Any) -> Self:
        """Add a member at the end."""
        self._put(next(key for key in map(str, itertools.count(len(self))) if key not in vars(self)), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        """Add several members at the end."""
        for item in list(modules):
            self.append(item)
        return self

    __iadd__ = extend

    def __add__(self, other: Iterable[Any]) -> Any:
        return self[:0].extend([*self, *other])


class _Dict(_Container):
    """A container with a dict's methods."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __getitem__(self, key: str) -> Any:
        return self._entries()[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def pop(self, key: str) -> Any:
        """Remove the member of this name, and return it."""
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        """Remove every entry."""
        for key in self:
            self.pop(key)

    def update(self, entries: Any) -> None:
        """Add the entries of a mapping, or of a list of pairs."""
        for key, item in dict(entries).items():
            self[key] = item

    def keys(self) -> KeysView[str]:
        """The names, in order."""
        return self._entries().keys()

    def values(self) -> ValuesView[Any]:
        """The members, in order."""
        return self._entries().values()

    def items(self) -> ItemsView[str, Any]:
        """The names and their members, in order."""
        return self._entries().items()


class ModuleList(_List):
    """A list whose modules are submodules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    def _child_reprs(self) -> list[str]:
        """A run of like modules is printed once."""
        lines, start = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            lines.append(
                f"({start}-{start + count - 1}): {count} x {text}" if count > 1 else f"({start}): {text}"
            )
            start += count
        return lines


class ParameterList(_List):
    """A list whose tensors are parameters."""

    _kind = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)


class ModuleDict(_Dict):
    """A dict whose modules are submodules."""

    def __init__(self, modules: Any = None) -> None:
        self.update(modules or {})


class ParameterDict(_Dict):
    """A dict whose tensors are parameters."""

    _kind = Parameter

    def __init__(self, parameters: Any = None) -> None:
        self.update(parameters or {})

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter of this name, if there is one."""
        return self._entries().get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """The parameter of this name, which is `default` if there was none."""
        self[key] = self.get(key, default)
        return self[key]


class Sequential(_List):
    """Calls its modules one after another. Give it the modules, or one dict that names them."""

    def __init__(self, *modules: Any) -> None:
        named = len(modules) == 1 and isinstance(modules[0], Mapping)
        for key, module in modules[0].items() if named else enumerate(modules):
            self._put(str(key), module)

    def __mul__(self, count: int) -> "Sequential":
        return Sequential(*list(self) * count)

    __rmul__ = __mul__

    def _slice(self, index: slice) -> Any:
        return Sequential(dict(list(self._entries().items())[index]))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input
