"""The IREE module through which compiled code calls Python."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import iree.runtime as iree
import numpy as np

from ..ir.errors import Error
from ..ir.specialize import specialize
from ..ir.types import Array, Type
from ..passes.emit.callbacks import MODULE, Site


class Raised(Error):
    """Carries what a callback raised out of a call that has written nothing."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"a Function that runs in Python raised {error!r}")
        self.error = error


class Callbacks:
    """The callbacks of one executable. After one has raised, the rest give zeros until the call ends."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self.begin({})
        interface = iree.PyModuleInterface(MODULE, lambda _: None)
        for number, site in enumerate(sites):
            # Python's collector cannot see through the module, so it must not close a cycle.
            call = partial(Callbacks._call, weakref.proxy(self), number)
            interface.export(f"f{number}", f"0{'rI' * len(site.types)}_v", call)
        self.module = interface.create()

    def begin(self, sizes: Mapping[str, int]) -> None:
        self._sizes, self._kept = sizes, list[Any]()
        self.error: BaseException | None = None

    def _call(self, number: int, state: None, *places: Any) -> None:
        site = self._sites[number]
        arrays = list(map(self._array, site.types, places[::2], places[1::2]))
        operands, targets = arrays[: len(site.operands)], arrays[len(site.operands) :]
        keep = self._kept if len(site.results) - 2 in site.read else None
        results: Sequence[Any] = [0] * len(site.results)
        if self.error is None:
            try:
                results = site.function.run(operands, specialize(site.results, self._sizes), keep)
            except BaseException as error:
                self.error = error
        for position, target in zip(site.read, targets):
            target[...] = results[position]

    def _array(self, type: Type, buffer: Any, offset: int) -> Array:
        shape, dtype = specialize(type, self._sizes)
        return np.ndarray(shape, dtype.numpy, buffer.deref(iree.HalBuffer).map(), offset)
