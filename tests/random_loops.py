"""Seeded random programs with loops and branches, as source text that either library can run.

A program takes `x` [n, 3], `w` [3, 3], a buffer `z` [n, 3] and integers `order` [n], for any n of 1 or more.
"""

import random
from contextlib import contextmanager

import compiled_grad as cg

_START = """
def program(T, x, w, z, order):
    n = x.shape[0]
    a, b, c = x * 1, T.zeros(2, n, 3, dtype=x.dtype), x.cos().T.clone(memory_format=T.contiguous_format)
    d, s, last = w * 1, w[0] * 1, a[-1]
"""
_ROWS = ["a[{}]", "a[{}]", "z[{}]", "b[0, {}]", "b[:, {}][1]", "c[:, {}]", "c.T[{}]", "a.select(0, {})"]
_SMALL = ["d[{}]", "d[:, {}]"]
_SCOPED = ("indices", "small", "windows", "counters", "vectors", "places")


class LoopProgram:
    """With `unrolled` its loops are Python's own. It has no branches then, and its indices are numbers."""

    def __init__(self, seed, unrolled=False):
        self.random, self.unrolled = random.Random(seed), unrolled
        self.lines, self.depth, self.names = [], 1, 0
        self.indices, self.small, self.windows = ["0", "-1"], ["0", "2"], []  # in range: of n, of 3, of n - 1
        self.counters = []  # of the loops around, where they are in range of n
        self.vectors, self.places = ["w[1]"], ["s", "last", "d.diagonal()"]  # of shape [3]
        for _ in range(self.random.randint(1, 2)):
            self.statements(0, 1)
            self.pick(self.loops())()
        self.statements(0, 2)
        terms = [*self.vectors[1:], *self.random.sample("abcdsz", 3)]
        self.say(f"return (x * w[0]).sin().sum() + {' + '.join(f'({x} + 1).sin().sum()' for x in terms)}, a")

    def __repr__(self):
        return _START + "\n".join(self.lines)

    def function(self, T):
        # PyTorch refuses a write whose operand overlaps it.
        scope = {"own": (lambda x: x) if T is cg else (lambda x: x.clone())}
        exec(repr(self), scope)
        return lambda *arguments: scope["program"](T, *arguments)

    def pick(self, choices):
        return self.random.choice(choices)

    def recent(self, choices):
        return self.pick(choices + choices[-4:])

    def say(self, line):
        self.lines.append("    " * self.depth + line)

    def name(self):
        self.names += 1
        return f"v{self.names}"

    @contextmanager
    def block(self, header, **added):
        before = {key: getattr(self, key) for key in _SCOPED}
        vars(self).update({key: old + added.get(key, []) for key, old in before.items()})
        self.say(header)
        self.depth += 1
        self.statements(1, 3 if self.depth == 2 else 2)
        yield
        self.depth -= 1
        vars(self).update(before)

    def place(self):
        kind = self.random.random()
        if kind < 0.65:
            return self.pick(_ROWS).format(self.recent(self.indices))
        return self.pick(_SMALL).format(self.recent(self.small)) if kind < 0.8 else self.recent(self.places)

    def vector(self, depth=2):
        if not depth or self.random.random() < 0.2:
            plain = [self.place()] * 5 + [self.recent(self.vectors)] * 4 + [f"x[{self.recent(self.indices)}]"]
            return self.pick(plain) + ".detach()" * (self.random.random() < 0.07)
        x, y = self.vector(depth - 1), self.vector(depth - 1)
        forms = [f"({x} * {y}).sin()", f"({x} - {y} / 2)", f"({x} @ w).tanh()", f"(d @ {x}).sin()"] * 2
        forms += [f"{x}.flip(0)", f"{x}.softmax(0)", f"({x} * {self.recent(self.indices)}).cos()"]
        forms += [f"({x} * {self.pick('abcz')}.mean()).tanh()", f"T.where({x} > 0.3, {y}, 0.25)"]
        return self.pick(forms)

    def fresh(self):
        """In PyTorch a carry is not passed by value, so there it must alias nothing."""
        return f"own({self.vector()})"

    def loops(self):
        if self.unrolled:
            return [self.python_loop]
        return [self.fori_loop] * 3 + [self.scan, self.scan, self.while_loop, self.cond]

    def statements(self, least, most):
        kinds = [self.write] * 10 + [self.compute] * 3 + [self.view] * 2 + [self.wide_write] * 3
        for _ in range(self.random.randint(least, most)):
            is_nested = 1 < self.depth < 4 and self.random.random() < 0.25 / self.depth
            self.pick(self.loops() if is_nested else kinds)()

    def compute(self):
        self.say(f"{(name := self.name())} = {self.vector()} * 1")
        self.vectors = [*self.vectors, name]

    def view(self):
        self.say(f"{(name := self.name())} = {self.place()}")
        self.places = [*self.places, name]

    def write(self):
        place, value = self.place(), self.fresh()
        forms = [f"{place}[...] = {value}"] * 3 + [f"{place}.add_({value}, alpha=0.5)", f"{place}.tanh_()"]
        forms += [f"{place}.mul_({value}.cos())", f"{place}[1:] = {value}[:2]", f"{place}.zero_()"]
        if place.endswith("]"):
            forms += [f"{place} = {value}"] * 5 + [f"{place} -= {value} / 2"] * 2
        self.say("with T.no_grad(): " * (self.random.random() < 0.1) + self.pick(forms))

    def wide_write(self):
        buffer, value = self.pick(["a", "z", "c.T", "b[1]"]), self.fresh()
        forms = [f"{buffer}.mul_({value}.cos())", f"{buffer}[{buffer} > 0.3] *= -0.5", "d[:] = own(d.T)"]
        forms += [f"{buffer}.index_add_(0, order % n, x * {value}.sin())"]
        if self.windows:
            t, other = self.pick(self.windows), self.pick(["a", "z", "x"])
            forms += [f"{buffer}[{t} : {t} + 2] = own({other}[{t} : {t} + 2]) * {value}.sin()"] * 3
            forms += [f"{buffer}.narrow(0, {self.pick([t, f'order[{t}] % (n - 1)'])}, 2).add_({value}.sin())"]
        self.say(self.pick(forms))

    def counter(self):
        """A name, its range, and the indices that it gives."""
        t = self.name()
        anywhere = [f"order[{t}]", f"({t} * {t}) % n", f"n - 1 - {t}", f"-1 - {t}", f"{t} - 1", t, t]
        ranges = [
            ("0, n", {"indices": anywhere, "small": [f"{t} % 3"]}),
            ("1, n", {"indices": anywhere}),
            ("0, n - 1", {"indices": [*anywhere, f"{t} + 1", f"{t} + 1"], "windows": [t]}),
            (self.pick(["0, 3", "0, 2", "1, 2"]), {"small": [f"2 - {t}", t], "indices": [f"{t} % n"]}),
        ]
        if self.counters and not self.unrolled:
            outer = self.pick(self.counters)
            ends = self.pick([f"0, {outer}", f"{outer} + 1, n", f"{outer}, {outer} + 1"])
            ranges += [(ends, {"indices": anywhere})] * 3
        for _, added in ranges[:3]:
            added["counters"] = [t]
        return t, *self.pick(ranges if self.depth == 1 or not self.unrolled else ranges[-1:])

    def python_loop(self):
        t, ends, added = self.counter()
        h, g, rows = self.name(), self.name(), self.name()
        self.say(f"{h}, {g}, {rows} = {self.fresh()} * 1, {self.fresh()} * 1, [w[0]]")
        with self.block(f"for {t} in range({ends}):", vectors=[h, g], **added):
            self.say(f"{h}, {g} = {self.vector()}.sin(), {self.pick([h, g, f'{self.vector()}.cos()'])}")
            self.say(self.pick([f"{rows}.append({h})", "pass", f"if {t} % 3 == 0: {rows}.append({g})"]))
        self.vectors = [
            *self.vectors,
            h,
            g,
            f"T.stack({rows}).cumsum(0).mean(0)",
            f"{rows}[len({rows}) // 2]",
        ]

    def fori_loop(self):
        (t, ends, added), body, h, g = self.counter(), self.name(), self.name(), self.name()
        if self.random.random() < 0.5:
            with self.block(f"def {body}({t}):", **added):
                pass
            return self.say(f"T.fori_loop({ends}, {body})")
        with self.block(f"def {body}({t}, {h}, {g}):", places=[h], vectors=[h, g], **added):
            self.say(f"return {self.fresh()}, own({self.pick([h, g, self.vector()])})")
        start = f"({self.vector()}, {self.vector()})"
        self.say(f"{h}, {g} = T.fori_loop({ends}, lambda t, carry: {body}(t, *carry), {start})")
        self.vectors = [*self.vectors, h, g]

    def scan(self):
        body, h, row, rows = (self.name() for _ in range(4))
        with self.block(f"def {body}({h}, {row}):", vectors=[h, row]):
            self.say(f"return {self.fresh()}, {self.fresh()}")
        sequence, reverse = self.pick(["x", "x.sin()", "w.T"]), self.random.random() < 0.4
        self.say(f"{h}, {rows} = T.scan({body}, {self.fresh()}, {sequence}, reverse={reverse})")
        self.vectors = [*self.vectors, h, f"{rows}[0]", f"{rows}.mean(0)"]

    def while_loop(self):
        body, k, h = self.name(), self.name(), self.name()
        with self.block(f"def {body}({k}, {h}):", vectors=[h], small=[k], indices=[f"{k} % n"]):
            self.say(f"return {k} + 1, {self.fresh()}")
        condition = f"lambda k, h: (k < 3) & ((h + {self.place()}).sum() < 0.9)"
        self.say(f"_, {h} = T.while_loop({condition}, {body}, (0, {self.vector()}), max_steps=4)")
        self.vectors = [*self.vectors, h]

    def cond(self):
        branches, result = [self.name(), self.name()], self.name()
        for branch in branches:
            with self.block(f"def {branch}():"):
                self.say(f"return {self.fresh()}")
        self.say(f"{result} = T.cond({self.vector(1)}.sum() > 0.123, {', '.join(branches)})")
        self.vectors = [*self.vectors, result]
