"""Seeded random graphs with views and writes.

Their data are small integers, kept below 2**24, so every order of summation gives the same bits.
"""

import random

import numpy as np

from compiled_grad.ir.alias import overlaps_itself
from compiled_grad.ir.context import context, here, setting
from compiled_grad.ir.eager.composite import composite
from compiled_grad.ir.eager.storage import Storage
from compiled_grad.ir.eager.value import apply, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.graph import Graph
from compiled_grad.ir.layout import Layout, contiguous, dense
from compiled_grad.ir.primitives.memory import indexed_shape
from compiled_grad.ir.sizes import at_most, estimate, loop_index, product, symbol, symbols
from compiled_grad.ir.specialize import specialize
from compiled_grad.ir.types import DTYPES, Type, float64, int64
from compiled_grad.passes.target import CustomKernel

KINDS = ("small", "large", "dynamic", "loops", "checks", "smooth", "calls")
BATCH = symbol("n")
_EXACT = 1 << 22
_DTYPES = ["float32"] * 8 + ["float64", "int64", "int32", "int8", "uint8", "float16", "bfloat16"]


def keeping_calls(target):
    """With a kernel for half of the calls, if only one that the interpreter stands in for."""
    return target._replace(kernels=(CustomKernel("anything", lambda call: len(call.args) != 2, None),))


def random_graph(kind, seed):
    """A graph and arguments for it. A "smooth" one is in float64, and has derivatives almost everywhere."""
    rng = random.Random(f"{kind} {seed}")
    maker = _Maker(rng, kind, float64 if kind == "smooth" else DTYPES[rng.choice(_DTYPES)])
    with setting(graph=maker.graph, recording=False):
        maker.argument((BATCH, maker.size()) if maker.is_dynamic else maker.shape())
        maker.steps(rng.randint(2, 20))
        results = maker.variables[-2:] + rng.choices(maker.variables, k=rng.randint(0, 3))
        values = [v.read(maker.view(v) if rng.random() < 0.3 else v.whole) for v in results]
        maker.graph.outputs = [value.data for value in values]
    data, sizes = np.random.default_rng(seed), {"n": rng.choice([1, 2, 5, 16, 37])}
    types = [specialize(node.type, sizes) for node in maker.graph.inputs]
    return maker.graph, [
        np.asarray(data.normal(size=shape) if kind == "smooth" else data.integers(-4, 5, shape)).astype(
            dtype.numpy
        )
        for shape, dtype in types
    ]


