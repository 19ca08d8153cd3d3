"""The Python objects that a trace hands to code which runs later, during each call.

That code finds them as they are outside the function, so the function itself must leave them alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..ir.context import Location, context, here
from ..ir.errors import UnsupportedError
from . import holders
from .bytecode import BY_KEY
from .found import GLOBALS, Found
from .lookups import BUILT_INS
from .origins import Origin, origin_of, origin_of_module
from .walk import Walk

_SET_BY_TRACES = {name.removesuffix(BY_KEY) for name in BUILT_INS}


class Handed:
    """Each object, as it was when it was handed over."""

    def __init__(self) -> None:
        self._found: dict[int, Found] = {}
        self._hidden: dict[int, Any] = {}
        self._lines: dict[int, Location] = {}

    @property
    def objects(self) -> list[Any]:
        return [found.item for found in self._found.values()]

    def add(self, walk: Walk) -> None:
        for found in filter(lambda x: not _is_foreign_scope(x), walk.found):
            if (first := self._found.setdefault(id(found.item), found)) is found:
                self._hidden[id(found.item)], self._lines[id(found.item)] = found.hidden_state(), here()
            else:
                self._require_unchanged(first)
                first.contents, first.read = found.contents, first.read | found.read
                first.is_whole |= found.is_whole

    def require_unchanged(self) -> None:
        for found in self._found.values():
            self._require_unchanged(found)

    def _require_unchanged(self, found: Found) -> None:
        changes = holders.differences(found.item, found.contents, found.look())
        names = [found.name_of(key) for key, _ in changes if _is_read(found, key)]
        names += [found.name] * (found.hidden_state() != self._hidden[id(found.item)])
        if names:
            raise UnsupportedError(
                f"the function changes `{names[0]}`, and a Function that runs in Python would not see that",
                (self._lines[id(found.item)], "applied here"),
                help="pass the value as an argument of apply",
            )

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """The block runs that code once more. What it assigns in the user's objects is taken back."""
        self.require_unchanged()
        before = {found: found.look() for found in self._found.values()}
        with context.snapshot.overlooking(self._found) if context.snapshot else nullcontext():
            try:
                yield
            finally:
                for found, contents in before.items():
                    _take_back(found, contents)
                    found.contents, self._hidden[id(found.item)] = found.look(), found.hidden_state()


def _take_back(found: Found, contents: dict[Any, Any]) -> None:
    """Another package's object is left alone: its attributes may go with what changed in its arrays."""
    is_foreign = any(_is_foreign_scope(x) or _is_foreign_instance(x) for x in found.ancestors())
    if found.kind.is_assignable and not is_foreign:
        for key, value in holders.differences(found.item, found.look(), contents):
            if key != "__warningregistry__":
                holders.put(found.item, key, value)


def _is_read(found: Found, key: Any) -> bool:
    if holders.is_field(key) and key.__name__ == "__code__":  # which a trace may substitute
        return False
    return (found.is_whole or key in found.read) and not (found.name == GLOBALS and key in _SET_BY_TRACES)


def _is_foreign_scope(found: Found) -> bool:
    """Whether it is a module or a class that is not the user's, or has the variables of such a module."""
    if found.name == GLOBALS and type(found.item) is dict:
        return origin_of_module(str(found.item.get("__name__"))) is not Origin.USER
    is_scope = found.is_namespace or found.kind.is_module
    return is_scope and origin_of((found.owner or found).item) is not Origin.USER


def _is_foreign_instance(found: Found) -> bool:
    return bool(found.kind.bases) and not found.kind.is_class and found.kind.origin is Origin.FOREIGN
