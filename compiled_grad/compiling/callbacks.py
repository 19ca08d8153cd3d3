"""The user's code that a later backward runs: hooks, and each `Function` with its `ctx`.

The forward's trace made those objects, and they refer to that call's arguments. So each call gets its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from ..core.number import Number
from ..core.tensor import Tensor
from ..guards.blueprint import Blueprint
from ..guards.reach import Reach
from ..guards.snapshot import Edit
from ..ir.context import here
from ..ir.eager.history import Step
from ..ir.errors import UnsupportedError
from .recipe import Recipe


class Callbacks:
    """The user's backward code of one trace. Its steps hold that only while a backward is traced."""

    def __init__(self, steps: Sequence[Step], recipe: Recipe) -> None:
        def is_leaf(item: Any) -> bool:
            return isinstance(item, Tensor) or type(item) is Number or recipe.is_outside(item)

        self._steps = steps
        self.blueprint = Blueprint([(step.hooks, step.callback) for step in steps], is_leaf)
        self.leaves = list(map(recipe.leaf_for_backward, self.blueprint.leaves))
        traced = (x for kind, x in self.leaves if kind == "constant" and isinstance(x, Tensor))
        self._returned = [x for x in traced if recipe.makes(x)]
        self.blueprint.forget()
        self._install([(step.hooks and [_absent], None) for step in steps])

    def require_repeatable(self, edits: Sequence[Edit], objects: Sequence[Any]) -> None:
        """The caller has a tensor of its own for each traced one, and would not see that one's attributes."""
        for edit in edits:
            if any(objects[edit.holder] is vars(tensor) for tensor in self._returned):
                raise UnsupportedError(
                    f"this backward sets `{edit.name}` on a tensor that the compiled function has returned",
                    (edit.line or here(), ""),
                    help="keep it on a module or in a dict",
                )

    def _install(self, code: Sequence[Any]) -> None:
        for step, (hooks, callback) in zip(self._steps, code):
            step.hooks, step.callback = hooks, callback

    @contextmanager
    def installed(self, code: Sequence[Any]) -> Iterator[None]:
        before = [(step.hooks, step.callback) for step in self._steps]
        self._install(code)
        try:
            yield
        finally:
            self._install(before)


class CallCode:
    """One call's callbacks. Calls with the same leaves share them, until a backward changes something."""

    def __init__(self, callbacks: Callbacks, leaves: list[Any]) -> None:
        self._callbacks, self.leaves = callbacks, leaves
        self._objects: list[Any] | None = None
        self.reaches: dict[bool, Reach] = {}  # of a backward that keeps history, and of one that does not
        self._numbers = {id(x) for x, (kind, _) in zip(leaves, callbacks.leaves) if kind == "number"}

    @property
    def objects(self) -> list[Any]:
        """They are made when a backward first needs them."""
        if self._objects is None:
            leaves = [x() if type(x) is _Weak else x for x in self.leaves]
            self._objects = self._callbacks.blueprint.build(leaves)[0]
        return self._objects

    def is_live(self, name: str, value: Any) -> bool:
        """The run-time numbers of the forward are run-time numbers of the backward too."""
        return not self._numbers.isdisjoint(map(id, value if type(value) is tuple else [value]))

    def detached(self) -> CallCode:
        """Takes the objects away from the calls that shared them."""
        own = CallCode(self._callbacks, self.leaves)
        own._objects, self._objects, self.reaches = self._objects, None, {}
        return own

    def released(self) -> CallCode:
        """One that does not keep the call's arguments alive."""
        is_argument = [
            kind == "state" and type(x) is not _Weak
            for x, (kind, _) in zip(self.leaves, self._callbacks.leaves)
        ]
        leaves = [_Weak(x) if weakly else x for x, weakly in zip(self.leaves, is_argument)]
        return CallCode(self._callbacks, leaves) if any(is_argument) else self


class _Weak(weakref.ref[Any]):
    """A weak reference that stands for its object, unlike one of the user's."""


def _absent(gradient: Any) -> NoReturn:
    """In the place of a step's hooks, so that it still counts as having some."""
    raise AssertionError("hooks run only while they are installed")
