"""The traces of one function, and the search for the one that fits a call."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..core.dimensions import Sizes
from ..core.state import State
from ..core.tensor import Tensor
from ..guards.holders import is_same
from ..guards.reach import Identity, Reach, walk
from ..guards.snapshot import Snapshot
from ..guards.walk import Names, Walk
from ..ir.context import context, here, setting
from ..ir.errors import ProgramError, render
from ..ir.locks import new_lock
from .arrays import ArrayRefusal
from .binding import Binding
from .calls import Call, Run, global_holders
from .comparison import difference
from .limited import LimitedDict
from .program import Options, Program
from .sized import SizedProgram
from .trace import ProgramTrace

_SIZES_KEPT = 64
_WARN_AT = 8  # traces
_MODES = ("recording", "autocast", "anomalies")  # those that a function can change for good


class Match(NamedTuple):
    """A program that fits a call, with the tensors that it is to run on."""

    program: Program
    states: list[Any]
    reach: Reach


class Programs:
    """A function's programs, by key. The least recently added go when there are too many."""

    LIMIT = 256
    all: ClassVar[weakref.WeakSet[Programs]] = weakref.WeakSet()

    def __init__(self, options: Options) -> None:
        self.options, self.lock = options, new_lock()
        self._looked: tuple[Walk, Reach] | None = None  # by `reach`, for the `find` that follows it
        self._begin()
        self.all.add(self)

    def clear(self) -> None:
        with self.lock:
            self._begin()

    def _begin(self) -> None:
        self._by_key = LimitedDict[Hashable, list[Program]](self.LIMIT)
        self._needs: dict[Hashable, list[Identity]] = {}  # the objects without which a key cannot come again
        self._sized = LimitedDict[Hashable, Program | None](_SIZES_KEPT)
        self._counters: set[str] = set()  # the numbers that the function changes, and reads at run time
        self._constants: set[str] = set()  # those with which that has failed
        self._carried: set[str] = set()  # the tensors that it replaces
        self._names = Names()  # those that it computes
        self._guesses: dict[str, Any] = {}  # as they were in the last trace
        self.asks_for_ids = False  # whether it calls `id` on a list or a dict among its arguments
        self._traces, self._last, self._has_lock = 0, list[Any](), False

    @property
    def counts(self) -> bool:
        """Whether the function changes a number that it reads."""
        return bool(self._counters)

    @property
    def is_exclusive(self) -> bool:
        """Whether two calls at once might lose one's change. Before a trace, nobody knows."""
        return bool(self._counters or self._carried or self._has_lock or not self._traces)

    def reach(self, call: Call) -> Reach:
        with self.lock, setting(watch=None):
            self._looked = self._look(call)
            return self._looked[1]

    def find(self, call: Call, reach: Reach | None = None) -> Match:
        """The program for the call, traced now if need be. `reach` must be current."""
        modes = dict(vars(context))
        try:
            with self.lock, setting(watch=None):
                looked, self._looked = self._looked, None
                looked = looked if looked and looked[1] is reach else None
                match = (reach and self._cached(call, reach)) or self._cached_or_new(call, looked)
                if self.options.is_checked:
                    self._check(call, match)
                return match
        except KeyboardInterrupt:  # it may have struck just as a block of the trace was to restore a mode
            vars(context).clear()
            vars(context).update(modes)
            raise

    bind = Binding

    def for_backward(self, target: str) -> Programs:
        """What a backward changes, its forward reaches too."""
        programs = Programs(Options("backward", target, self.options.is_checked))
        programs._counters, programs._carried = self._counters, self._carried
        return programs

    def _look(self, call: Call) -> tuple[Walk, Reach]:
        names = self._counters - self._constants
        prefixes = tuple(name for name in names if name.endswith("["))

        def is_live(name: str, value: Any) -> bool:
            if type(value[0] if type(value) is tuple and value else value) is Tensor:
                return name in self._carried
            is_counter = name in names or name.startswith(prefixes)
            return is_counter or bool(call.is_live and call.is_live(name, value))

        walked = walk(call.function, self.options.name, call.roots(), self._names)
        return walked, Reach(
            walked, len(call.objects), is_live if names or self._carried or call.is_live else None
        )

    @staticmethod
    def _key(call: Call, reach: Reach) -> Hashable:
        captured = {state: index for index, state in enumerate(reach.states)} if call.states else {}
        return call.key, reach.key, tuple(map(captured.get, call.states))

    def _cached(self, call: Call, reach: Reach) -> Match | None:
        given = call.states + reach.states
        for general in self._by_key.get(self._key(call, reach), ()):
            program = self._at(general, call.sizes)
            if not program or (states := program.resolve(given)) is None or program.clashes(states):
                continue
            if program.holds(reach.objects(call.objects), states):
                return Match(program, states, reach)
        return None

    def _cached_or_new(self, call: Call, looked: tuple[Walk, Reach] | None) -> Match:
        """A trace may show a counter, a computed name or a callback, or fill a cache. Another follows."""
        has_filled, constants = False, set(self._constants)
        while True:
            (walked, reach), looked = looked or self._look(call), None
            if match := self._cached(call, reach):
                return match
            last, self._guesses = self._guesses, walked.guesses()
            changed = {name for name, now in self._guesses.items() if not is_same(last.get(name, now), now)}
            if varying := changed - self._counters:
                self._counters |= varying
                continue
            try:
                general, snapshot = self._trace(call, walked, reach)
            except Exception:
                if walked.predates_a_callback:
                    continue
                if self._counters <= self._constants:
                    self._constants = constants
                    raise
                self._constants |= self._counters
                continue
            if snapshot.has_filled_caches and has_filled:
                raise ProgramError(
                    "the function changes what a `functools.lru_cache` holds on each call",
                    help="give the cache more room, or clear it outside",
                )
            has_learned = len(walked.names) > len(self._names) or walked.predates_a_callback
            if has_learned or snapshot.has_filled_caches or not snapshot.counters <= self._counters:
                has_filled, self._names = snapshot.has_filled_caches, walked.names
                self._counters |= snapshot.counters
                snapshot.discard()
                continue
            self._carried |= snapshot.carried
            self._has_lock |= snapshot.has_lock
            match = self._match(general, call, reach)
            self._require_repeatable(call, match, snapshot)
            self._add(call, reach, general)
            return match

    def _trace(self, call: Call, walked: Walk, reach: Reach) -> tuple[Program, Snapshot]:
        pinned = list(call.pinned)
        while True:
            general, snapshot = self._trace_once(call, walked, reach, pinned)
            program = self._at(general, call.sizes)
            assert program, "a trace assumes only what holds for its own sizes"
            if not (clashing := program.clashes(general.traced_states or [])) or snapshot.has_filled_caches:
                return general, snapshot
            snapshot.discard()
            pinned += (state for state in clashing if state not in pinned)

    def _trace_once(
        self, call: Call, walked: Walk, reach: Reach, pinned: Collection[State]
    ) -> tuple[Program, Snapshot]:
        given = call.states + reach.states
        runs, symbols = list(call.runs), call.symbols and call.symbols(given)
        while True:
            trace = ProgramTrace(call, given, pinned, symbols, self.options.by_value)
            snapshot = trace.snapshot = Snapshot(walked, reach.live, call.has_arrays)
            try:
                result = trace.run(lambda: _watched(runs[0], snapshot, walked))  # noqa: B023
                return Program(trace, result, len(call.states), self.options, self), snapshot
            except Exception as error:
                if not (symbols := symbols and symbols.equated()):
                    runs, symbols = runs[1:], call.symbols and call.symbols(given)
                    if not runs or isinstance(error, ArrayRefusal):
                        raise
                snapshot.discard()

    def _match(self, general: Program, call: Call, reach: Reach) -> Match:
        states, general.traced_states = general.traced_states or [], None
        program = self._at(general, call.sizes)
        assert program
        program.traced_states = None
        return Match(program, states, reach)

    def _add(self, call: Call, reach: Reach, program: Program) -> None:
        for key, identities in list(self._needs.items()):
            if key not in self._by_key or any(identity.item() is None for identity in identities):
                del self._needs[key]
                self._by_key.pop(key, None)
        key = self._key(call, reach)
        self._by_key[key] = [program, *self._by_key.get(key, [])[: self.LIMIT]]
        self._needs[key] = list(reach.identities.values())
        self._count(call, reach)

    def _at(self, program: Program, sizes: Sizes) -> Program | None:
        """The program at these sizes, unless they are outside its bounds."""
        if not program.dimensions:
            return program
        if (key := (program, *sizes.values())) not in self._sized:
            values = program.dimensions.bind(sizes)
            self._sized[key] = SizedProgram(program, values) if values else None
        return self._sized[key]

    def _difference(self, call: Call, match: Match) -> tuple[str, Any] | None:
        """Between a program and a new trace."""
        walked, reach = self._look(call)
        general, snapshot = self._trace(call, walked, reach)
        snapshot.discard()
        both = match, self._match(general, call, reach)
        return difference(*((x.program, x.states, x.reach.objects(call.objects)) for x in both))

    def _check(self, call: Call, match: Match) -> None:
        if found := self._difference(call, match):
            raise ProgramError(
                f"`{self.options.name}` is stale: a new trace differs in {found[0]}",
                *([(found[1], "from here on")] if found[1] else []),
                (here(), "called here"),
                help="it may read the clock, a file or an installed package's private state: pass that in",
            )

    def _require_repeatable(self, call: Call, match: Match, snapshot: Snapshot) -> None:
        """Two faults show only as a difference from a second trace, which is made if there is cause."""
        if (source := snapshot.entropy) and self._difference(call, match):
            raise ProgramError(
                "the function draws from a generator without a seed; compiled, it would draw only once",
                (source.line or here(), "Python runs only while tracing"),
                help="use compiled_grad.rand and its kin, or draw outside and pass the result in",
            )
        written = [match.program.buffers[x].locate(match.states)[0].data for x in match.program.writes]
        for array in snapshot.arrays:
            if any(np.may_share_memory(array, memory) for memory in written):
                with _altered(array):
                    found = self._difference(call, match)
                if found:
                    raise ProgramError(
                        "NumPy reads an array that the function also writes through a tensor, "
                        "and would not see that write",
                        (found[1] or here(), "its value is used here"),
                        help="read it through the tensor too",
                    )

    def _count(self, call: Call, reach: Reach) -> None:
        modes, *parts = call.key
        named = [("the grad mode", modes), *(("an argument", part) for part in parts), *reach.key]
        last, self._last, self._traces = self._last, named, self._traces + 1
        if self._traces == _WARN_AT:
            changed = (
                f"{name} was {old}, and is now {now}"
                if name == same
                else f"it now reads {name}, and not {same}"
                for (same, old), (name, now) in zip(last, named)
                if (same, old) != (name, now) and not (name == same and isinstance(now, int))
            )
            otherwise = (
                "a number or a condition that it needs in Python, a `.grad`, or how its tensors overlap"
            )
            cause = next(changed, f"{otherwise} has changed")
            name = self.options.name
            message = f"`{name}` has been traced {_WARN_AT} times; this time because {cause[:300]}"
            help = (
                "pass what varies as a tensor or a float argument, and name the axes that vary in `dynamic`"
            )
            warnings.warn_explicit(render(message, [(here(), "called here")], help), UserWarning, *here())


def _watched(run: Run, snapshot: Snapshot, walked: Walk) -> Any:
    vars(context).update({name: getattr(context, name) for name in _MODES})
    with snapshot:
        for holder, keys in zip(global_holders(), (("dtype",), _MODES)):
            snapshot.add(holder, "a mode", keys)
        return run(snapshot, walked)


@contextmanager
def _altered(array: Any) -> Iterator[None]:
    before = array.copy()
    array[...] = ~before if array.dtype == bool else before * 2 + 1
    try:
        yield
    finally:
        array[...] = before
