"""How a contraction is cut up for a CPU's registers, caches and cores.

A *tile* of the result is summed in registers. A *block* of tiles is one core's task. The depth is cut into
*slabs*, so that the vectors which a block needs for one slab, its *panel*, fit in the first-level cache.
"""

import math
from typing import NamedTuple

from compiled_grad.ir.graph import Node
from compiled_grad.ir.layout import contiguous
from compiled_grad.ir.sizes import Size, estimate

from ..target import Target
from .loops import Loop
from .nest import Nest

_BLOCK_BYTES = 256  # of a block's row
_PANEL_BYTES, _SUMS_BYTES = 36 << 10, 50 << 10  # both lie on the stack, and IREE's threads have 128 KiB
_CUT_PANEL_BYTES = 24 << 10  # leaves the scalars and sums some room in a first-level cache of 32 KiB
_STRIP_ELEMENTS = 2 << 10
_CACHED_BYTES, _UNCACHED_BYTES = 128 << 10, 8 << 20
_SHALLOW = 256  # a depth at which writing the results is a good part of the work
_SMALL_BYTES = 640 << 10  # of a whole product, which is then likely to lie in the cores' caches
_WORTH_HINTS = 6  # steps of a tile's loop
_CROWDING = 512  # bytes: lines that lie a multiple of it apart share too few sets of a cache
_DEEPEST_SLAB = 512  # longer sums lose accuracy
_WORTH_A_TILE = 300_000  # multiplications that the code for a narrower one must spare
_OPEN_ROWS = 400  # that a block writes, each on a page whose address should stay cached
_FEWEST_TASKS, _LOWEST_SHARE = 8, 64  # for the cores; the rows of a block that is cut for their sake
_WORTH_SHARING = 1_000_000  # multiplications, for which even few rows are cut in two
# So few rows wait for memory, which is fastest when several long stretches are read side by side.
_FEW_ROWS, _STREAMS, _STREAM_BYTES = 24, 16, 4 << 10


class Blocking(NamedTuple):
    """The sizes of one product's tiles, blocks and slabs."""

    row_axes: list[int]  # those that only the scalars have
    tile_rows: int
    tile_columns: int
    rest_columns: int  # that are computed of the one tile which the width does not fill
    block_rows: int
    block_columns: int
    slab: list[Loop]  # for each serial axis, with the slab's extent as the step
    packs: bool  # whether a panel is copied to the stack
    turns: bool  # whether it is transposed on the way, since each column's slab is one run of memory
    streams: bool  # whether the vectors are used too little to be worth a cache's room
    is_transposed: bool  # whether a tile's scalars for one step lie side by side
    packs_scalars: bool  # whether a tile's are copied to a *strip* on the stack, for the tiles beside it
    is_hinted: bool  # whether any memory is fetched ahead of its use
    fetches_vectors: bool  # not if they stay cached from block to block
    fetches_scalars: bool  # not if the rows are windows that slide along, which a core follows by itself

    @property
    def slab_depth(self) -> int:
        return math.prod(loop.step for loop in self.slab)

    @property
    def is_deep(self) -> bool:
        return any(loop.size != loop.step for loop in self.slab)


