"""A loop of small kernels as one kernel on the CPU, since a dispatch would cost more than each of them.

Small buffers lie on the stack, and small kernels are unrolled. LLVM then keeps the state in registers.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from compiled_grad.ir.effects import written_operands
from compiled_grad.ir.graph import COSTLY, Graph, Node
from compiled_grad.ir.primitives.control import RANGE, UNBOUNDED
from compiled_grad.ir.sizes import Size, loop_indices, symbol, symbols
from compiled_grad.ir.types import int64

from ..loops.invariants import mentioned
from ..target import Target
from .callbacks import callback_in
from .commands import SCRATCH, Range
from .custom import call_in
from .kernel import Code, bind, function, parallel_loops, unless_halted, widest_lanes
from .loops import share
from .math import maximum, minimum
from .mlir import Register, Writer
from .nest import Nest
from .point import Frame
from .sweeps import choose_vectors, sweep
from .vectors import Memory, Vectors

# A kernel's points, and its ops at all of them. A larger one is worth tiles or threads.
_MOST_POINTS, _MOST_WORK = 1 << 12, 1 << 17
_MOST_OPS = 8_000  # in all, or the loop takes long to compile. Unrolling may add as many.
_MOST_UNROLLED = 512  # ops of one kernel
_MOST_LOCALS, _LARGEST_LOCAL = 256, 32  # buffers on the stack, and the elements of each


class _UnrollingWriter(Writer):
    """While `unrolls` is set, it writes each trip of a loop whose ends are known."""

    unrolls = False

    def loop(
        self,
        start: Size,
        stop: Size,
        step: Size,
        carried: Sequence[Register],
        body: Callable[[Size, list[Register]], Sequence[Register]],
    ) -> list[Register]:
        if symbols([start, stop, step]):  # a math function's rare path, which is to stay short
            unrolls, self.unrolls = self.unrolls, False
            results = super().loop(start, stop, step, carried, body)
            self.unrolls = unrolls
            return results
        if not self.unrolls:
            return super().loop(start, stop, step, carried, body)
        for position in range(int(start), int(stop), int(step)):
            carried = body(position, list(carried))
        return list(carried)


class WholeLoop:
    """A `loop` node, and what it takes as a kernel: `bindings`, the status if gated, and `symbols`."""

    def __init__(self, loop: Node, ranges: Mapping[Node, Range], sizes: list[str], target: Target) -> None:
        self._loop, self._target = loop, target
        self._nodes = [loop, *_steps(loop.attrs["body"])]
        self._written = set(written_operands(loop))
        buffers = [*loop.args, *(node for node in self._nodes if node.kind == "buffer")]
        small = (x for x in buffers if isinstance(x.type.size, int) and x.type.size <= _LARGEST_LOCAL)
        self._locals = list(small)[:_MOST_LOCALS]
        temporaries = set(buffers[len(loop.args) :]) - {x for x in buffers if x.op == "constant"}
        self._written |= temporaries
        self._bound = [x for x in buffers if x not in temporaries or x not in self._locals]
        self._places, self.bindings = self._placed({x: ranges[x] for x in self._bound})
        own = loop_indices(node.attrs.get("index", 0) for node in self._nodes if node.op == "loop")
        self.symbols = [x for x in dict.fromkeys([*sizes, *mentioned(loop)]) if x not in own]
        self._room = _MOST_OPS

    def _placed(
        self, ranges: dict[Node, Range]
    ) -> tuple[dict[Node, tuple[int, int]], list[tuple[Range, bool]]]:
        """Each buffer's binding and first element there. If those are too few, the scratch block is one."""
        pooled = {
            x: (place.offset, place.offset + place.size)
            for x, place in ranges.items()
            if len(ranges) >= self._target.limits.buffers and place.resource == SCRATCH
            if isinstance(place.offset, int) and isinstance(place.size, int)
        }
        apart = [x for x in ranges if x not in pooled]
        places = {x: (number, 0) for number, x in enumerate(apart)}
        places |= {x: (len(apart), start // x.type.dtype.itemsize) for x, (start, _) in pooled.items()}
        pool = [(Range(SCRATCH, 0, max(stop for _, stop in pooled.values())), True)] if pooled else []
        return places, [(ranges[x], x in self._written) for x in apart] + pool

    @property
    def is_small(self) -> bool:
        kernels, limits = [x.attrs["body"] for x in self._nodes if x.op == "kernel"], self._target.limits
        return (
            len(self.bindings) < limits.buffers
            and len(self.symbols) <= limits.constants
            and all(map(_is_small, kernels))
            and 0 < sum(node.primitive.cost for body in kernels for node in body.nodes) <= _MOST_OPS
        )

    def emit(self, name: str, gated: bool) -> Code:
        writer = self._writer = _UnrollingWriter(self._target)
        self._scalars = Vectors(writer, 1, 0)
        bindings = [writer.fresh() for _ in range(len(self.bindings) + gated)]
        with function(writer, name, bindings, len(self.symbols), self._loop.location) as indices:
            writer.symbols = dict(zip(self.symbols, indices))
            outside = {
                x: (bind(writer, bindings[number], start + x.type.size, x.type.dtype), start)
                for x, (number, start) in self._places.items()
            }
            stack = {x: (self._scalars.allocate(int(x.type.size), x.type.dtype), 0) for x in self._locals}
            self._memories = outside | stack
            with unless_halted(writer, bindings[-1]) if gated else contextlib.nullcontext():
                for buffer in (x for x in stack if x in outside):
                    self._copy(buffer, outside[buffer], stack[buffer])
                self._iterate(self._loop)
                for buffer in (x for x in stack if x in outside and x in self._written):
                    self._copy(buffer, stack[buffer], outside[buffer])
        return Code("\n".join(writer.lines), 1, 0)

    def _copy(self, buffer: Node, source: tuple[Memory, int], target: tuple[Memory, int]) -> None:
        for i in range(int(buffer.type.size)):
            element = self._scalars.load(source[0], source[1] + i, buffer.type.dtype)
            self._scalars.store(target[0], target[1] + i, element)

    def _iterate(self, loop: Node) -> None:
        writer, body, times = self._writer, loop.attrs["body"], loop.attrs["times"]
        self._memories |= {inner: self._memories[outer] for inner, outer in zip(body.inputs, loop.args)}

        def limit(position: int) -> Size:
            memory, start = self._memories[loop.args[0]]
            number = self._scalars.load(memory, start + position, int64)
            return writer.index_op("minsi", writer.position(maximum(minimum(number, UNBOUNDED), 0)), times)

        def iteration(index: Size) -> None:
            writer.symbols |= dict.fromkeys(loop_indices([loop.attrs.get("index", 0)]), writer.index(index))
            for node in body.nodes:
                if node.kind == "region":
                    (self._iterate if node.op == "loop" else self._kernel)(node)

        limited, reverse = loop.attrs.get("limited"), loop.attrs.get("reverse")
        if limited and loop.args[0].type == RANGE:
            start, stop = limit(0), limit(1)
        elif limited and not reverse:
            return writer.loop_while(partial(limit, 0), iteration)
        else:
            start, stop = 0, limit(0) if limited else times
        writer.repeat(start, stop, 1, lambda i: iteration(start + stop - 1 - i if reverse else i))

    def _kernel(self, kernel: Node) -> None:
        """It computes on scalars if it fills no whole vectors, and is short."""
        writer, body = self._writer, kernel.attrs["body"]
        places, nest = {x: self._memories[outer] for x, outer in zip(body.inputs, kernel.args)}, Nest(body)
        offsets = {
            view: view.attrs["layout"].offset + (places[view.args[0]][1] if view.args[0] in places else 0)
            for view in nest.strides
        }
        offsets = {view: x if isinstance(x, int) else symbol(writer.index(x)) for view, x in offsets.items()}
        axis, lanes = _choose_vectors(nest, widest_lanes(body, self._target))
        is_whole = axis is not None and int(nest.shape[axis]) % lanes == 0
        ops = nest.points * nest.ops // (lanes if is_whole else 1)
        writer.unrolls = ops <= min(_MOST_UNROLLED, self._room)
        self._room -= ops * writer.unrolls
        axis, lanes = (None, 1) if writer.unrolls and not is_whole else (axis, lanes)
        frame = Frame(writer, lanes, 0, nest, {x: memory for x, (memory, _) in places.items()}, offsets, axis)
        share(writer, parallel_loops(frame), 0, partial(sweep, frame, {}))
        writer.unrolls = False


def _choose_vectors(nest: Nest, lanes: int) -> tuple[int | None, int]:
    """A row that is shorter than a vector is worth one of its own length if it goes through costly math."""
    last, is_costly = len(nest.shape) - 1, any(node.primitive.cost >= COSTLY for node in nest.body.nodes)
    is_plain = last in nest.parallel and all(row[last] in (0, 1) for row in nest.strides.values())
    if is_costly and is_plain and not nest.indices and (length := int(nest.shape[last])) < lanes:
        return last, length
    return choose_vectors(nest, lanes)


def _steps(body: Graph) -> list[Node]:
    """Its buffers, kernels and loops, and those of its loops."""
    return [
        x for node in body.nodes for x in [node, *(_steps(node.attrs["body"]) if node.op == "loop" else ())]
    ]


def _is_small(kernel: Graph) -> bool:
    nest = None if call_in(kernel) or callback_in(kernel) else Nest(kernel)
    if nest is None or symbols(nest.shape):
        return False
    return nest.points <= _MOST_POINTS and nest.points * nest.ops <= _MOST_WORK
