"""The kinds of state that generated Python programs keep, and the ways to read and to change each.

A template lists alternatives between ` | `. In it, `$o` is the object, `$a` and `$b` are what it holds, `$k`
names one of those, `$i` is that one's position and `$v` its new value. `$n` is a small number, `$s` a short
string and `$t` a small tensor. A statement that begins with `=` puts a new object in the place of `$o`.
"""

from dataclasses import dataclass

IMPORTS = """\
import collections, copy, dataclasses, functools, itertools, operator, random, types
import numpy as np
import compiled_grad as cg"""

# A program gets those that it names. Each may use the ones above it.
DEFINITIONS = """\
def having(o, **attributes):
    for name, value in attributes.items(): setattr(o, name, value)
    return o

def cycling(n):
    while True: yield from range(n + 2)

def closure(a, b):
    def access(name, *new):
        nonlocal a, b
        if new: a, b = (*new, b) if name == 'a' else (a, *new)
        return a if name == 'a' else b
    return access

class Base:
    c = 1
    def __init__(self, a, b): self.a, self.b = a, b
    def gain(self): return self.c

class Child(Base):
    def gain(self): return super().gain() + 2
    @classmethod
    def count(cls): cls.c = (cls.c + 1) % 3

class Slots:
    __slots__ = ('a', 'b', 'c')
    def __init__(self, a, b): self.a, self.b = a, b

class Properties:
    def __init__(self, a, b): self._a, self._b, self.sets = a, b, 0
    @property
    def a(self): return self._a
    @a.setter
    def a(self, value): self._a, self.sets = value, 1 - self.sets
    b = property(lambda self: self._b, lambda self, value: setattr(self, '_b', value))
    @functools.cached_property
    def cached(self): return self.sets + 1

class Dunders:
    def __init__(self, a, b): vars(self).update(held={'a': a, 'b': b}, level=[1])
    def __getitem__(self, name): return self.held[name]
    def __setitem__(self, name, value): self.held[name] = value
    def __getattr__(self, name): return self[name] if name in 'ab' else object.__getattribute__(self, name)
    __call__, __setattr__ = __getitem__, __setitem__
    def __len__(self): return self.level[0]
    def __eq__(self, other): return isinstance(other, Dunders)
    def __iadd__(self, n):
        self.level[0] = (self.level[0] + n) % 3
        return self

class Misleading:
    def __init__(self, a, b): self.a, self.b, self.turn = a, b, 0
    def append(self, name, value): setattr(self, name, value)
    def update(self, name): return getattr(self, name)
    add, write, pop = append, append, update
    def get(self):
        self.turn = (self.turn + 1) % 3
        return self.turn

@dataclasses.dataclass
class Record:
    a: object
    b: object

Frozen = dataclasses.make_dataclass('Frozen', ['a', 'b'], frozen=True, slots=True)

Pair = collections.namedtuple('Pair', 'a b')

class Config(dict):
    def __getattr__(self, name): return self[name] if name in self else object.__getattribute__(self, name)
    __setattr__ = dict.__setitem__

class Block(cg.nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.a, self.b = a, b

class Layer(cg.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = cg.nn.Parameter(cg.ones(1))
    def forward(self, x): return x * (2 if self.training else 1) + self.bias"""


@dataclass(frozen=True)
class Kind:
    """Its tags are among:

    value: immutable, and its terms are Python numbers;  copyable: `deepcopy` and `asdict` take it;
    outer: only the driver constructs it;  captured: it is no argument, where it would become a tensor;
    unrepeatable: a function that changes it may be refused;  trained: it gets a gradient.
    """

    makes: str
    terms: str = ""  # numbers and 0-d tensors that depend on it, and leave it as it is
    changes: str = ""
    writes: str = ""  # changes to a tensor's elements alone, which a loop's body may make too
    outside: str = ""  # changes that only the driver makes
    gets: str = ""
    sets: str = ""
    copies: str = ""  # as `gets`, but through a deep copy
    tags: str = ""


def value(makes, terms, changes):
    return Kind(makes, terms, changes, tags="value copyable")


def attributes(makes, terms="", changes="", gets="", sets="", **rest):
    """An object with a `__dict__`, in which `c` comes and goes."""
    return Kind(
        makes,
        f"getattr($o, 'c', 3) | hasattr($o, 'c') | ('c' in vars($o)) | {terms}",
        f"$o.c = $n | vars($o).pop('c', None) | if 'c' in vars($o): del $o.c | {changes}",
        gets=f"{GET_ATTRIBUTE} | vars($o)['$k'] | $o.__dict__.get('$k') | {gets}",
        sets=f"{SET_ATTRIBUTE} | vars($o)['$k'] = $v | $o.__dict__.update($k=$v) | {sets}",
        **rest,
    )