def choose_blocking(nest: Nest, product: Node, target: Target) -> Blocking:
    scalars, vectors = (nest.strides[arg] for arg in product.args)
    row_axes = sorted((a for a in nest.parallel if vectors[a] == 0), key=lambda a: -abs(estimate(scalars[a])))
    heights, width = [estimate(nest.shape[a]) for a in row_axes], nest.shape[-1]
    height, itemsize = math.prod(heights), product.type.dtype.itemsize
    lanes = target.lanes(product.type.dtype)
    rows, columns = _best_tile(nest, heights, lanes, target)
    batches = math.prod(estimate(nest.shape[a]) for a in nest.parallel[:-1] if a not in row_axes)
    depth = math.prod(estimate(nest.shape[a]) for a in nest.serial)
    is_shallow = depth <= _SHALLOW

    widens_scalars = product.args[0].type.dtype is not product.type.dtype
    is_static = all(isinstance(nest.shape[a], int) for a in nest.serial)
    # Vectors that straddle cache lines are worth copying sooner.
    is_aligned = estimate(vectors[nest.serial[-1]]) * itemsize % target.vector_bytes == 0
    is_reused = height > (_FEW_ROWS if is_aligned else _FEW_ROWS // 2)
    streams = not is_reused and vectors[-1] == 1 and is_static and estimate(width) > 2 * columns
    if streams:
        most = min(_STREAM_BYTES, _SUMS_BYTES // (height + -height % rows)) // itemsize
        block_columns = _block_columns(width, columns, most, math.ceil(4 / batches))
    else:
        # If the scalars stay cached, reading them twice as often is cheaper than a full-sized panel.
        is_narrow = height * depth * itemsize <= _CACHED_BYTES and depth * _BLOCK_BYTES > _PANEL_BYTES // 2
        is_narrow &= not widens_scalars
        # An epilogue that waits for memory is faster along longer rows.
        written = len(nest.writes) * height * estimate(width) * itemsize
        is_wide = is_shallow and len(nest.writes) > 1 and written > _UNCACHED_BYTES
        most = 2 * _BLOCK_BYTES if is_wide else _BLOCK_BYTES // (1 + is_narrow)
        if height * estimate(width) * itemsize > _SMALL_BYTES:  # so are plain stores
            most = max(most, min(_CUT_PANEL_BYTES // max(depth, 1), 4 * _BLOCK_BYTES))
        block_columns = _block_columns(width, columns, most // itemsize, 1)
    row_bytes = block_columns * itemsize
    # Transposed scalars take a line for each step, beside the panel's.
    is_transposed = bool(row_axes) and scalars[row_axes[-1]] == 1 != scalars[nest.serial[-1]]
    step_bytes = max(row_bytes, _BLOCK_BYTES * is_transposed)
    if is_transposed and not streams and block_columns > 2 * columns:  # the lines must last for several tiles
        step_bytes = max(step_bytes, 2 * _BLOCK_BYTES)
    is_cut = depth * step_bytes > _PANEL_BYTES and block_columns > columns and not (is_transposed or streams)
    panel_bytes = _CUT_PANEL_BYTES if is_cut else _PANEL_BYTES
    run = _one_run(nest, vectors) if vectors[-1] != 1 and is_static else None
    slab = _slab(nest, run or nest.serial, min(max(panel_bytes // step_bytes, _STREAMS), _DEEPEST_SLAB))
    turns = run is not None and math.prod(loop.step for loop in slab) >= lanes
    is_panel = (
        width == block_columns == vectors[nest.serial[-1]]
        and product.args[1].type.dtype is product.type.dtype
    )
    packs = vectors[-1] != 1 or (is_reused and not is_panel)

    footprint = batches * (depth * (height + estimate(width)) + height * estimate(width)) * itemsize
    is_hinted = math.prod(loop.step for loop in slab) >= _WORTH_HINTS and footprint > _SMALL_BYTES
    # A core follows streams by itself, but not the short rows of a batch, with much work between them.
    streams &= batches == 1 or height < _FEW_ROWS // 2 or row_bytes >= _STREAM_BYTES // 4
    fetches_vectors = batches * depth * estimate(width) * itemsize > _CACHED_BYTES
    fetches_scalars = not row_axes or 2 * estimate(scalars[row_axes[-1]]) >= estimate(slab[-1].size)
    is_crowded = is_transposed and estimate(scalars[nest.serial[-1]]) * itemsize % _CROWDING == 0
    packs_scalars = is_crowded and is_one_run(nest, row_axes) and rows > 1 and block_columns >= 3 * columns
    packs_scalars |= widens_scalars
    choices = packs, turns, streams, is_transposed, packs_scalars, is_hinted, fetches_vectors, fetches_scalars
    rest = _rest_columns(nest, columns, lanes, target)
    blocking = Blocking(row_axes, rows, columns, rest, 0, block_columns, slab, *choices)
    most_tiles = math.ceil(_OPEN_ROWS / (len(nest.writes) if is_shallow else 1) / rows)
    if blocking.is_deep:
        most_tiles = min(most_tiles, _SUMS_BYTES // row_bytes // rows)
    others = batches * math.ceil(estimate(width) / block_columns)
    tiles = math.ceil(height / rows)
    blocks = max(
        math.ceil(tiles / most_tiles), min(math.ceil(_FEWEST_TASKS / others), height // _LOWEST_SHARE)
    )
    blocks += (blocks > 1 or nest.points > _WORTH_SHARING) and blocks * others % 2
    return blocking._replace(block_rows=rows * math.ceil(tiles / blocks))


def is_one_run(nest: Nest, row_axes: list[int]) -> bool:
    """Whether each tile's rows are evenly spaced."""
    return len(row_axes) == 1 and isinstance(nest.shape[row_axes[0]], int)


def strip_rows(plan: Blocking, height: int, lanes: int) -> int:
    """Transposed scalars are copied for several tiles at once, so that few cache lines are read twice."""
    most = min(math.lcm(plan.tile_rows, lanes), height, _STRIP_ELEMENTS // plan.slab_depth)
    return plan.tile_rows * max(most // plan.tile_rows, 1)


def _block_columns(width: Size, tile: int, most: int, fewest_blocks: int) -> int:
    """Whole tiles, and no more than there are columns unless one tile is."""
    if not isinstance(width, int):
        return tile
    tiles = math.ceil(width / tile)
    blocks = max(math.ceil(tiles / max(most // tile, 1)), fewest_blocks, 1 + (width % tile != 0))
    return tile * math.ceil(tiles / blocks)


def _one_run(nest: Nest, strides: list[Size]) -> list[int] | None:
    """The serial axes in the order in which they are contiguous, if there is one."""
    axes = sorted(nest.serial, key=lambda a: -estimate(strides[a]))
    wanted = contiguous(tuple(nest.shape[a] for a in axes)).strides
    return axes if wanted == tuple(strides[a] for a in axes) else None


def _slab(nest: Nest, axes: list[int], most: int) -> list[Loop]:
    """Cut the serial `axes`, the last ones least, into equal boxes of at most `most` points."""
    slab: list[Loop] = []
    for axis in reversed(axes):
        size = nest.shape[axis]
        step = math.ceil(size / math.ceil(size / most)) if isinstance(size, int) else most
        if isinstance(size, int) and _WORTH_HINTS < step < size:
            step += step % 2  # a tile takes two steps at a time
        slab.append(Loop(axis, size, step))
        most = most // step if step == size else 1
    return sorted(slab, key=lambda loop: loop.axis)


def _rest_columns(nest: Nest, tile: int, lanes: int, target: Target) -> int:
    """In whole vectors. With AVX-512 one may be a half, which AMD's CPUs multiply in half the time."""
    if not isinstance(width := nest.shape[-1], int):
        return tile
    spared = -width % tile
    spared -= spared % (lanes // 2 if target.vector_bytes == 64 else lanes)
    is_worth_it = 50 * spared > width and spared * nest.points > _WORTH_A_TILE * width
    return tile - spared if width < tile or is_worth_it else tile


def _best_tile(nest: Nest, heights: list[int], lanes: int, target: Target) -> tuple[int, int]:
    """The number of its rows and of its columns."""
    height, columns = math.prod(heights), estimate(nest.shape[-1])

    def time(rows: int, vectors: int) -> float:
        """Ten chains keep both multipliers busy, and each load costs a little."""
        chains = rows * vectors
        return vectors * (1 + (rows + vectors) / chains / 3) / min(1, (chains + 10) / 20, chains / 8)

    def speed(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        used = height / (height + -height % rows / 3)
        if len(heights) > 1 and heights[-1] % rows:  # each row needs a register for its address
            used *= 0.99
        if vectors == 3 and columns > 3 * lanes:  # its blocks end in the middle of a pair of cache lines
            used *= 0.9
        rest = math.ceil(_rest_columns(nest, vectors * lanes, lanes, target) / lanes)
        return used / ((columns - 1) // (vectors * lanes) * time(rows, vectors) + time(rows, rest))

    tiles = [(1, vectors) for vectors in (1, 2, 4, 8)]
    for vectors in (1, 2, 3, 4):
        most = min((target.vector_registers - 1 - vectors) // vectors, 12, height)
        tiles += [(rows, vectors) for rows in range(most, 1, -1)]
    rows, vectors = max(tiles, key=speed)
    return rows, vectors * lanes
