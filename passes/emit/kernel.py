"""One kernel as an MLIR function."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from compiled_grad.ir.context import Location
from compiled_grad.ir.errors import CompilerError, UnsupportedError
from compiled_grad.ir.graph import Graph, Node, attribute_key
from compiled_grad.ir.sizes import Size, estimate, symbol
from compiled_grad.ir.types import DType, float32, float64, int64

from ..kernels.launches import parts_of
from ..target import Target
from .crews import Crews
from .custom import call_in, emit_call
from .depthwise import Depthwise, choose_depthwise
from .dots import Dots, choose_dots
from .loops import Loop, share, side_by_side
from .mlir import Register, Writer, located
from .nest import Nest
from .pairs import PairWriter
from .point import Frame
from .products import Product, choose_product
from .scatters import choose_scatter
from .shared_products import choose_shared_product
from .short_rows import ShortRows, choose_short_rows
from .square_products import SquareProduct, choose_square_product
from .sweeps import choose_vectors, kept_rows, sweep
from .tiles import Transpose, choose_transpose
from .vectors import Memory, Vectors


class Code(NamedTuple):
    """A kernel's MLIR, and how much work it is."""

    text: str
    workgroups: int
    cycles: int  # a rough estimate


def shifted_views(body: Graph) -> list[Node]:
    """Their offsets are operands, so that the steps of an unrolled loop share one kernel."""
    return [node for node in body.nodes if node.op == "view" and node.attrs["layout"].offset != 0]


def signature(body: Graph) -> Hashable:
    """Equal for kernels that can share their code."""
    numbers = {node: i for i, node in enumerate(body.inputs + body.nodes)}

    def describe(node: Node) -> Hashable:
        layout = node.attrs.get("layout")
        attrs = (layout.strides, layout.offset != 0) if layout else attribute_key(node.attrs)
        return node.op, node.type, attrs, *(numbers[arg] for arg in node.args)

    return tuple(map(describe, numbers))


def emit_kernel(name: str, kernel: Node, symbols: Sequence[str], gated: bool, target: Target) -> Code:
    """It takes the buffers, the status if `gated`, the offsets, the symbols, and for fast math a zero."""
    body, location = kernel.attrs["body"], kernel.location
    writer = Writer(target) if target.has_64_bits else PairWriter(target)
    bindings = [writer.fresh() for _ in range(len(body.inputs) + gated)]
    shifted = shifted_views(body)
    count = len(shifted) + len(symbols) + target.fast_math
    if count > target.limits.constants:
        problem = f"a kernel takes at most {target.limits.constants} offsets and dynamic sizes"
        raise UnsupportedError(f"{problem}, and this needs {count}", (location, ""))
    with function(writer, name, bindings, count, location) as indices:
        writer.symbols = dict(zip(symbols, indices[len(shifted) :]))
        offsets: dict[Node, Size] = {node: 0 for node in body.nodes if node.op == "view"}
        offsets |= {view: symbol(x) for view, x in zip(shifted, indices)}
        memories = {n: bind(writer, x, n.type.size, n.type.dtype) for n, x in zip(body.inputs, bindings)}
        scalars = Vectors(writer, 1, symbol(indices[-1]) if target.fast_math else 0)
        parts = parts_of(body, kernel.attrs.get("starts", ()))
        runs = [(emit_call if call_in(x) else _emit_nest)(scalars, x, memories, offsets) for x in parts]
        with unless_halted(writer, bindings[-1]) if gated else contextlib.nullcontext():
            workgroups, cycles = side_by_side(writer, runs)
    if workgroups > target.limits.workgroups or writer.workgroup_bytes > target.limits.workgroup_bytes:
        needs = f"{workgroups} workgroups that share {writer.workgroup_bytes} bytes each"
        raise CompilerError(f"a kernel needs {needs}, which is over its target's limits", (location, ""))
    return Code("\n".join(writer.lines), workgroups, cycles)


