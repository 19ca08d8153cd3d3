"""Random scripts that compile a few functions over Python state, and change that state between the calls.

State is a few trees, each in two copies. What stands at a place in a tree is always of the same kind, so any
statement is valid at any time. Each function adds what it reads to `y`, and returns `y` and one more object.
"""

import random
import re
from dataclasses import dataclass, replace
from textwrap import indent

from python_state import ANYTHING, DEFINITIONS, FLOAT, HOLDERS, IMPORTS, LEAVES, STREAMS, Kind

UNREPEATABLE = "  # unrepeatable"  # marks a line for which the program may be refused

TRAINING = """\
w, layer, log, handles = cg.nn.Parameter(cg.ones(1)), Layer(), [], []
opt = cg.optim.SGD([w, layer.bias], lr=1.0, momentum={})
schedule, group = cg.optim.lr_scheduler.StepLR(opt, 2, 0.5), opt.param_groups[0]"""
STEPS = "opt.step() | opt.step(); opt.zero_grad() | opt.zero_grad() | schedule.step() | layer.train($n > 0)"
INPUTS = ["[$n, 2.0]"] * 4 + ["[1.0, $n, -1.0]", "[[1.0, 2.0], [$n, 1.0]]"]

# A function `$f` with the body `$B` and a piece of state `$v` of its own: how it is defined, what is
# compiled, and the names of that state inside and outside.
METHOD = "class Owner_$f{}:\n    def {}(self, x, arg):\n        $B\n$f = having(Owner_$f(), own=$v)"
CLOSURE = "def $f(own):\n    def f(x, arg):\n        nonlocal own\n        $B\n    return f\n$f = $f($v)"
FORMS = [
    ("def $f(x, arg):\n    $B\n$f.own = $v", "$f", "$f.own", "$f.own"),
    ("def $f(x, arg, *, own=$v):\n    $B", "$f", "own", "$f.__kwdefaults__['own']"),
    ("def $f(x, arg, own=[$v]):\n    $B", "$f", "own[0]", "$f.__defaults__[0][0]"),
    ("def $f(x, arg, own):\n    $B\n$f = functools.partial($f, own=$v)", "$f", "own", "$f.keywords['own']"),
    (CLOSURE, "$f", "own", "$f.__closure__[0].cell_contents"),
    (METHOD.format("", "step"), "$f.step", "self.own", "$f.own"),
    (METHOD.format("", "step"), "Owner_$f.step", "self.own", "$f.own"),
    (METHOD.format("", "__call__"), "$f", "self.own", "$f.own"),
    (METHOD.format("(cg.nn.Module)", "forward"), "$f", "self.own", "$f.own"),
]

# How each is registered, its parameters, the tensor that it is given, and its result.
HOOKS = [
    ("layer.register_forward_pre_hook", "module, inputs", "inputs[0]", "y"),
    ("layer.register_forward_hook", "module, inputs, output", "output", "y"),
    ("layer.register_full_backward_hook", "module, inputs, outputs", "inputs[0]", "(y,)"),
    ("w.register_hook", "grad", "grad", "y"),
]

FUNCTION = """\
class $f(cg.autograd.Function):
    @staticmethod
    def forward(ctx, x, shared):
        ctx.shared = shared
        return x + 1
    @staticmethod
    def backward(ctx, x):
        $B"""


@dataclass(eq=False)
class Tree:
    kind: Kind
    children: tuple = ()

    def has(self, tag):
        return tag in self.kind.tags or any(child.has(tag) for child in self.children)


@dataclass
class Place:
    """A variable, or with a `parent`, its child `a` or `b`."""

    tree: Tree
    name: str
    parent: "Place | None" = None

    def walk(self):
        yield self
        for name, child in zip("ab", self.tree.children):
            yield from Place(child, name, self).walk()


@dataclass
class Scope:
    """Where a statement stands: in the `driver`, a `function`, a `hook`, a `loop` or a `branch`."""

    name: str
    roots: list

    def places(self, wanted=lambda tree: True):
        places = [place for root in self.roots for place in root.walk() if wanted(place.tree)]
        # A parameter that only an untaken branch uses gets zeros and not None, as documented.
        return [place for place in places if self.name != "branch" or "trained" not in place.tree.kind.tags]


@dataclass
class Function:
    callees: list
    argument: Tree
    result: Tree | None
    runs_backward: bool


def program(seed):
    return Writer(seed).source()