class _Maker:
    def __init__(self, rng, kind, dtype):
        self.rng, self.kind, self.dtype, self.graph = rng, kind, dtype, Graph()
        self.variables = []
        self.bounds = {}  # on the magnitudes in each storage
        self.in_loop = False
        self.iterations = []  # the index and the count of each loop around
        self.is_dynamic = kind == "dynamic" or (kind == "calls" and rng.random() < 0.3)
        self.large = kind == "large" or (kind == "smooth" and rng.random() < 0.15)

    def steps(self, count):
        steps = (
            [self.elementwise] * 4
            + [self.write] * self.rng.choice([4, 20])
            + [self.reduce] * 2
            + [self.normalize, self.fill]
        )
        steps += [self.gather, self.scatter, self.contract, self.convolve, self.scan, self.assemble]
        extra = {
            "loops": [self.loop] * 4,
            "checks": [self.check] * 4 + [self.loop],
            "dynamic": [self.check, self.loop],
            "calls": [self.call] * 5 + [self.loop] * 2,
        }
        steps += (extra | {"smooth": [self.loop] * 2}).get(self.kind, [])
        for _ in range(count):
            self.rng.choice(steps)()

    def size(self):
        extra = [128] * 12 + [33, 64, 127, 300] if self.large else [BATCH] * 6 * self.is_dynamic
        return self.rng.choice([1, 2, 3, 3, 4, 4, 5, 7, 8, 17, *extra]) if self.rng.random() > 0.02 else 0

    def shape(self, rank=None):
        while True:
            count = self.rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]) if rank is None else rank
            shape = tuple(self.size() for _ in range(count))
            if estimate(product(shape)) <= (70_000 if self.large else 5000):
                return shape

    def keep(self, value, bound):
        self.variables.append(Variable.holding(value))
        self.bounds[self.variables[-1].storage] = bound
        return self.variables[-1]

    def input(self, type):
        return Variable(Storage(self.graph.input(type), type, self.graph))

    def argument(self, shape):
        """A loop's body cannot take more inputs, and gets a constant."""
        if self.in_loop and symbols(shape):
            return self.keep(full(3, self.dtype, shape), 3)
        if self.in_loop or (not symbols(shape) and self.rng.random() < 0.1):
            data = np.random.default_rng(self.rng.getrandbits(32)).integers(0, 5, shape)
            data = data + np.sin(np.arange(data.size) + 0.5).reshape(shape) if self.kind == "smooth" else data
            return self.keep(apply("constant", value=np.asarray(data, self.dtype.numpy)), 4)
        variable = self.input(Type(shape, self.dtype))
        variable.storage.owned, self.bounds[variable.storage] = True, 255
        self.variables.append(variable)
        return variable

    def pick(self):
        return self.rng.choice(self.variables[-2:] if self.rng.random() < 0.6 else self.variables)

    def view(self, variable):
        rng, layout = self.rng, variable.whole
        for _ in range(rng.choice([0, 0, 1, 1, 2, 3]) if layout.shape else 0):
            axis = rng.randrange(len(layout.shape))
            size, choice = layout.shape[axis], rng.random()
            if choice < 0.25:
                layout = layout.permute(rng.sample(range(len(layout.shape)), len(layout.shape)))
            elif choice < 0.35:
                layout = layout.reshape((layout.size,)) or layout
            elif choice < 0.55 and size != 0 and len(layout.shape) > 1:
                layout = layout.select(axis, self.position(size))
            else:
                length = rng.randint(min(1, size), size) if isinstance(size, int) else size
                layout = self.slice(layout, axis, length)
        return layout

    def position(self, size):
        fitting = [(index, times) for index, times in self.iterations if at_most(times, size)]
        if fitting and self.rng.random() < 0.7:
            index, times = self.rng.choice(fitting)
            return self.rng.choice([index, index, size - 1 - index, index + size - times])
        return self.rng.randrange(size) if isinstance(size, int) else self.rng.choice([0, size - 1])

    def slice(self, layout, axis, length):
        size, step = layout.shape[axis], self.rng.choice([1, 1, 1, 2, 3])
        step = step if at_most((length - 1) * step + 1, size) else 1
        reach = (length - 1) * step
        start = self.position(size - reach) if length != 0 else 0
        if self.rng.random() < 0.15 and length != 0:
            return layout.slice(axis, start + reach, length, -step)
        return layout.slice(axis, start, length, step)

    def view_of_shape(self, variable, shape):
        """Slices of some of the variable's axes, or else a stretch of its storage, or None."""
        rng, layout = self.rng, variable.whole
        if layout.shape == shape and rng.random() < 0.7:
            return layout
        spanned = [size for size in shape if size != 1]
        order = sorted(range(len(layout.shape)), key=lambda a: a + rng.random() * 3)
        if len(order) >= len(spanned) and layout.size != 0:
            layout = layout.permute(order)
            while len(layout.shape) > len(spanned):
                layout = layout.select(0, self.position(layout.shape[0]))
            if all(map(at_most, spanned, layout.shape)):
                for axis, length in enumerate(spanned):
                    layout = self.slice(layout, axis, length)
                return layout.reshape(shape)
        if rng.random() < 0.5 and product(shape) != 0 and at_most(product(shape), variable.whole.size):
            start = self.position(variable.whole.size - product(shape) + 1)
            return dense(shape, rng.sample(range(len(shape)), len(shape))).shift(start)
        return None

    def operand(self, shape=None, limit=_EXACT // 2, first=None):
        """A value, none of whose elements exceeds `limit`."""
        if shape is None:
            variable = self.pick()
            layout = self.view(variable)
        else:
            for variable in [first or self.pick(), self.pick(), self.pick(), None]:
                variable = variable or self.argument(shape)
                if layout := self.view_of_shape(variable, shape):
                    break
            else:
                layout = variable.whole
        return self.limited(variable.read(layout), limit)

    def limited(self, x, limit):
        if self.bound(x) <= limit or self.kind == "smooth" or not self.dtype.is_floating_point:
            return x
        return self.keep(x - apply("floor", x / 8) * 8, 8).read(contiguous(x.shape))

    def bound(self, x):
        """A value in a storage of its own is a copy of another."""
        return self.bounds.get(x.storage) or max(self.bounds.values())

    def broadcastable(self, shape):
        if self.rng.random() < 0.7:
            return shape
        return tuple(size if self.rng.random() < 0.5 else 1 for size in shape)

    def some_axes(self, rank):
        return tuple(sorted(self.rng.sample(range(rank), self.rng.randint(min(rank, 1), rank))))

    def elementwise(self):
        op = self.rng.choice(
            ["add", "add", "sub", "mul", "mul", "maximum", "minimum", "neg", "where", "cast"]
        )
        limit = 255 if self.dtype.name == "float16" else 2000
        x = self.operand(limit=limit if op == "mul" else 8 * limit)
        if op == "cast":
            other = float64 if self.kind == "smooth" else self.rng.choice([int64, float64])
            return self.keep(apply("cast", x, dtype=other).cast(self.dtype), self.bound(x))
        if op == "neg":
            return self.keep(-x, self.bound(x))
        y = self.operand(self.broadcastable(x.shape), limit)
        if op == "where":
            z = self.operand(self.broadcastable(x.shape))
            return self.keep(apply("where", x < y, z, x), max(self.bound(x), self.bound(z)))
        self.keep(
            apply(op, x, y), self.bound(x) * self.bound(y) if op == "mul" else self.bound(x) + self.bound(y)
        )

    def fill(self):
        shape = self.shape()
        if self.rng.random() < 0.5:
            return self.keep(full(self.rng.randint(0, 2), self.dtype, shape), 2)
        self.keep((apply("iota", size=product(shape)) & 7).reshape(shape).cast(self.dtype), 7)

    def store(self, variable, layout, value, indices=(), accumulate=False, bound=0):
        self.bounds[variable.storage] = max(self.bounds[variable.storage], bound or self.bound(value))
        variable.store(layout, value, indices, accumulate)

    def write(self):
        variable = self.pick()
        layout = self.view(variable)
        source = variable if self.rng.random() < 0.5 else None
        value = self.operand(self.broadcastable(layout.shape), 4000, source)
        if self.rng.random() < 0.5:
            return self.store(variable, layout, value)
        old = self.limited(variable.read(layout), 4000)
        self.store(variable, layout, old + value, bound=self.bound(old) + self.bound(value))

    def assemble(self):
        """Fill a new buffer a slice at a time, as `stack` and a recurrence do."""
        x, count = self.operand(limit=4000), self.rng.randint(2, 4)
        axis = self.rng.randint(0, len(x.shape))
        if estimate(x.layout.size) > 70_000:
            return
        buffer = self.keep(full(1, self.dtype, (*x.shape[:axis], count, *x.shape[axis:])), 8000)
        for position in range(count - (self.rng.random() < 0.3)):
            previous = buffer.read(buffer.whole.select(axis, (position - 1) % count))
            buffer.store(buffer.whole.select(axis, position), x - previous if self.rng.random() < 0.6 else x)
        self.bounds[buffer.storage] = count * self.bound(x) + 1

    def indices(self, shape):
        """For some leading axes. They repeat, and may lie outside: the primitives clamp them."""
        rng, outer = self.rng, self.shape(self.rng.choice([0, 1, 1, 2]))
        indices = []
        for _ in range(rng.randint(1, len(shape))):
            own = self.broadcastable(outer)
            if own and rng.random() < 0.3:
                indices.append(apply("iota", size=own[-1]))
            elif self.in_loop or (self.kind != "smooth" and rng.random() < 0.3):
                indices.append(self.operand(own).cast(int64))
            else:
                index = self.input(Type(own, int64)).read(contiguous(own)) if self.kind != "smooth" else None
                indices.append(index or (apply("iota", size=product(own)) * 5 & 3).reshape(own))
        result = indexed_shape(shape, [index.shape for index in indices])
        return (indices, result) if estimate(product(result)) <= 70_000 else ([], ())

    def gather(self):
        x = self.operand()
        if x.shape and x.layout.size != 0 and (indices := self.indices(x.shape)[0]):
            self.keep(apply("gather", x, *indices), self.bound(x))

    def scatter(self):
        variable = self.pick()
        layout = self.view(variable)
        indices, shape = self.indices(layout.shape) if layout.shape and layout.size != 0 else ([], ())
        if indices and not overlaps_itself(layout):
            value = self.operand(self.broadcastable(shape), 16, variable if self.rng.random() < 0.3 else None)
            total = self.bounds[variable.storage] + self.bound(value) * estimate(product(shape))
            accumulate = self.rng.random() < 0.5 and total < _EXACT and not self.dtype.is_half
            self.store(variable, layout, value, indices, accumulate, total * accumulate)

    def summable(self, shape, count, limit=_EXACT):
        return self.operand(shape, min(limit, 60_000 if self.dtype.is_half else _EXACT) // max(1, count))

    def reduce(self):
        x = self.operand()
        axes, op = self.some_axes(len(x.shape)), self.rng.choice(["sum", "sum", "amax", "amin"])
        count = estimate(product(x.shape[a] for a in axes))
        if op == "sum" and count < (4000 if self.dtype.is_half else 300_000):
            x = self.limited(x, (32_000 if self.dtype.is_half else _EXACT) // max(1, count))
            self.keep(apply(op, x, axes=axes), self.bound(x) * count)
        elif op != "sum" and count:
            self.keep(apply(op, x, axes=axes), self.bound(x))

    def normalize(self):
        """Two rounds of reductions, as in a softmax, at times written back in place."""
        variable = self.pick()
        layout = self.view(variable)
        axes = self.some_axes(len(layout.shape))
        count = estimate(product(layout.shape[a] for a in axes))
        if 0 < count < 1000:
            x = self.limited(variable.read(layout), (16_000 if self.dtype.is_half else _EXACT // 4) // count)
            shifted, bound = x - apply("amax", x, axes=axes), 2 * self.bound(x) * (count + 1)
            result = shifted - apply("sum", shifted, axes=axes)
            if self.rng.random() < 0.5:
                return self.store(variable, layout, result, bound=bound)
            self.keep(result, bound)

    def product(self, x, y, axes, count):
        if count < (400 if self.dtype.is_half else 40_000):
            self.keep(apply("contract", x, y, axes=axes), 64 * count)

    def contract(self):
        rng, x = self.rng, self.operand(limit=8)
        shape = list(x.shape)
        shape.insert(axis := rng.randint(0, len(shape)), self.size())
        if estimate(product(shape)) <= 3_000_000:
            other = tuple(size if a == axis or rng.random() < 0.6 else 1 for a, size in enumerate(shape))
            axes = tuple(
                a for a in range(len(shape)) if (a != axis and other[a] != 1) != (rng.random() < 0.2)
            )
            x = x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))
            results = estimate(product(size for a, size in enumerate(shape) if a not in axes))
            if max(results, estimate(product(other))) <= 70_000:
                operands = rng.sample([x, self.operand(other, 8)], 2)
                self.product(*operands, axes, estimate(product(shape[a] for a in axes)))

    def convolve(self):
        rng = self.rng
        most = 20 if self.large else 4
        batch = BATCH if self.kind == "dynamic" else rng.randint(1, 3)
        height, width, outputs, inputs = (rng.randint(1, most) for _ in range(4))
        rows, columns, stride, dilation = (rng.randint(1, 3) for _ in range(4))
        extent = [(n - 1) * stride + (k - 1) * dilation + 1 for n, k in ((height, rows), (width, columns))]
        image = self.operand((batch, inputs, *extent), 8)
        n, c, h, w = contiguous(image.shape).strides
        steps = (n, h * stride, w * stride, 0, c, h * dilation, w * dilation)
        windows = image.view(Layout((batch, height, width, 1, inputs, rows, columns), steps))
        weights = self.operand((outputs, inputs, rows, columns), 8)
        if rng.random() < 0.4:
            weights = weights.slice(2, rows - 1, rows, -1).slice(3, columns - 1, columns, -1)
        if rng.random() < 0.2:
            windows = windows.slice(6, columns - 1, columns, -1)
        if rng.random() < 0.15:  # pooling
            return self.keep(apply("amax", windows, axes=(5, 6)), 8)
        weights = weights.reshape((1, 1, 1, *weights.shape))
        result = apply("contract", windows, weights, axes=(4, 5, 6))
        result = result.reshape((batch, height, width, outputs)).permute((0, 3, 1, 2))
        self.keep(result, 64 * inputs * rows * columns)

    def scan(self):
        x = self.operand(limit=100)
        axes = [a for a, size in enumerate(x.shape) if isinstance(size, int) and size <= 300]
        if axes and self.rng.random() < 0.5:
            self.keep(apply("cumsum", x, axis=self.rng.choice(axes)), 300 * self.bound(x))
        elif axes and self.kind != "smooth":
            self.keep(apply("argsort", x, axis=self.rng.choice(axes)).cast(self.dtype), 300)

    def check(self):
        x = self.operand()
        if x.layout.size != 0:
            least = apply("amin", x, axes=tuple(range(len(x.shape)))).reshape(()).cast(int64)
            holds = apply("ne", least & 7, self.rng.randrange(12))
            apply("check", holds, least, kind="index", message=f"check {len(self.graph.nodes)}: {{detail}}")

    def call(self):
        operands = [self.operand() for _ in range(self.rng.randint(1, 3))]
        body = _Maker(self.rng, self.rng.choice(["small", "loops", "calls"]), self.dtype)
        body.in_loop, body.is_dynamic = True, False

        @composite("anything")
        def decomposition(*inputs):
            body.graph = context.graph
            for inner, outer in zip(inputs, operands):
                body.keep(inner, self.bound(outer))
            body.steps(self.rng.randint(0, 3))
            return tuple(variable.read(variable.whole) for variable in body.variables[-3:])

        for result, inner in zip(decomposition(*operands), body.variables[-3:]):
            self.keep(result, body.bounds[inner.storage])

    def loop(self):
        if self.in_loop and self.rng.random() < 0.8:
            return
        operands = list(dict.fromkeys(self.pick() for _ in range(3)))
        rng, is_smooth = self.rng, self.kind == "smooth"
        body = _Maker(rng, self.kind if self.kind in ("smooth", "checks", "calls") else "loops", self.dtype)
        times = rng.choice([0, 1, 2, 2, 3, 3, 4, *[BATCH] * 4 * (self.kind == "dynamic")])
        attrs = {"body": body.graph, "times": times, "index": loop_index(times)}
        attrs |= {flag: True for flag in ("limited", "reverse") if rng.random() < 0.35}
        body.in_loop, body.large, body.is_dynamic = True, False, False
        body.iterations = [*self.iterations, (attrs["index"], times)] if times != 0 else []
        limits = [Variable.holding(full(rng.randint(-1, 5), int64))] if "limited" in attrs else []
        with setting(graph=body.graph):
            for limit in [body.input(x.storage.type) for x in limits]:
                if rng.random() < 0.5:
                    limit.store(limit.whole, limit.read(limit.whole) - rng.randint(1, 3))
            carried = [body.input(variable.storage.type) for variable in operands]
            for inner, outer in zip(carried, operands):
                inner.storage.owned = True
                body.bounds[inner.storage] = max(self.bounds[outer.storage], 8)
            start = dict(body.bounds)
            body.variables += carried
            body.steps(self.rng.randint(1, 5))
            for inner in carried:  # the next trip starts within the same bounds
                if body.bounds[inner.storage] > start[inner.storage] and not is_smooth:
                    inner.store(inner.whole, body.limited(inner.read(inner.whole), 0))
        for variable in operands:
            variable.storage.evict(variable.whole, None)
            self.bounds[variable.storage] = max(self.bounds[variable.storage], 8)
        self.graph.add("loop", [variable.storage.data for variable in limits + operands], attrs, here())