@contextlib.contextmanager
def function(
    writer: Writer, name: str, bindings: list[str], count: int, location: Location
) -> Iterator[list[str]]:
    """A kernel's function, which takes `count` numbers after its bindings. Yields those, as indices."""
    target, numbers = writer.target, [writer.fresh() for _ in range(count)]
    parameters = [f"{x}: !stream.binding" for x in bindings] + [f"{x}: i32" for x in numbers]
    pipeline = (
        "#iree_codegen.no_pipeline" + f" workgroup_size = [{target.limits.threads}, 1, 1]" * target.is_gpu
    )
    info = f"translation_info = #iree_codegen.translation_info<pipeline = {pipeline}>"
    with writer.block(
        f"func.func @{name}({', '.join(parameters)}) attributes {{{info}}}", f" {located(location)}"
    ):
        yield [writer.pure(f"arith.index_castui {x} : i32 to index") for x in numbers]
        writer.line("return")


def _emit_nest(
    scalars: Vectors, body: Graph, memories: Mapping[Node, Memory], offsets: Mapping[Node, Size]
) -> Callable[[], tuple[int, int]]:
    """Makes room on the stack, or in a workgroup's memory. The function that it returns writes the loops."""
    writer, target, nest = scalars.writer, scalars.writer.target, Nest(body)
    axis, lanes = choose_vectors(nest, native := widest_lanes(body, target))
    frame = Frame(writer, lanes, scalars.hidden_zero, nest, memories, offsets, axis)
    cycles = _cycles(frame, native)
    if target.is_gpu:
        plan = choose_shared_product(frame) or choose_scatter(frame) or Crews(frame)
        return lambda: (plan.run(), cycles)
    if tiling := _choose_tiling(frame, target):
        loops, point = tiling.loops(), tiling.run
    else:
        loops, point = parallel_loops(frame), partial(sweep, frame, kept_rows(frame))
    return lambda: (share(writer, loops, cycles, point), cycles)


def widest_lanes(body: Graph, target: Target) -> int:
    """Of a vector of the widest floats in a kernel."""
    return target.lanes(float64 if any(node.type.dtype is float64 for node in body.nodes) else float32)


def parallel_loops(frame: Frame) -> list[Loop]:
    nest = frame.nest
    axes = sorted(nest.parallel, key=lambda axis: (axis == frame.axis, -nest.footprint(axis)))
    return [Loop(a, nest.shape[a], frame.lanes if a == frame.axis else 1) for a in axes]


def _choose_tiling(
    frame: Frame, target: Target
) -> Depthwise | Dots | Product | ShortRows | SquareProduct | Transpose | None:
    product = next((node for node in frame.nest.reductions if node.op == "contract"), None)
    if product is None:
        return choose_transpose(frame) or choose_short_rows(frame, widest_lanes(frame.nest.body, target))
    return (
        choose_square_product(frame, product, target)
        or choose_dots(frame, product, target)
        or choose_product(frame, product, target)
        or choose_depthwise(frame, product, target)
    )


def bind(writer: Writer, binding: str, size: Size, dtype: DType) -> Memory:
    known = isinstance(size, int)
    type = f"memref<{size if known else '?'}x{writer.element_type(dtype, in_memory=True)}>"
    extent = "" if known else f"{{{writer.index(size)}}}"
    return Memory(
        writer.effect(
            f"stream.binding.subspan {binding}[{writer.index(0)}] : !stream.binding -> {type}{extent}"
        ),
        type,
    )


def unless_halted(writer: Writer, binding: str) -> contextlib.AbstractContextManager[None]:
    status = bind(writer, binding, 2, int64)
    failed = Register(
        writer, writer.effect(f"memref.load {status.name}[{writer.index(0)}] : {status.type}"), int64, 1
    )
    return writer.when(failed.equals(0))


def _cycles(frame: Frame, native: int) -> int:
    nest = frame.nest
    if not any(node.op == "contract" for node in nest.reductions):
        return math.ceil(nest.points / min(native, frame.lanes) * (nest.ops / 2 + 2 * len(nest.body.inputs)))
    results = math.prod(estimate(nest.shape[a]) for a in nest.parallel)
    return math.ceil((nest.points / 2 + results * nest.ops) / native)