def mapping(makes, changes="", gets="", sets=""):
    return Kind(
        makes,
        "len($o) | $o.get('c', 3) | ('c' in $o) | list($o).index('a')",
        f"$o['c'] = $n | $o.pop('c', None) | $o.setdefault('c', $n) | $o['a'] = $o.pop('a') | {changes}",
        gets=f"$o['$k'] | $o['$k'] | $o.get('$k') | dict($o.items())['$k'] | {{**$o}}['$k'] | {gets}",
        sets=f"$o['$k'] = $v | $o.update($k=$v) | operator.setitem($o, '$k', $v) | {sets}",
    )


GET_ATTRIBUTE = "$o.$k | $o.$k | $o.$k | getattr($o, chr(97 + $i)) | operator.attrgetter('$k')($o)"
SET_ATTRIBUTE = "$o.$k = $v | $o.$k = $v | setattr($o, chr(97 + $i), $v) | object.__setattr__($o, '$k', $v)"
SHALLOW, DEEP = "copy.copy($o).$k", "copy.deepcopy($o).$k"

COUNTER = value(
    "$n", "$o | len(range($o)) | int(str($o)) | (1, 2, 5)[$o % 3]", "= ($o + 1) % 3 | = $o + 1 | = len(x)"
)
FLOAT = value("0.5 | 1.0 | 2.0 | 1", "$o | $o | round($o) | isinstance($o, int)", "= 2.5 - $o | = $o * 2 % 3")
TENSOR = Kind(
    "$t",
    "$o.sum() | $o[-1] | len($o)",
    "= $o + 1 | = cg.cat([$o, $t])[-2:] | = $o.add_(1) | = $o.detach()",
    writes="$o.add_(1) | $o.copy_($t) | $o[0] = $n | $o[:1] += $t",
    outside="$o.data = $t | $o.numpy()[0] = $n",
    tags="copyable",
)
ANYTHING = Kind("None | $n | $s")  # it is assigned anything, and never read

LEAVES = [
    *[COUNTER, TENSOR, ANYTHING] * 3,
    *[FLOAT, value("True | False", "$o | (3 if $o else 1)", "= not $o")] * 2,
    value("$s", "len($o) | ($o == 'p') | len('{0}{0}'.format($o))", "= ($o + 'q')[-2:] | = $o[::-1]"),
    value("() | ($n,) | (1, $n)", "len($o) | sum($o)", "= (*$o, $n)[-2:] | = $o[1:]"),
    Kind("None | $t", "(3 if $o is None else $o.sum())", "= $t if $o is None else $o + 1"),
    Kind("abs | operator.neg | (lambda n: n + $n) | functools.partial(max, $n)", "$o(-2)"),
    Kind(
        "cg.nn.Parameter($t)",
        "$o.sum() | $o.sum() | ($o.grad is None)",
        "$o.grad = None",
        writes="$o.data.add_(1) | with cg.no_grad(): $o.copy_($t)",
        outside="$o.requires_grad_(not $o.requires_grad) | $o.data = $t",
        tags="trained",
    ),
    Kind(  # Appends to a list that is never read need not be repeated, so each comes with a read.
        "[] | [$n] | [1, $n]",
        "len($o) | sum($o) | sum($o[-1:])",
        "$o.append($n); y = y + len($o) | y = y + ($o.pop() if $o else 3) | $o.clear() | $o[:1] = [$n]",
    ),
    Kind("set() | {$n}", "len($o) | ($n in $o)", "$o.add($n) | $o.discard($n) | $o.clear()"),
    Kind("collections.deque([$n], maxlen=2)", "sum($o) | $o[0]", "$o.append($n) | $o.rotate()"),
    Kind(
        "collections.defaultdict(int) | collections.defaultdict(lambda: 2) | collections.Counter()",
        "len($o) | sum($o.values())",
        "$o[$s] += 1 | y = y + $o[$s] | $o.clear()",
    ),
    Kind("bytearray([$n, 1])", "$o[0]", "$o[0] = $n | $o.reverse()"),
    Kind(
        "cg.Generator().manual_seed($n)",
        changes="y = y + cg.randint(3, (), generator=$o)",
        outside="$o.manual_seed($n)",
        tags="outer",
    ),
    Kind(
        "np.array([$n, 1], 'float32')",
        "float($o[0]) | float($o.sum()) | cg.tensor($o).sum() | cg.from_numpy($o)[0]",
        "$o[0] = $n | $o[:] = $o[::-1] | np.add($o, 1, out=$o) | $o.fill($n)",
        tags="outer captured unrepeatable",
    ),
]

