"""The dicts in which PyTorch keeps a module's members and hooks, which scripts read and edit."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from typing import Any

Read = Callable[[Any], dict[Any, Any]]
Put = Callable[[Any, Any, Any], None]
Remove = Callable[[Any, Any], None]


class Entries(MutableMapping[Any, Any]):
    """Holds nothing itself: each read and each edit goes to the module."""

    def __init__(self, module: Any, read: Read, put: Put, remove: Remove) -> None:
        self._module, self._read, self._put, self._remove = module, read, put, remove

    def copy(self) -> dict[Any, Any]:
        return self._read(self._module)

    def items(self) -> ItemsView[Any, Any]:
        return self.copy().items()

    def values(self) -> ValuesView[Any]:
        return self.copy().values()

    def __getitem__(self, key: Any) -> Any:
        return self.copy()[key]

    def __setitem__(self, key: Any, item: Any) -> None:
        self._put(self._module, key, item)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self._remove(self._module, key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __repr__(self) -> str:
        return repr(self.copy())


def entries(read: Read, put: Put, remove: Remove = delattr) -> Any:
    """The property. Assigning to it replaces all the entries."""

    def get(module: Any) -> Entries:
        return Entries(module, read, put, remove)

    def replace(module: Any, items: Mapping[Any, Any]) -> None:
        items = dict(items.items())
        for key in read(module):
            remove(module, key)
        get(module).update(items)

    return property(get, replace)
