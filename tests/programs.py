"""Random programs of views, writes, ops and no_grad, with their values and gradients.

The oracle shares no code with the library. It is forward-mode: each element carries its derivatives along
some directions. A tensor is a PyTorch tensor of positions in flat arrays, so PyTorch decides what aliases.
"""

import random
from dataclasses import dataclass, field

import numpy as np
import torch

DIRECTIONS = 3


@dataclass
class Dual:
    positions: torch.Tensor
    values: np.ndarray
    tangents: np.ndarray
    is_leaf: bool = False
    cut: list = field(default_factory=list)  # not empty for a view made under no_grad

    @classmethod
    def new(cls, value, tangent, strides_of=None):
        order = torch.empty(value.shape) if strides_of is None else strides_of
        positions = torch.arange(value.size).as_strided(order.shape, order.stride())
        result = cls(positions, np.zeros(value.size), np.zeros((value.size, DIRECTIONS)))
        result.values[result.index], result.tangents[result.index] = value, tangent
        return result

    @property
    def index(self):
        return self.positions.numpy()

    @property
    def shape(self):
        return tuple(self.positions.shape)

    def read(self):
        return np.array(self.values[self.index]), self.tangents[self.index] * (not self.cut)


def product(x, y):
    return x[0] * y[0], x[1] * y[0][..., None] + y[1] * x[0][..., None]


def smooth(function, derivative):
    return lambda x: (np.array(function(x[0])), x[1] * derivative(x[0])[..., None])


UNARY = {"tanh": smooth(np.tanh, lambda x: 1 - np.tanh(x) ** 2), "sin": smooth(np.sin, np.cos)}
BINARY = {
    "+": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "-": lambda x, y: (x[0] - y[0], x[1] - y[1]),
    "*": product,
}