def block(head, lines):
    return head + "\n" + indent("\n".join(lines), "    ")


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.refusable, self.trains, self.loops = self.chance(0.15), self.chance(0.45), self.chance(0.2)
        self.lines, self.globals, self.functions, self.calls, self.used = [], [], [], [], []
        self.driver, self.count = Scope("driver", []), 0

    def chance(self, probability):
        return self.random.random() < probability

    def choose(self, options):
        return self.random.choice(list(options))

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def fill(self, template, scope, **given):
        """One of the template's alternatives, with its blanks filled."""
        text = self.choose(filter(None, template.split(" | ")))
        known = scope.name == "driver" or self.chance(0.3)
        tensor = f"cg.tensor([{self.choose('123')}.0])" if known else "(y.detach().sum().reshape(1) % 7)"
        blanks = {"n": self.choose("012"), "s": repr(self.choose(["p", "q", "pq"])), "t": tensor} | given
        if body := re.search(r"( *)\$B", text):
            text = text.replace(body[0], indent("\n".join(given["B"]), body[1]))
        return re.sub(r"\$(\w)", lambda blank: blanks[blank[1]], text)

    # State

    def tree(self, depth):
        if depth == 0:
            return Tree(self.choose(STREAMS if self.refusable and self.chance(0.25) else LEAVES))
        children = self.random.sample([self.tree(depth - 1), self.tree(0)], 2)
        return Tree(self.choose(HOLDERS), tuple(children))

    def make(self, tree, scope):
        held = {name: self.value(child, scope, 0.15) for name, child in zip("ab", tree.children)}
        return self.fill(tree.kind.makes, scope, **held)

    def value(self, tree, scope, shared=0.4):
        """Something that may stand at a place of this tree: a new object, or with some chance an alias."""
        if tree.kind is ANYTHING and scope.name != "driver" and self.chance(0.6):
            other = self.choose(scope.places(lambda other: not other.has("captured"))).tree
            return self.value(other, scope, 0.7) if self.chance(0.4) else self.choose(["y", "y.detach()"])
        places = scope.places(lambda other: other is tree)
        if places and (self.chance(shared) or (tree.has("outer") and scope.name != "driver")):
            return self.get(self.choose(places), scope)
        return self.make(tree, scope)

    def get(self, place, scope, may_copy=False):
        if not place.parent:
            reflects = place in self.globals and self.chance(0.03)
            return f"globals()['{place.name}']" if reflects else place.name
        holder = place.parent.tree
        copies = may_copy and all("copyable" in child.kind.tags for child in holder.children)
        return self.at(place, f"{holder.kind.gets} | {holder.kind.copies * copies}", scope)

    def at(self, place, template, scope, **given):
        holder = self.get(place.parent, scope)
        return self.fill(template, scope, o=holder, k=place.name, i=str("ab".index(place.name)), **given)

    def assign(self, place, statement, scope):
        """The statement, with the place put before it if it begins with `=`."""
        if not statement.startswith("="):
            return statement
        if not place.parent:
            return f"{place.name} {statement}"
        sets = self.at(place, place.parent.tree.kind.sets, scope, v=statement[2:])
        return self.assign(place.parent, sets, scope)

    def pick(self, scope, wanted=lambda tree: True):
        """A place, mostly one that a function has used, so that reads and changes meet."""
        places = scope.places(wanted)
        used = [place for place in places if place.tree in self.used]
        if not places:
            return None
        place = self.choose(used if used and self.chance(0.9 if scope.name == "driver" else 0.4) else places)
        holder = place if scope.name != "driver" else None
        while holder:
            self.used.append(holder.tree)
            holder = holder.parent
        return place

    # Statements

    def term(self, scope, tag=""):
        place = self.pick(scope, lambda tree: tree.kind.terms and tag in tree.kind.tags)
        return self.fill(place.tree.kind.terms, scope, o=self.get(place, scope, True)) if place else "len(x)"

    def read(self, scope):
        return self.fill("y = y + x * $v | y = y + x * $v | y = y * 2 - $v", scope, v=self.term(scope))

    def change(self, scope):
        if not (place := self.pick(scope)):
            return self.read(scope)
        kind, inside, in_body = place.tree.kind, scope.name != "driver", scope.name in ("loop", "branch")
        unrepeatable = in_body or (inside and "unrepeatable" in kind.tags)
        if kind.writes and self.chance(0.9 if in_body else 0.4):
            return self.fill(kind.writes, scope, o=self.get(place, scope))
        if unrepeatable and not self.refusable:
            return self.read(scope)
        changes = kind.changes if inside or not kind.outside or self.chance(0.5) else kind.outside
        if changes and self.chance(0.85 if "unrepeatable" in kind.tags else 0.55):
            statement = self.fill(changes, scope, o=self.get(place, scope))
            return self.assign(place, statement, scope) + UNREPEATABLE * unrepeatable
        return self.assign(place, "= " + self.value(place.tree, scope), scope) + UNREPEATABLE * in_body

    def conditional(self, scope):
        test = self.choose([f"{self.term(scope, 'value')} > {self.choose('01')}"] * 3 + ["len(x) == 2"])
        return "\n".join(block(head, self.simple(scope)) for head in (f"if {test}:", "else:"))

    def simple(self, scope):
        return [self.choose([self.read, self.change])(scope) for _ in range(self.choose([1, 1, 2]))]

    def body(self, scope, first, last, statements=None):
        """The lines of a `def`, which may assign to all the variables that it sees."""
        outer = [] if statements else sorted({"arg", "own"} & {root.name for root in scope.roots})
        declared = [f"global {', '.join(root.name for root in self.globals)}"]
        declared += [f"nonlocal {', '.join(outer)}"] * bool(outer)
        return [*declared, *first, *(statements or self.simple(scope)), *last]

    def nested(self, scope, name, parameters, first=(), result="y"):
        function = self.name(name)
        lines = self.body(replace(scope, name=name), first, [f"return {result}"])
        return function, block(f"def {function}({parameters}):", lines)

    def loop(self, scope):
        if self.chance(0.5):
            name, definition = self.nested(scope, "loop", "t, y")
            return f"{definition}\ny = cg.fori_loop(0, {self.choose('123')}, {name}, y)"
        (yes, first), (no, second) = (self.nested(scope, "branch", "y") for _ in range(2))
        return f"{first}\n{second}\ny = cg.cond(x.sum() > 2, {yes}, {no}, (y,))"

    def hook(self, scope, hooks):
        """The definition of a hook, and the call that registers it."""
        register, parameters, given, result = self.choose(hooks)
        name, definition = self.nested(scope, "hook", parameters, [f"x = {given}; y = x * 2"], result)
        return definition, f"{register}({name})"

    def hooked(self, scope):
        if self.chance(0.3):
            definition, register = self.hook(scope, HOOKS[:3])
            return f"{definition}\nhandle = {register}; y = layer(y); handle.remove()"
        definition, register = self.hook(scope, [("y.register_hook", "grad", "grad", "y")])
        return f"{definition}\nif y.requires_grad: {register}"

    def custom_function(self, scope):
        name, arg = self.name("Custom"), next(root for root in scope.roots if root.name == "arg")
        inner = Scope("hook", [*self.globals, arg])
        body = self.body(inner, ["arg, y = ctx.shared[0], x * 2"], ["return y, None"], self.simple(inner))
        self.lines.append(self.fill(FUNCTION, scope, f=name, B=body))
        return f"y = {name}.apply(y, [arg])"

    def other(self, scope):
        callees = [f for f in self.functions if not f.runs_backward and not f.argument.has("outer")]
        if callees and self.chance(0.5):
            function = self.choose(callees)
            return f"y = {self.choose(function.callees)}(y, {self.value(function.argument, scope, 0.9)})[0]"
        return self.choose(["log.append(y)", "log.append(1)"])

    # The script

    def function(self):
        name, (form, compiled, inside, outside) = self.name("f"), self.choose(FORMS)
        trees = [
            place.tree for place in Scope("driver", self.globals).places(lambda t: not t.has("captured"))
        ]
        trees = trees + [tree for tree in trees if tree.children] * 2 or [Tree(FLOAT)]
        argument, own = self.choose(trees), self.choose(trees)
        roots = [Place(argument, "arg"), Place(own, inside.replace("$f", name))]
        scope = Scope("function", self.choose([self.globals, self.globals[::2]]) + roots + roots)
        writers = [self.read, self.change] * 5 + [self.conditional] * 2 + [self.other]
        writers += [self.loop] * 4 * self.loops
        writers += [self.hooked, self.hooked, self.custom_function, lambda _: "y = layer(y)"] * self.trains
        statements = [self.choose(writers)(scope) for _ in range(self.random.randint(1, 4))]
        if runs_backward := self.trains and self.chance(0.4):
            statements += ["if y.requires_grad: y.sum().backward()", self.fill(STEPS, scope)]
            statements += self.simple(scope) * self.chance(0.4)
        result, returned = None, "None"
        if self.chance(0.5):
            place = self.pick(scope)
            result, returned = place.tree, "kept"
            statements.append(f"kept = {self.value(result, scope)}")
            statements += [self.assign(place, "= kept", scope)] * self.chance(0.5)
        first = "y = x * w" if self.trains else "y = x * 1"
        body = self.body(scope, [first], [f"return y, {returned}"], statements)
        self.lines.append(self.fill(form, self.driver, f=name, v=self.value(own, self.driver), B=body))
        compiled = compiled.replace("$f", name)
        if compiled.startswith("Owner"):  # `self` is an argument, and two objects take turns
            self.lines.append(f"{compiled} = cg.compile({compiled})")
            self.lines.append(f"{name}_twin = having(Owner_{name}(), own={self.value(own, self.driver)})")
            callees = [f"{name}.step", f"{name}_twin.step"]
        else:
            self.lines.append(f"compiled_{name} = cg.compile({compiled})")
            callees = [f"compiled_{name}"]
        self.driver.roots.append(Place(own, outside.replace("$f", name)))
        self.functions.append(Function(callees, argument, result, runs_backward))

    def variable(self, prefix, tree, value):
        place = Place(tree, self.name(prefix))
        self.lines.append(f"{place.name} = {value}")
        self.driver.roots.append(place)
        return place

    def interfere(self, later):
        """Change something from outside. What is put into `later` is done after a later call."""
        scope, number = self.driver, self.random.random()
        if self.trains and number < 0.15:
            definition, register = self.hook(Scope("driver", self.globals), HOOKS)
            self.lines += [definition, f"handles.append({register})"]
            later.append("handles.pop().remove()")
        elif self.trains and number < 0.3:
            self.lines.append(self.fill(f"{STEPS} | group['lr'] = $n / 2", scope))
        elif number < 0.6:
            self.lines.append(self.change(scope))
        else:
            place = self.pick(scope)
            earlier = self.variable("earlier", place.tree, self.get(place, scope))
            self.lines.append(self.assign(place, "= " + self.value(place.tree, scope), scope))
            later.append(self.assign(place, "= " + earlier.name, scope))

    def call(self, later, tracked):
        """Most calls are spelled as an earlier one was, so that its trace may be used again."""
        if not self.calls or self.chance(0.3):
            function = self.choose(self.functions)
            values, given = self.choose(INPUTS), self.value(function.argument, self.driver, 0.85)
            self.calls.append((function, values, given))
        else:
            function, values, given = self.choose(self.calls)
        result, values = self.name("result"), self.fill(values, self.driver)
        self.lines.append(f"x, arg = cg.tensor({values}, requires_grad={tracked}), {given}")
        mode = "with cg.no_grad(): " * (self.trains and self.chance(0.07))
        self.lines.append(f"{mode}{result} = {self.choose(function.callees)}(x, arg)")
        if self.trains and not function.runs_backward and not mode and self.chance(0.8):
            later.append(f"{result}[0].sum().backward()")
        elif function.result and function.result.kind is not ANYTHING and self.chance(0.5):
            self.variable("kept", function.result, f"{result}[1]")
        elif self.chance(0.5):  # so that objects die, and others get their addresses
            self.lines.append(f"del {result}, arg")

    def source(self):
        self.lines += ["random.seed(0); np.random.seed(0)"] * self.refusable + ["x, y = cg.ones(2), 0"]
        self.lines.append(TRAINING.format(self.choose([0, 0, 0.5])) if self.trains else "log = []")
        for _ in range(self.choose([1, 1, 2])):
            tree = self.tree(self.choose([0, 1, 1, 1, 2, 2, 3]))
            self.globals += [self.variable("state", tree, self.make(tree, self.driver)) for _ in range(2)]
        if self.chance(0.3):
            place = self.pick(self.driver)
            self.globals.append(self.variable("alias", place.tree, self.get(place, self.driver)))
        for _ in range(self.choose([1, 2, 2, 3])):
            self.function()
        later, tracked = [], self.trains and self.chance(0.5)
        for _ in range(self.random.randint(6, 9)):
            self.call(later, tracked)
            waiting = []
            for _ in range(self.choose([0, 0, 1, 1, 2])):
                self.interfere(waiting)
            while later and self.chance(0.75):
                self.lines.append(later.pop(self.random.randrange(len(later))))
            later += waiting
        text = "\n".join(self.lines + later)
        for definition in reversed(DEFINITIONS.split("\n\n")):
            if re.search(r"\b{}\b".format(re.search(r"(?m)^(?:def |class )?(\w+)", definition)[1]), text):
                text = f"{definition}\n{text}"
        return f"{IMPORTS}\n{text}\n"
