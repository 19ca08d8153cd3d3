"""A program tied to the captured tensors' buffers, so that a call does no work for each of them."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from ..core.interrupts import HeldInterrupts
from ..core.state import State
from ..ir.context import here
from ..ir.eager import stamps
from ..ir.eager.storage import Storage
from ..ir.errors import Error, ProgramError
from ..ir.graph import PRIMITIVES
from ..passes.autodiff.backward import Ancestry
from ..runtime.callbacks import Raised
from ..runtime.spares import Spares
from .outcome import Outcome, Steps
from .program import Program
from .replay import Replay
from .trace import Buffer

_BORROWS, _GRAD_STAMP = attrgetter("borrows"), attrgetter("grad_stamp")


class Binding:
    """One program with one set of captured tensors, ready to run."""

    def __init__(self, program: Program, states: list[Any]) -> None:
        self.program = program
        self._executable, self._memory = program.executable, program.executable.memory
        self._staged: dict[Buffer, Storage] = {}
        self._varying = [buffer for buffer in program.buffers if program.is_varying(buffer)]
        self._arguments = [buffer.members[0].index for buffer in self._varying]
        captured = [buffer for buffer in program.buffers if not program.is_varying(buffer)]
        self._recycled = {
            n: self._memory.allocate(program.concrete(program.graph.outputs[n].type))
            for n in sorted(program.recycled)
        }
        fresh = ((n, node) for n, node in enumerate(program.graph.outputs) if n not in self._recycled)
        self._spares = Spares(self._memory, {n: program.concrete(node.type) for n, node in fresh})
        storages = [self._storage(buffer, states) for buffer in captured]
        self._kept = self._executable.keep([*storages, *self._recycled.values()], program.sizes)
        self._copied = [buffer for buffer in captured if buffer in self._staged]
        self._written = {program.buffers[p].locate(states)[0] for p in program.writes}
        for storage in self._written:
            storage.require_writable()
        self._captured = states[program.fresh :]
        # A forward alone neither reads nor sets a `.grad`, so `zero_grad` and `backward` leave it bound.
        uses_grads = program.read_grads or any(kind == "state" for (kind, _), _ in program.recipe.grads)
        self._graded = list(filter(None, self._captured)) if uses_grads else []
        self._taken = self._written | set(self._captured)
        for state in filter(None, self._captured):
            state.watch()
        for storage in self._recycled.values():
            storage.watched = True
        self._is_reusable = len(program.varying) == program.fresh and not any(
            buffer.is_pinned or buffer.position in program.writes for buffer in self._varying
        )
        # Whether it serves each call that its program fits.
        self.is_general = not (self._captured or self._written)
        self._lasting: Steps | None = None
        self._replay: Replay | None = None
        self.can_repeat = False  # whether `accepts` is all that a call like the last one needs
        self.is_direct = False  # whether the last call copied no tensor
        for source, expected in program.sources:
            if isinstance(source, int) and expected:
                states[source].touch_grad()  # this call reads it, and may hand it out
        self._note_gradients()

    def _note_gradients(self) -> None:
        self._stamp, self._grad_stamps = stamps.gradients.now, self._current_grad_stamps()

    def _current_grad_stamps(self) -> list[object]:
        return list(map(_GRAD_STAMP, self._graded))

    def accepts(self, arguments: list[State]) -> list[Any] | None:
        """The states of a call with these arguments, whose signatures are known to be right."""
        if not self._is_reusable:
            return None
        if (now := stamps.gradients.now) is not self._stamp:
            if self._grad_stamps != self._current_grad_stamps():
                return None
            self._stamp = now  # it was another model's gradient
        for state in arguments:
            if state in self._taken or state.variable.storage in self._taken:
                return None
        states = arguments + self._captured
        for condition in self.program.conditions:
            if not condition(states):
                return None
        return states

    def _storage(self, buffer: Buffer, states: Sequence[State]) -> Storage:
        """The tensor's own memory if the graph can use all of it as it is, or else memory to copy it to."""
        (home, shift), type = buffer.locate(states), buffer.storage.type
        if home.damage or home.graph:
            home.require_usable()
        whole = shift == 0 and (home.type == type or home.type.size == type.size)
        if whole and self._memory.can_hold(home):
            return home
        if buffer not in self._staged:
            self._staged[buffer] = self._memory.allocate(type)
        return self._staged[buffer]

    def _copy(self, buffer: Buffer, states: Sequence[State], inward: bool) -> None:
        if inward and self._memory.copy_part(*buffer.locate(states), self._staged[buffer]):
            return
        for member in buffer.members:
            state = states[member.index]
            outside = _view(state.variable.storage.data, layout=state.layout.unexpand())
            inside = _view(self._staged[buffer].data, layout=member.layout.unexpand())
            source, target = (outside, inside) if inward else (inside, outside)
            target[...] = source

    def __call__(self, states: list[Any], objects: Sequence[Any] = ()) -> Any:
        """`objects` are as for `Outcome.finish`."""
        program = self.program
        if program.hazards:
            _require_no_hazard(program, states)
        fresh, copied = [], self._copied
        for buffer in self._varying:
            fresh.append(self._storage(buffer, states))
            if fresh[-1] is self._staged.get(buffer):
                copied = [*copied, buffer]
        for buffer in copied:
            self._copy(buffer, states, inward=True)
        outputs = self._prepare(states, fresh)
        self.can_repeat = bool(self._replay) and not (
            program.hazards or program.assumed or program.needs_objects
        )
        self.is_direct = not copied
        if self._replay:  # all that changes does so in the native call, which Ctrl-C cannot enter
            self._invoke(fresh)
            return self._replay(states, outputs, objects)
        with HeldInterrupts():
            self._invoke(fresh)
            for buffer in (written := [buffer for buffer in copied if buffer.position in program.writes]):
                self._copy(buffer, states, inward=False)
            outcome = Outcome(program, states, outputs | self._recycled, self._lasting)
            result = outcome.finish(objects)
            if self._lasting is None:
                self._lasting = outcome.lasting()
            elif program.only_returns_tensors and not (written or self._executable.may_warn):
                self._replay = Replay(program, outcome)
            if outcome.is_settled and self._stamp is not stamps.gradients.now:
                self._note_gradients()
        for finisher in program.finishers:
            finisher.finish()
        self._executable.warn()
        return result

    def repeat(self, states: list[Any], objects: Sequence[Any]) -> Any:
        """After a call that set `can_repeat` and `is_direct`, for arguments that lie in memory alike."""
        assert self._replay
        fresh = [states[index].variable.storage for index in self._arguments]
        outputs = self._prepare(states, fresh)
        self._invoke(fresh)
        return self._replay(states, outputs, objects)

    def _prepare(self, states: Sequence[State], fresh: list[Storage]) -> dict[int, Storage]:
        """Save what is borrowed and will be written. Return the new outputs, and add them to `fresh`."""
        outputs = self._spares.allocate()
        fresh += outputs.values()
        if any(map(_BORROWS, self._written)):
            self._evict(states)
        return outputs

    def _invoke(self, fresh: list[Storage]) -> None:
        try:
            self._executable.invoke(self._kept, fresh, self.program.sizes)
        except Raised as raised:
            self._executable.warn()
            raise raised.error from raised.error.__cause__
        except Error:
            self._executable.warn()
            raise  # a check, which runs before any write
        except Exception as error:
            for storage in self._written:
                storage.damage = f"this tensor may be half written: a compiled call failed with: {error}"
            stamps.structure.renew()
            raise ProgramError(f"the compiled call failed: {error}") from None

    def _evict(self, states: Sequence[State]) -> None:
        for position, regions in self.program.writes.items():
            home, shift = self.program.buffers[position].locate(states)
            for region, writer in regions.items() if home.borrows else ():
                home.evict(region.shift(shift), writer)
        for state in filter(None, states):
            if state.variable.storage.damage:  # a conjugate of what this call writes
                state.variable.storage.require_usable()


_view = PRIMITIVES["view"].evaluate


def _require_no_hazard(program: Program, states: Sequence[State]) -> None:
    behind: dict[tuple[int, ...], Ancestry] = {}
    for used, computed, location in program.hazards:
        if computed not in behind:
            behind[computed] = Ancestry(states[index].uncut_history() for index in computed)
        if states[used].uncut_history() in behind[computed]:
            raise ProgramError(
                "this gradient is needed inside a compiled function, but part of it comes through a tensor "
                "that was computed outside, and arrives only after the call",
                (location, "needed here"),
                (here(), "called here"),
                help="compute that tensor inside the function, or use the gradient after the call",
            )
