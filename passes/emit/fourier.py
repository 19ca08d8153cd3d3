"""The CPU's kernel for an `fft`. Each lane of a vector has a sequence of its own.

A task copies its sequences to the stack, takes them through Stockham's stages there, and copies them out.
The real numbers of a sequence of even length go through as half as many complex ones.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from compiled_grad.ir.graph import Node
from compiled_grad.ir.roots import primes_of, roots_of_unity
from compiled_grad.ir.sizes import Size, at_most, estimate, product
from compiled_grad.ir.types import DType, pairs_of

from ..target import CustomKernel, Target
from .butterflies import Pair, butterfly
from .custom import Strided
from .loops import Loop, share
from .mlir import Register
from .point import Index
from .tiles import turned
from .vectors import Memory, Vectors

_LONGEST, _WIDEST = 512, 32  # complex numbers, and the bytes of a vector: two such buffers fit on the stack
_LARGEST_PRIME = 19  # with a larger one, a matrix product is as fast


def fourier_kernel(target: Target) -> CustomKernel:
    return CustomKernel("fft", partial(_accepts, target), _emit)


def _emit(*given: Any) -> tuple[int, int]:
    return _Transform(*given).emit()


def _lanes(target: Target, dtype: DType) -> int:
    return min(target.lanes(dtype), _WIDEST // dtype.itemsize)


def _is_packed(operand: Sequence[Size], attrs: Mapping[str, Any]) -> bool:
    """Whether one side is real, and the other at most half of a spectrum."""
    length, parts = attrs["length"], (operand[0], attrs["parts"])
    frequencies = attrs["count"] if parts == (1, 2) else operand[attrs["axis"]]
    return length % 2 == 0 and parts in ((1, 2), (2, 1)) and bool(frequencies <= length // 2 + 1)


def _accepts(target: Target, call: Node) -> bool:
    (shape, dtype), length = call.args[0].type, call.attrs["length"]
    sequences = estimate(product(n for a, n in enumerate(shape) if a not in (0, call.attrs["axis"])))
    fits = length // (1 + _is_packed(shape, call.attrs)) <= _LONGEST
    return (
        fits
        and max(primes_of(length), default=1) <= _LARGEST_PRIME
        and 2 * sequences >= _lanes(target, dtype)
    )


def _radices(size: int) -> list[int]:
    """The first stage turns nothing, so it is the largest."""
    primes = primes_of(size)
    eights, rest = divmod(primes.count(2), 3)
    evens = [8] * (eights - 1) + [4, 4] if rest == 1 and eights else [8] * eights + [1 << rest] * (rest > 0)
    return sorted([*evens, *(prime for prime in primes if prime > 2)], reverse=True)


class _Batch(NamedTuple):
    """An axis that is not transformed."""

    size: Size
    strides: tuple[Size, ...]  # of the operand and of the result


def _batches(sides: Sequence[Strided], axis: int) -> list[_Batch]:
    """Those that step as one are joined."""
    found = [_Batch(1, (0, 0))]
    for a, size in enumerate(sides[0].layout.shape):
        if a not in (0, axis) and size != 1:
            strides = tuple(side.layout.strides[a] for side in sides)
            joins = found[-1].size == 1 or found[-1].strides == tuple(size * x for x in strides)
            found.append(_Batch(found.pop().size * size if joins else size, strides))
    return found


class _Rows(NamedTuple):
    """A task's sequences in the operand or in the result."""

    memory: Memory
    start: Size  # of the batch
    first: Size  # its number in the batch
    size: Size  # of the batch
    pitch: Size  # between sequences


class _Run(NamedTuple):
    """Evenly spaced floats of a sequence: where they lie in a tensor, and which vectors on the stack."""

    start: Size
    step: Size
    length: int
    slot: int
    skip: int