STREAMS = [
    Kind(makes, changes=f"y = y + {draw}", tags="outer unrepeatable")
    for makes, draw in {
        "cycling($n) | itertools.count() | itertools.cycle([1, 2]) | iter(range(999))": "next($o)",
        "map(abs, cycling(1)) | (n for n in range(999)) | iter([1, 2, 3] * 99)": "next(zip($o))[0]",
        "random.Random($n) | random": "$o.randrange(5)",
        "np.random.default_rng($n) | np.random.RandomState($n) | np.random": "int($o.choice(5))",
    }.items()
]

HOLDERS = [
    attributes("types.SimpleNamespace(a=$a, b=$b)", gets=SHALLOW, copies=DEEP),
    attributes("Base($a, $b)", "$o.gain()", "Base.c = $n", gets=SHALLOW, copies=DEEP),
    attributes(
        "Child($a, $b)",
        "$o.gain() | type($o).c | int('{0.c}'.format($o)) | operator.methodcaller('gain')($o)",
        "Base.c = $n | Child.count() | if 'c' in vars(Child): del Child.c | $o.gain = lambda: $n",
        outside="$o.__class__ = Base | $o.__class__ = Child | Child.gain = lambda self: $n"
        " | $o.__dict__ = dict(vars($o), c=$n)",
    ),
    attributes(
        "Record($a, $b)",
        gets="dataclasses.replace($o).$k",
        sets="= dataclasses.replace($o, $k=$v)",
        copies="dataclasses.asdict($o)['$k'] | dataclasses.astuple($o)[$i]",
    ),
    attributes("Block($a, $b)", "$o.training", "$o.train(not $o.training) | $o.eval() | $o.zero_grad()"),
    attributes("having(cg.ones(1), a=$a, b=$b)", "$o.sum()", writes="$o.add_(1)"),
    attributes("having(lambda: 0, a=$a, b=$b)", tags="outer"),
    attributes("having(types.ModuleType('settings'), a=$a, b=$b)", tags="outer"),
    Kind("type('Settings', (), dict(a=$a, b=$b))", gets=GET_ATTRIBUTE, sets="$o.$k = $v", tags="outer"),
    Kind("Slots($a, $b)", "getattr($o, 'c', 3)", "$o.c = $n", gets=GET_ATTRIBUTE, sets=SET_ATTRIBUTE),
    Kind(
        "Properties($a, $b)",
        "$o.sets",
        "y = y + $o.cached | vars($o).pop('cached', None)",
        gets=f"{GET_ATTRIBUTE} | $o._$k",
        sets=f"{SET_ATTRIBUTE} | $o._$k = $v",
    ),
    Kind(
        "Dunders($a, $b)",
        "len($o) | bool($o)",
        "= operator.iadd($o, 1)",
        gets="$o.$k | $o['$k'] | $o('$k')",
        sets="$o.$k = $v | $o['$k'] = $v",
    ),
    Kind(
        "Misleading($a, $b)",
        "$o.turn",
        "$o.get() | y = y + $o.get()",
        gets="$o.update('$k') | $o.pop('$k')",
        sets="$o.append('$k', $v) | $o.add('$k', $v) | $o.write('$k', $v)",
    ),
    Kind("Frozen($a, $b)", gets=GET_ATTRIBUTE, sets="= dataclasses.replace($o, $k=$v)", copies=DEEP),
    Kind("Pair($a, $b)", gets="$o.$k | $o[$i] | $o._asdict()['$k']", sets="= $o._replace($k=$v)"),
    Kind("($a, $b)", gets="$o[$i]", sets="= (*$o[:$i], $v, *$o[$i + 1:])"),
    Kind("[$a, $b]", gets="$o[$i] | [*$o][$i]", sets="$o[$i] = $v | $o[$i:$i + 1] = [$v]"),
    Kind("collections.deque([$a, $b])", gets="$o[$i] | list($o)[$i]", sets="$o[$i] = $v"),
    Kind("closure($a, $b)", gets="$o('$k')", sets="$o('$k', $v) | $o.__closure__[$i].cell_contents = $v"),
    mapping("{'a': $a, 'b': $b}", gets="operator.itemgetter('$k')($o) | $o.copy()['$k']"),
    mapping("collections.OrderedDict(a=$a, b=$b)", "$o.move_to_end('a') | $o.move_to_end('b')"),
    mapping("collections.defaultdict(int, a=$a, b=$b)", "$o['c'] += 1 | y = y + $o['c']"),
    mapping("collections.UserDict(a=$a, b=$b)", gets="$o.data['$k']", sets="$o.data['$k'] = $v"),
    mapping("Config(a=$a, b=$b)", gets="$o.$k", sets="$o.$k = $v"),
]
