"""The traces of one function, and the search for the one that fits a call."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from ..state import State
from .dimensions import Sizes
from .limited import LimitedDict
from .program import Program
from .sized import SizedProgram

_SIZES_KEPT = 64


class Programs:
    """By key. The least recently added go when there are too many."""

    LIMIT = 256

    def __init__(self) -> None:
        self._by_key = LimitedDict[Hashable, list[Program]](self.LIMIT)
        self._sized = LimitedDict[Hashable, Program | None](_SIZES_KEPT)

    def find(
        self,
        key: Hashable,
        given: Sequence[State],
        trace: Callable[[Collection[State]], Program],
        sizes: Sizes,
    ) -> tuple[Program, list[Any]]:
        for general in self._by_key.get(key, ()):
            program = self._at(general, sizes)
            if program and (states := program.resolve(given)) is not None and not program.clashes(states):
                return program, states
        pinned: list[State] = []
        while True:
            general = trace(pinned)
            states, general.traced_states = general.traced_states or [], None
            program = self._at(general, sizes)
            assert program, "a trace assumes only what holds for its own sizes"
            if not (clashing := program.clashes(states)):
                break
            pinned += (state for state in clashing if state not in pinned)
        self._by_key[key] = [general, *self._by_key.get(key, [])[: self.LIMIT]]
        return program, states

    def _at(self, program: Program, sizes: Sizes) -> Program | None:
        """The program at these sizes, unless they are outside its bounds."""
        if not program.dimensions:
            return program
        if (key := (program, *sizes.values())) not in self._sized:
            values = program.dimensions.bind(sizes)
            self._sized[key] = SizedProgram(program, values) if values else None
        return self._sized[key]