class _Transform:
    """One call. On the stack, the real and the imaginary vector of each position lie side by side."""

    def __init__(
        self,
        scalars: Vectors,
        operands: Sequence[Strided],
        results: Sequence[Strided],
        attrs: Mapping[str, Any],
    ) -> None:
        (self.x,), (self.y,), self.attrs, self.writer = operands, results, attrs, scalars.writer
        self.axis, self.length, self.sign = attrs["axis"], attrs["length"], attrs["sign"]
        self.dtype = self.x.dtype
        self.lanes = _lanes(self.writer.target, self.dtype)
        self.vectors = Vectors(self.writer, self.lanes, 0)
        self.is_packed = _is_packed(self.x.layout.shape, attrs)
        self.size = self.length // (1 + self.is_packed)
        self.buffers = [scalars.allocate(2 * (self.size + 1) * self.lanes, self.dtype) for _ in range(2)]
        self.roots = scalars.allocate(2 * self.length + self.lanes, self.dtype)

    def emit(self) -> tuple[int, int]:
        batches = _batches((self.x, self.y), self.axis)
        across = max(range(len(batches)), key=lambda a: self._merit(batches[a]))
        order = sorted(range(len(batches)), key=lambda a: a == across)
        loops = [Loop(a, batches[a].size, self.lanes if a == across else 1) for a in order]
        cycles = math.prod(loop.trips for loop in loops) * self.size * (2 * self.size.bit_length() + 6)

        def task(index: Index) -> None:
            size, first = batches[across].size, index[across]
            if at_most(self.lanes, size):  # the last task overlaps the one before it
                first = self.writer.index_op("minsi", first, size - self.lanes)

            def rows(side: Strided, number: int) -> _Rows:
                others = (index[a] * batch.strides[number] for a, batch in enumerate(batches) if a != across)
                start = side.layout.offset + sum(others)
                return _Rows(side.memory, start, first, size, batches[across].strides[number])

            self._run(rows(self.x, 0), rows(self.y, 1))

        self._fill_roots()
        return share(self.writer, loops, cycles, task), cycles

    def _merit(self, batch: _Batch) -> float:
        """Of putting the lanes along it: they should be full, and not be gathered."""
        size = estimate(batch.size)
        steps = (side.layout.strides[self.axis] for side in (self.x, self.y))
        gathered = sum(
            pitch not in (0, 1, 2) and step not in (1, 2) for pitch, step in zip(batch.strides, steps)
        )
        return size / (size + -size % self.lanes) / (1 + gathered)

    def _fill_roots(self) -> None:
        table = pairs_of(roots_of_unity(self.sign * np.arange(self.length), self.length)).ravel()
        table = np.pad(table, (0, -len(table) % self.lanes)).astype(self.dtype.numpy)
        like = self.writer.constant(0, self.dtype, self.lanes)
        for start in range(0, len(table), self.lanes):
            bits = table[start : start + self.lanes].tobytes().hex()
            vector = like.named(self.writer.pure(f'arith.constant dense<"0x{bits}"> : {like.type}'))
            self.vectors.store(self.roots, start, vector)

    def _root(self, number: Size) -> list[Register]:
        return [self.vectors.load(self.roots, 2 * number + part, self.dtype, 0) for part in (0, 1)]

    def _get(self, buffer: Memory, position: Size) -> Pair:
        return Pair(
            *(self.vectors.load(buffer, (2 * position + part) * self.lanes, self.dtype) for part in (0, 1))
        )

    def _put(self, buffer: Memory, position: Size, x: Pair) -> None:
        for part, vector in enumerate((x.real, x.imag)):
            self.vectors.store(buffer, (2 * position + part) * self.lanes, vector)

    def _run(self, source: _Rows, target: _Rows) -> None:
        (now, spare), done = self.buffers, 1
        from_real, is_mirrored = self.x.layout.shape[0] == 1, self.attrs["is_mirrored"]
        self._copy_in(now, source)
        if not from_real and (self.is_packed or is_mirrored):
            self._scale_ends(now, (1 + self.is_packed) / (1 + is_mirrored))
        if not from_real and self.is_packed:
            self._mix_mirror_images(now, 1)
        for radix in _radices(self.size):
            self._stage(now, spare, done, radix)
            now, spare, done = spare, now, done * radix
        if from_real and self.is_packed:
            self._put(now, self.size, self._get(now, 0))
            self._mix_mirror_images(now, -1)
        if from_real and is_mirrored:
            self._scale_ends(now, 0.5)
        self._copy_out(now, target, self.attrs["scale"] * (1 + is_mirrored) / (1 + self.is_packed))

    def _stage(self, source: Memory, target: Memory, done: int, radix: int) -> None:
        """From transforms of length `done`, of interleaved sequences, to those `radix` times as long."""
        left = self.size // (done * radix)

        def frequency(k: Size) -> None:
            roots = [self._root(j * k * (self.length // (done * radix))) for j in range(radix)]

            def sequence(number: Size) -> None:
                x = [self._get(source, (k * radix + j) * left + number) for j in range(radix)]
                x = [y.times(*roots[j]) if j and done > 1 else y for j, y in enumerate(x)]
                for j, y in enumerate(butterfly(x, self.sign)):
                    self._put(target, (j * done + k) * left + number, y)

            self.writer.repeat(0, left, 1, sequence)

        self.writer.repeat(0, done, 1, frequency)

    def _scale_ends(self, buffer: Memory, factor: float) -> None:
        """The frequencies that are their own mirror images. For a real signal they are real."""
        for position in [0, *[self.length // 2] * (self.length % 2 == 0)]:
            real = self._get(buffer, position).real
            self._put(buffer, position, Pair(real * factor, real.like(0)))

    def _mix_mirror_images(self, buffer: Memory, sign: int) -> None:
        """Between half of a real signal's spectrum, and twice that of its samples taken in pairs."""

        def mix(k: Size) -> None:
            a, b = self._get(buffer, k), self._get(buffer, self.size - k).conj()
            even, odd = a + b, (a - b).times(*self._root(k)).quarter_turn(sign)
            self._put(buffer, self.size - k, Pair(even.real - odd.real, odd.imag - even.imag))
            self._put(buffer, k, even + odd)

        self.writer.repeat(0, self.size // 2 + 1, 1, mix)

    def _runs(self, side: Strided) -> list[_Run]:
        parts, count = int(side.layout.shape[0]), int(side.layout.shape[self.axis])
        apart, step = side.layout.strides[0], side.layout.strides[self.axis]
        if parts == 2 and (apart, step) == (1, 2):
            return [_Run(0, 1, 2 * count, 0, 1)]
        skip = 1 if parts == 1 and self.is_packed else 2
        return [_Run(part * apart, step, count, part, skip) for part in range(parts)]

    def _copy_in(self, buffer: Memory, rows: _Rows) -> None:
        runs, zero = self._runs(self.x), self.writer.constant(0, self.dtype, self.lanes)
        needed = 2 * (self.size + (self.is_packed and self.x.layout.shape[0] == 2))
        if sum(run.length for run in runs) < needed:
            self.writer.repeat(0, needed, 1, lambda slot: self.vectors.store(buffer, slot * self.lanes, zero))
        for run in runs:
            self._load(buffer, rows._replace(start=rows.start + run.start), run)

    def _copy_out(self, buffer: Memory, rows: _Rows, scale: float) -> None:
        for run in self._runs(self.y):
            self._store(buffer, rows._replace(start=rows.start + run.start), run, scale)

    def _load(self, buffer: Memory, rows: _Rows, run: _Run) -> None:
        def put(j: Size, x: Register) -> None:
            self.vectors.store(buffer, (run.slot + j * run.skip) * self.lanes, x)

        def square(j: Size) -> None:
            lines = [self.vectors.load(rows.memory, start + j, self.dtype) for start in self._starts(rows)]
            for lane, x in enumerate(turned(lines)):
                put(j + lane, x)

        def one(j: Size) -> None:
            address = rows.start + rows.first * rows.pitch + j * run.step
            put(j, self.vectors.load(rows.memory, address, self.dtype, rows.pitch, self._mask(rows)))

        self._for_each(run, square, one)

    def _store(self, buffer: Memory, rows: _Rows, run: _Run, scale: float) -> None:
        def get(j: Size) -> Register:
            x = self.vectors.load(buffer, (run.slot + j * run.skip) * self.lanes, self.dtype)
            return x if scale == 1 else x * scale

        def square(j: Size) -> None:
            lines = zip(self._starts(rows), turned([get(j + lane) for lane in range(self.lanes)]))
            for start, x in reversed(list(lines)):  # the lanes past the last sequence go first
                self.vectors.store(rows.memory, start + j, x)

        def one(j: Size) -> None:
            address = rows.start + rows.first * rows.pitch + j * run.step
            self.vectors.store(rows.memory, address, get(j), rows.pitch, self._mask(rows))

        self._for_each(run, square, one)

    def _for_each(self, run: _Run, square: Callable[[Size], None], one: Callable[[Size], None]) -> None:
        """Floats that are neighbours are transposed in squares, the last of which overlaps."""
        writer, last = self.writer, run.length - self.lanes
        if run.step == 1 and last >= 0:
            writer.repeat(0, run.length, self.lanes, lambda j: square(writer.index_op("minsi", j, last)))
        else:
            writer.repeat(0, run.length, 1, one)

    def _starts(self, rows: _Rows) -> list[Size]:
        numbers = [rows.first + lane for lane in range(self.lanes)]
        if not at_most(self.lanes, rows.size):
            numbers = [self.writer.index_op("minsi", number, rows.size - 1) for number in numbers]
        return [rows.start + number * rows.pitch for number in numbers]

    def _mask(self, rows: _Rows) -> Register | None:
        return None if at_most(self.lanes, rows.size) else self.vectors.first_lanes(rows.size - rows.first)
