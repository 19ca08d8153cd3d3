"""A dynamic program at one call's sizes: the same graph and compiled code, with a recipe in integers."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from ..core.dimensions import Sizes
from ..core.tensor import Size
from ..ir.eager.storage import Storage
from ..ir.errors import UnsupportedError
from ..ir.layout import Layout
from ..ir.specialize import specialize
from ..passes.emit.module import MAX_ELEMENTS
from ..runtime.executable import Executable
from .program import Program
from .recipe import Filled, Template
from .trace import Buffer


class SizedProgram(Program):
    """A `Program` whose symbols have values."""

    def __init__(self, general: Program, sizes: Sizes) -> None:
        vars(self).update(vars(general))
        self.general, self.sizes, self._known = general, sizes, dict[Any, Any]()
        self.is_exceptional = bool(general.dimensions and general.dimensions.is_exceptional(sizes))
        self._require_addressable()
        self.conditions = [*general.conditions, *general.value_guard.conditions(sizes)]
        self.buffers = list(map(self._buffer, general.buffers))
        self.sources = [
            (source, expected and expected.over(self.concrete(Layout(expected.shape, expected.strides))))
            for source, expected in general.sources
        ]
        self.writes = {
            position: {self.concrete(region): writer for region, writer in regions.items()}
            for position, regions in general.writes.items()
        }
        recipe = self.recipe = copy.copy(general.recipe)
        recipe.tensors = [spec._replace(layout=self.concrete(spec.layout)) for spec in recipe.tensors]
        recipe.grads = [(owner, self._template(grad)) for owner, grad in recipe.grads]
        self.result, self.prints = self._template(general.result), list(map(self._template, general.prints))
        self.edits = [edit._replace(value=self._template(edit.value)) for edit in general.edits]
        self.parts = self._template(general.parts)

    @property
    def executable(self) -> Executable:
        return self.general.executable

    def concrete(self, item: Any) -> Any:
        if item not in self._known:
            self._known[item] = specialize(item, self.sizes)
        return self._known[item]

    def _require_addressable(self) -> None:
        for type, node in self.general.types.items():
            if self.concrete(type).size > MAX_ELEMENTS:
                limit = f"a compiled tensor has at most {MAX_ELEMENTS:,} elements"
                raise UnsupportedError(f"{limit}, and this is {self.concrete(type)}", (node.location, ""))

    def _buffer(self, buffer: Buffer) -> Buffer:
        members = [replace(member, layout=self.concrete(member.layout)) for member in buffer.members]
        return replace(buffer, storage=Storage(None, self.concrete(buffer.storage.type)), members=members)

    def _template(self, template: Template) -> Template:
        return template._replace(leaves=[(kind, self._leaf(which)) for kind, which in template.leaves])

    def _leaf(self, which: Any) -> Any:
        if isinstance(which, Filled):
            return which._replace(type=self.concrete(which.type))
        return Size(map(self._leaf, which)) if isinstance(which, Size) else specialize(which, self.sizes)
