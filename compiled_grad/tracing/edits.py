"""What a trace changed in the Python objects around it: to be refused, repeated on each call, or left."""

import io
import operator
import random
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import tree
from ..ir.context import Location, here
from ..ir.errors import ProgramError
from ..ir.sizes import Symbolic
from ..tensors import Tensor
from . import holders
from .reach import PLAIN, Identity, Reach


class Edit(NamedTuple):
    holder: int  # among the reached objects, followed by the arguments' containers
    key: Any
    value: Any


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree.flatten(value)[0])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | Symbolic) and not isinstance(value, bool)


def _fingerprint(item: Any) -> Any:
    """The state of a random generator or an iterator, or the contents of an array."""
    if isinstance(item, np.ndarray):
        return item.tobytes()
    if isinstance(item, types.GeneratorType):
        frame = item.gi_frame
        return frame and [frame.f_lasti, *map(Identity, frame.f_locals.values())]
    if isinstance(item, Iterator) and not isinstance(item, io.IOBase):
        return operator.length_hint(item), repr(item)
    if isinstance(item, random.Random):
        return item.getstate()
    if "numpy.random" in sys.modules and isinstance(item, np.random.RandomState | np.random.Generator):
        state = (
            item.get_state(legacy=False)
            if isinstance(item, np.random.RandomState)
            else item.bit_generator.state
        )
        return [np.asarray(leaf).tolist() for leaf in tree.flatten(state)[0]]
    return None


class Snapshot:
    def __init__(self, reach: Reach) -> None:
        self._reach, self._objects, self._owned = reach, list(reach.objects), dict(reach.holders)
        self._before = {index: holders.contents(self._objects[index]) for index in self._owned}
        shared = [random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
        self._fingerprints = [
            (x, mark) for x in (*shared, *reach.objects) if (mark := _fingerprint(x)) is not None
        ]
        self.index, self.arrays = reach.index, [x for x in reach.objects if isinstance(x, np.ndarray)]
        self.edits: list[Edit] = []
        self._counted: list[str] = []

    def add_arguments(self, containers: Sequence[Any]) -> None:
        for index, container in enumerate(containers, len(self._objects)):
            self._objects.append(container)
            self._owned[index], self._before[index] = True, holders.contents(container)

    def changes(self) -> Iterator[tuple[str, Location | None]]:
        """Each variable, attribute or container that the code mentions and has changed, and a line of it."""
        read, lines = self._reach.read, self._reach.lines
        for index, before in self._before.items():
            for key, old, new in holders.differences(before, holders.contents(self._objects[index])):
                name = read.get((index, key)) or read.get((index, ...)) or (key if key in lines else None)
                if name and not (type(old) is type(new) in PLAIN and old == new):
                    yield name, lines.get(name)

    def restore(self) -> None:
        """Take back the changes that a call must make only once it has succeeded, and note them."""
        for index, before in self._before.items():
            holder = self._objects[index]
            for key, old, new in holders.differences(before, holders.contents(holder)):
                name = self._reach.read.get((index, key)) or self._reach.read.get((index, ...))
                if name and _is_number(old) and _is_number(new):
                    if old == new:
                        continue
                    self._counted.append(key if key in self._reach.lines else name)
                elif self._is_repeated(index, key, old, new):
                    grows = isinstance(holder, list) and old is holders.MISSING
                    self.edits.append(Edit(index, sys.maxsize if grows else key, new))
                else:
                    continue
                holders.put(holder, key, old)

    def _is_repeated(self, index: int, key: Any, old: Any, new: Any) -> bool:
        """Whether a change is part of each call, and not just something that happened while tracing."""
        holder, reach = self._objects[index], self._reach
        is_container = isinstance(holder, (dict, *holders.SEQUENCES))
        is_read = (
            (index, key) in reach.read
            or (index, ...) in reach.read
            or (not is_container and key in reach.attributes)
        )
        if _has_tensor(old) or _has_tensor(new):
            return is_read or self._owned[index]
        return self._owned[index] and (is_read or not is_container or index >= len(reach.objects))

    def require_repeatable(self) -> None:
        for name in self._counted:
            raise ProgramError(
                f"the function changes the number `{name}`, which it also reads; compiled, it would not",
                (self._reach.lines.get(name) or here(), "Python runs only while tracing"),
                help="keep it in a tensor and update that in place, or change it outside and pass it in",
            )
        for item, mark in self._fingerprints:
            if _fingerprint(item) == mark:
                continue
            if isinstance(item, Iterator):
                raise ProgramError(
                    "the function advances an iterator that it captured; compiled, it would do so only once",
                    (self._reach.lines.get("next") or here(), "Python runs only while tracing"),
                    help="take the next item outside, and pass it in",
                )
            if isinstance(item, np.ndarray):
                raise ProgramError(
                    "the function changes a NumPy array that it captured; compiled, it would do so only once",
                    help="pass the array as an argument, or keep it in a tensor",
                )
            raise ProgramError(
                "the function draws from a generator of Python or NumPy; compiled, it would draw only once",
                (self._reach.lines.get("random") or here(), "Python runs only while tracing"),
                help="use compiled_grad.rand and its kin, or draw outside and pass the result in",
            )
