"""One object that a function can get hold of, and what the function can do with it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..ir.context import Location
from . import holders, native
from .bytecode import Use
from .kinds import Kind

GLOBALS, MODES = "a module's variables", "a mode"  # names of holders that no code names


@dataclass(eq=False, slots=True)
class Found:
    """An object that the walk has reached."""

    item: Any
    kind: Kind
    name: str  # these three say how it was first reached
    line: Location | None = None
    parent: Found | None = None
    contents: dict[Any, Any] = field(default_factory=dict)
    read: set[Any] = field(default_factory=set)  # keys, which need not be there
    assigned: set[Any] = field(default_factory=set)  # `...` stands for any key
    lines: dict[Any, Location] = field(default_factory=dict)  # where some of the keys are used
    links: list[Any] = field(default_factory=list)  # other objects that it leads to for good
    uses: set[Use] = field(default_factory=set)
    owner: Found | None = None  # if this is a `__dict__`
    has_escaped: bool = False
    is_open: bool = False  # an entry is read as soon as any code names it
    is_whole: bool = False  # every entry is read

    def look(self) -> dict[Any, Any]:
        """Its contents as they are now."""
        if self.kind.type is dict and not self.is_opaque:
            return self.item.copy()  # type: ignore[no-any-return]
        if self.is_opaque or self.kind.is_proxy:
            return {}
        found = holders.contents(self.item, self.kind.fields.values())
        if self.kind.is_native:
            known = set(map(id, found.values()))
            found.update(enumerate(x for x in native.referents(self.item) if id(x) not in known))
        return found

    def is_outdated(self) -> bool:
        return native.addresses(tuple(self.look().values())) != native.addresses(
            tuple(self.contents.values())
        )

    def hidden_state(self) -> native.Hidden | None:
        return native.hidden_state(self.item) if self.kind.is_native and not self.is_opaque else None

    def name_of(self, key: Any) -> str:
        if self.owner or self.kind.is_class or self.name == GLOBALS:
            return str(key)
        if holders.is_field(key):
            return self.name if key is holders.CELL or key.__name__.startswith("__") else key.__name__
        is_item = type(key) in holders.PLAIN and not self.kind.is_native and self.name != MODES
        return f"{self.name}[{key!r}]" if is_item else self.name

    def reached(self) -> list[Any]:
        """The objects that the function can get from it."""
        return [*self.links, *(x for entry in self.contents.items() if entry[0] in self.read for x in entry)]

    def ancestors(self) -> Iterator[Found]:
        """Itself, and the objects through which it was first reached."""
        found: Found | None = self
        while found:
            yield found
            found = found.parent

    @property
    def is_opaque(self) -> bool:
        return self.kind.is_opaque(self.item)

    @property
    def is_log(self) -> bool:
        """Whether it is a list that is only appended to."""
        return self.kind.type is list and not self.has_escaped

    @property
    def is_namespace(self) -> bool:
        """Whether it is a class, or has the variables of a module."""
        return self.kind.is_class or bool(self.owner and self.owner.kind.is_module)