class Program:
    """`setup` runs outside and makes the arguments; `body` may be compiled. Each seed adds a statement."""

    def __init__(self, seeds, sizes=(0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4)):
        self.constants, self.tensors, self.tracking = [], {}, True
        self.random, self.numbers = random.Random(seeds[0]), np.random.default_rng(seeds[0])
        self.lines = self.setup = []
        shape = tuple(
            self.random.choice(sizes) for _ in range(self.random.choice((1, 2, 2, 3)) if sizes[0] == 0 else 2)
        )
        self.directions = {}
        for name in "pq":
            value, self.directions[name] = self.normal(*shape), self.normal(*shape, DIRECTIONS)
            self.define(
                f"{self.constant(value)}.requires_grad_()", Dual.new(value, self.directions[name]), name
            )
            self.tensors[name].is_leaf = True
        self.define("p * 1", Dual.new(*self.tensors["p"].read()))
        self.define(self.constant(value := self.normal(*shape)), Dual.new(value, 0))
        for _ in range(self.random.randrange(4)):
            self.view()
        self.outer = dict(self.tensors)
        self.tensors = {
            name: x for name, x in self.outer.items() if name == "q" or self.random.random() < 0.7
        }
        self.arguments = list(self.tensors)
        self.lines = self.body = []
        for seed in seeds[1:]:
            self.random.seed(seed)
            self.tracking = self.random.random() > 0.15
            self.random.choice([self.view] * 4 + [self.write] * 5 + [self.compute] * 3 + [self.detach])()
        self.tracking = True
        self.results = [
            name for name in self.tensors if name not in self.outer and self.random.random() < 0.6
        ]
        self.loss, self.inner_loss = self.weighted_sum(
            ["q", *self.random.sample(list(self.tensors), len(self.tensors) // 2)]
        )
        self.tensors |= self.outer
        self.later, self.later_loss = self.weighted_sum([*self.outer, *self.results])

    def normal(self, *shape):
        return np.asarray(self.numbers.standard_normal(shape) * 0.7)

    def constant(self, array):
        self.constants.append(array)
        return f"tensor(constants[{len(self.constants) - 1}])"

    def say(self, line):
        self.lines.append(line if self.tracking else f"with no_grad(): {line}")

    def define(self, expression, dual, name=None):
        name = name or f"t{len(self.setup) + len(getattr(self, 'body', ()))}"
        self.say(f"{name} = {expression}")
        self.tensors[name] = dual

    def pick(self, fits=lambda x: True):
        names = [name for name, x in self.tensors.items() if fits(x)]
        return self.random.choice(names + names[-3:] * 2) if names else None

    def subscript(self, shape):
        def part(size):
            start, stop = sorted(self.random.randint(0, size) for _ in "ab")
            choices = [":", ":", f"{start}:{stop}", f"{start}:", f":{stop}:2", "1:", ":-1"]
            return self.random.choice(
                choices + [str(self.random.randrange(-size, size))] * 2 if size else choices
            )

        parts = [part(size) for size in shape[: self.random.randint(0, len(shape))]]
        parts.insert(self.random.randint(0, len(parts)), "None") if self.random.random() < 0.15 else None
        return f"[{', '.join([*parts, '...'])}]"

    def view(self):
        name = self.pick()
        x, pick = self.tensors[name], self.random.randrange
        rank, size = len(x.shape), x.positions.numel()
        forms = [self.subscript(x.shape)] * 4 + [
            f".reshape({size})",
            f".unsqueeze({pick(rank + 1)})",
            ".squeeze()",
        ]
        forms += [f".expand(2, *[-1] * {rank})", ".contiguous()"] * (rank < 4)
        if rank:
            axis = pick(rank)
            forms += [f".permute({self.random.sample(range(rank), rank)})", f".reshape({x.shape[::-1]})"] * 2
            forms += [f".unfold({axis}, {min(x.shape[axis], 2)}, {pick(1, 3)})", f".chunk(2, {axis})[-1]"] * (
                rank < 4
            )
        if rank > 1:
            forms += [f".diagonal({pick(-1, 2)})", ".transpose(0, -1)"]
        form = self.random.choice(forms)
        positions = eval(f"x{form}", {"x": x.positions})
        if form == ".contiguous()" and positions is x.positions:
            return
        if positions.untyped_storage().data_ptr() == x.positions.untyped_storage().data_ptr() or not size:
            cut = x.cut or ([] if self.tracking else [True])
            self.define(name + form, Dual(positions, x.values, x.tangents, x.is_leaf, cut)) if size else None
        else:
            self.result(
                name + form, [part.reshape(tuple(positions.shape) + part.shape[rank:]) for part in x.read()]
            )

    def detach(self):
        name = self.pick()
        x = self.tensors[name]
        self.define(
            name + self.random.choice([".detach()", ".data"]), Dual(x.positions, x.values, x.tangents * 0)
        )

    def result(self, expression, dual, strides_of=None):
        self.define(expression, Dual.new(np.asarray(dual[0]), dual[1] * self.tracking, strides_of))

    def operand(self, shape):
        """The name of something that broadcasts to the shape, and a function that reads it."""

        def fits(x):
            return len(x.shape) <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1]))

        name = self.pick(fits) if self.random.random() < 0.9 else None
        if name is None:
            return "0.5", lambda: (np.array(0.5), np.zeros(DIRECTIONS))
        return name, self.tensors[name].read

    def compute(self):
        name = self.pick()
        x, kind = (
            self.tensors[name],
            self.random.choice(["unary", "binary", "binary", "sum", "gram", "index", "cat"]),
        )
        value, tangent = x.read()
        if kind == "binary":
            (other, read), symbol = self.operand(x.shape), self.random.choice(list(BINARY))
            strides = x.positions + (self.tensors[other].positions if other in self.tensors else 1)
            self.result(f"{name} {symbol} {other}", BINARY[symbol](x.read(), read()), strides)
        elif kind == "unary" or not x.shape:
            function = self.random.choice(list(UNARY))
            self.result(f"{name}.{function}()", UNARY[function](x.read()), x.positions + 1)
        elif kind == "sum":
            self.result(
                f"{name}.sum(0) / {len(value) + 1}",
                [part.sum(0) / (len(value) + 1) for part in (value, tangent)],
            )
        elif kind == "gram" and len(x.shape) == 2:
            half, count = np.einsum("ikd,jk->ijd", tangent, value), x.shape[1] + 1
            self.result(
                f"{name} @ {name}.T / {count}",
                (value @ value.T / count, (half + half.swapaxes(0, 1)) / count),
            )
        elif kind == "cat":
            self.result(
                f"cat([{name}, {name}[:1]]).contiguous()",
                [np.concatenate([a, a[:1]]) for a in (value, tangent)],
            )
        elif len(value):
            rows = self.numbers.integers(-len(value), len(value), self.random.randint(0, 3))
            self.result(f"{name}.contiguous()[{self.constant(rows)}]", (value[rows], tangent[rows]))

    def write(self):
        def writable(x):
            return not (x.is_leaf and self.tracking) and len(np.unique(x.index)) == x.index.size

        if not (name := self.pick(writable)):
            return
        x, kind = (
            self.tensors[name],
            self.random.choice(["slice", "slice", "op", "op", "unary", "rows", "add", "mask"]),
        )
        index, target = x.index, name
        if kind in ("slice", "op") and self.random.random() < 0.7:
            target += self.subscript(x.shape)
            index = eval(target, {name: x.positions}).numpy()
        elif kind in ("rows", "add") and x.shape and len(index):
            rows = self.numbers.integers(0, len(index), self.random.randint(1, 3))
            target, index = f"{name}[{self.constant(rows)}]", index[rows]
        other, read = self.operand(() if kind == "mask" else index.shape)
        same = other in self.tensors and self.tensors[other].tangents is x.tangents
        if 0 in x.shape or (same and x.cut):  # a view that is still cut would be read as it is being uncut
            return
        if self.tracking:
            x.cut.clear()
        old = np.array(x.values[index]), x.tangents[index]
        if kind == "op":
            symbol = self.random.choice(list(BINARY))
            self.say(f"{target} {symbol}= {other}")
            new = BINARY[symbol](old, read())
        elif kind == "unary":
            function = self.random.choice(list(UNARY))
            self.say(f"{name}.{function}_()")
            new = UNARY[function](old)
        elif kind == "mask":
            mask = np.asarray(self.numbers.random(x.shape) < 0.5)
            self.say(
                f"{name}[{self.constant(mask)}] = {other}"
                if x.shape
                else f"{name}.masked_fill_({self.constant(mask)}, {other})"
            )
            index, new = index[mask], read()
        elif kind == "add" and target != name:
            rows, value = target[len(name) + 1 : -1], f"tensor(0.0).double() + {other}"
            self.say(f"{name}.index_put_(({rows},), {value}, accumulate=True)")
            new = read()
            np.add.at(x.values, index, np.broadcast_to(new[0], index.shape))
            np.add.at(x.tangents, index, np.broadcast_to(new[1], old[1].shape) * self.tracking)
            return
        else:
            self.say(f"{target if target != name else name + '[...]'} = {other}")
            new = read()
        flat = np.array(index).ravel()  # with repeated positions, NumPy lets the last one win
        x.values[flat] = np.broadcast_to(new[0], index.shape).ravel()
        if self.tracking:
            x.tangents[flat] = np.broadcast_to(new[1], (*index.shape, DIRECTIONS)).reshape(-1, DIRECTIONS)

    def weighted_sum(self, names):
        """An expression for a loss, and its value and derivatives."""
        terms, value, derivatives = [], 0, np.zeros(DIRECTIONS)
        for name in names:
            weights, (values, tangents) = self.normal(*self.tensors[name].shape), self.tensors[name].read()
            terms.append(f"({name} * {self.constant(weights)}).sum()")
            value += (values * weights).sum()
            derivatives += (tangents * weights[..., None]).reshape(-1, DIRECTIONS).sum(0)
        return " + ".join(terms), (value, derivatives)

    def __repr__(self):
        body = [*self.body, f"return {self.loss}, [{', '.join(self.results)}]"]
        return "\n".join(
            [*self.setup, f"def body({', '.join(self.arguments)}):", *(f"    {line}" for line in body), ""]
        )
