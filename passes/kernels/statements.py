"""Decide which values are stored. The rest are computed again inside each statement that reads them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from compiled_grad.ir.graph import COSTLY, Graph, Node
from compiled_grad.ir.layout import Layout, compose, contiguous
from compiled_grad.ir.primitives.memory import indexed_shape
from compiled_grad.ir.sizes import Shape, Symbolic, estimate
from compiled_grad.ir.types import broadcast_shapes

from ..doubles import doubles_border
from ..rewrite import is_carried
from ..target import Target
from .schedule import Kernel, Schedule, Term

_MOST_OPS, _MOST_LOADS = 96, 20  # in one statement
_OTHER_BUFFERS = 4  # than its loads: the status, the result, and the operands that cannot be inlined
_MANY_GATHERED, _SHORTEST_ROW = 1 << 14, 8  # elements
_CHEAP_OPS = 4  # worth computing twice, to save a store and a load


def form_statements(graph: Graph, target: Target) -> Schedule:
    graph = _with_explicit_results(_with_all_results(graph, target))
    former = _Former(graph, target)
    kernels: list[Kernel] = []
    # Backwards, since a statement may find that an operand has to be stored after all.
    for node in reversed(graph.nodes):
        if node in former.stored:
            kernels += reversed(former.statements(node))
    kernels = [kernel for kernel in reversed(kernels) if 0 not in kernel.shape]
    return Schedule(graph.inputs, kernels, graph.outputs, former.heirs)


def _base(node: Node) -> Node | None:
    """The value that a write or a loop changes to get this one."""
    if is_carried(node):
        return node.args[0].args[node.attrs["position"]]  # type: ignore[no-any-return]
    return node.args[0] if node.op == "update" else None


def _buffer_root(node: Node, stops: Container[Node] = ()) -> Node:
    while node not in stops and (base := _base(node)):
        node = base
    return node


def _with_all_results(graph: Graph, target: Target) -> Graph:
    """Each result right after its node. A loop has one for everything that it changes, read later or not."""
    taken, result = graph.results(), Graph(graph.inputs, [], graph.outputs, graph.updates)
    for node in (node for node in graph.nodes if node.op != "result"):
        result.nodes.append(node)
        for position in range(len(node.type.results)):
            if position in taken[node]:
                result.nodes.append(taken[node][position])
            elif position in target.working_results(node) or (
                node.op == "iterate" and node.attrs["body"].inputs[position] in node.attrs["body"].updates
            ):
                result.add("result", [node], {"position": position}, node.location)
    return result


def _checks_end(graph: Graph) -> int:
    return next((i + 1 for i, node in enumerate(graph.nodes) if node.op == "halt"), 0)


def _with_explicit_results(graph: Graph) -> Graph:
    """Add the writes to inputs, and a copy for each output that cannot be computed in its own buffer."""
    result = Graph(graph.inputs, _scalars_first(graph))
    unfit = set(map(_base, graph.nodes))
    checking = graph.nodes[: _checks_end(graph)]
    status = set(checking[-1].args if checking else ())  # no copy of it would run after a failure
    before_checks = set(checking) - status
    for node in graph.outputs:
        root = _buffer_root(node, status)
        shared = root.op in ("input", "constant") or (root in before_checks and root.op != "full")
        if node in unfit or node in before_checks or shared:
            node = result.add("copy", [node], {}, node.location)
        unfit.add(node)
        result.outputs.append(node)
    for target, value in graph.updates.items():
        # An update that a check depends on works on a copy: the check may still refuse the call.
        if _buffer_root(value, before_checks) is not target:
            base, layout = value.as_view()
            if layout.is_contiguous and layout.covers(base.type.size):  # its own axes suit its broadcasts
                value = base
            value = result.add(
                "update", [target, value], {"layout": contiguous(value.type.shape)}, value.location
            )
        result.updates[target] = value
    return result


def _scalars_first(graph: Graph) -> list[Node]:
    """Hoist small values that depend on inputs alone, such as an optimizer's step size: they block fusion."""
    start = _checks_end(graph)
    ready = {*graph.inputs, *graph.nodes[:start]}
    early, late = graph.nodes[:start], []
    for node in graph.nodes[start:]:
        small = node.op in ("view", "full", "constant", "iota") or (
            node.is_elementwise
            and (estimate(node.type.size) <= 1024 or all(arg.op == "iota" for arg in node.args))
        )
        if small and ready.issuperset(node.args):
            ready.add(node)
            early.append(node)
        else:
            late.append(node)
    return early + late


class _Size(NamedTuple):
    """The size of the expression that a use of a node would inline."""

    ops: int = 0
    loads: int = 1
    wide_loads: int = 1  # those that are not broadcasts
    costly: int = 0


_LOAD = _Size()


class _Former:
    """Knows which values are stored, and makes the statements for each."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.stored = {*graph.outputs, *graph.updates.values()}
        if not target.has_64_bits:
            self.stored |= doubles_border(graph)
        self._most_loads = min(_MOST_LOADS, target.limits.buffers - _OTHER_BUFFERS)
        self.heirs = _heirs(graph)
        self._results, self._is_gpu = graph.results(), target.is_gpu
        uses = Counter(arg for node in graph.nodes for arg in node.args)
        for node in reversed(graph.nodes):
            if node.op == "view":
                uses[node.args[0]] += uses[node] - 1
            elif node.op in ("contract", "call"):
                self.stored.update(arg.as_view()[0] for arg in node.args)
            elif node.op == "gather":
                self.stored.add(node.args[0].as_view()[0])
            elif node.op in ("iterate", "halt", "callback"):
                self.stored.update(node.args)
            elif node.op == "update" and self.heirs.get(node.args[0]) is node:
                self.stored.add(node.args[0])
        repeated = {
            n.args[0]
            for n in graph.nodes
            if n.op == "view" and estimate(n.type.size) > estimate(n.args[0].type.size)
        }
        self._sizes: dict[Node, _Size] = {}
        for node in graph.nodes:
            if not self._inlines(node, uses[node], node in repeated):
                self.stored.add(node)
        self.stored.update(list(_summaries(graph, self.stored)))

    def _inlines(self, node: Node, uses: int, repeated: bool) -> bool:
        if node.kind == "generator":
            self._sizes[node] = _Size(0, node.primitive.cost, 0, node.primitive.cost)
            return True
        if node.op == "view":
            size, broadcast = self._size(node.args[0]), node.attrs["layout"].unexpand().size != node.type.size
            self._sizes[node] = size._replace(wide_loads=0) if broadcast else size
            return True
        operands = list(dict.fromkeys(node.args))
        size = self._total(operands)
        for largest in sorted(operands, key=self._size, reverse=True):
            if size.ops > _MOST_OPS or size.loads > self._most_loads:
                self.stored.add(largest)
                size = self._total(operands)
        if node.op == "gather" and self._gathers_many_rows(node):
            self._sizes[node] = size._replace(costly=size.costly + 1)
            return uses == 1 and not repeated
        if not node.is_elementwise:
            return False
        costly = size.costly + (node.primitive.cost >= COSTLY)
        size = self._sizes[node] = size._replace(ops=size.ops + 1, costly=costly)
        cheap = size.ops <= _CHEAP_OPS and not size.costly and size.wide_loads <= (0 if repeated else 1)
        return cheap or (uses == 1 and not repeated)

    def _gathers_many_rows(self, node: Node) -> bool:
        """Those are not worth storing. But a large table that is written meanwhile would need a copy."""
        (table, layout), count = node.args[0].as_view(), estimate(node.type.size)
        row = layout.splice(0, len(node.args) - 1, (), ()).axes[-1:]
        is_risky = table in self.heirs and estimate(table.type.size) > count
        fills_vectors = any(stride == 1 and estimate(size) >= _SHORTEST_ROW for size, stride in row)
        return count >= _MANY_GATHERED and fills_vectors and not (is_risky or self._is_gpu)

    def _size(self, node: Node) -> _Size:
        return _LOAD if node in self.stored else self._sizes.get(node, _LOAD)

    def _total(self, nodes: list[Node]) -> _Size:
        return _Size(*map(sum, zip(*map(self._size, nodes))))

    def statements(self, node: Node) -> list[Kernel]:
        whole = contiguous(node.type.shape)
        if node.kind == "buffer" or node.op == "result":
            return []
        if node.op in ("halt", "iterate"):
            return self._host(node)
        if node.op == "update":
            return self._update(node)
        if node.op in ("call", "callback"):
            return [self._call(node)]
        build = _Builder(self.stored)
        if node.is_reduction:
            shape = broadcast_shapes(*(arg.type.shape for arg in node.args))
            read = build.load if node.op == "contract" else build.read
            value = build.add(
                node.op, [read(arg, contiguous(arg.type.shape).expand(shape)) for arg in node.args], node
            )
            kind = "contract" if node.op == "contract" else "map"
            return [Kernel(shape, build.store(node, whole, value), node.attrs["axes"], kind)]
        if node.op == "gather":
            return [
                Kernel(whole.shape, build.store(node, whole, build.gather(node, node.args[0].type.shape)))
            ]
        value = build.read(node.args[0], whole) if node.op == "copy" else build.inline(node, whole)
        return [Kernel(whole.shape, build.store(node, whole, value))]

    def _call(self, node: Node) -> Kernel:
        """A call's operands stay views, and each result has a buffer."""
        build = _Builder(self.stored)
        call = build.add(
            node.op, [build.load(_unfilled(arg), contiguous(arg.type.shape)) for arg in node.args], node
        )
        for result in self._results[node].values():
            build.store(result, contiguous(result.type.shape), build.add("result", [call], result))
        return Kernel((), build.terms, kind="call")

    def _copy(self, source: Node, name: Node) -> Kernel:
        build, whole = _Builder(self.stored), contiguous(source.type.shape)
        return Kernel(whole.shape, build.store(name, whole, build.read(source, whole)))

    def _start(self, node: Node, base: Node) -> tuple[Node, list[Kernel]]:
        """The value whose buffer `node` takes over: its base, or a copy and the kernel that makes it."""
        if self.heirs.get(base) is node:
            return base, []
        start = Node("empty", (), {"type": base.type}, base.type, node.location)
        self.heirs[start] = node
        return start, [self._copy(base, start)] * (base.op != "empty")

    def _update(self, node: Node) -> list[Kernel]:
        base, value, *indices = node.args
        _, kernels = self._start(node, base)
        build = _Builder(self.stored)
        shape = indexed_shape(node.attrs["layout"].shape, [index.type.shape for index in indices])
        operands = [build.read(value, contiguous(value.type.shape).expand(shape)), *build.indices(indices)]
        terms = build.store(node, node.attrs["layout"], *operands)
        return [*kernels, Kernel(shape, terms, kind="indexed" if indices else "map")]

    def _host(self, node: Node) -> list[Kernel]:
        """A loop stores to what it carries. An operand that it is given twice is copied."""
        kernels, operands, stores = [], [], []
        for position, arg in enumerate(node.args):
            name, whole = arg, contiguous(arg.type.shape)
            if result := self._results[node].get(position):
                name, copying = self._start(result, arg)
                kernels += copying
            elif arg in node.args[:position]:
                name = Node("empty", (), {"type": arg.type}, arg.type, node.location)
                kernels.append(self._copy(arg, name))
            operands.append(Term("load", (), arg, name, whole))
            stores += [Term("store", operands[-1:], result, result, whole)] if result else []
        return [*kernels, Kernel((), [*operands, *stores, Term(node.op, operands, node)], kind="host")]


def _unfilled(operand: Node) -> Node:
    """A known number is a constant buffer, which no kernel has to fill."""
    if operand.op != "full" or operand.type.shape or isinstance(operand.attrs["value"], Symbolic):
        return operand
    value = np.array(operand.attrs["value"], operand.type.dtype.numpy)
    return Node("constant", (), {"value": value}, operand.type, operand.location)


def _would_be_spread(operand: Node, layout: Layout) -> bool:
    """Whether it is a broadcast that could be read in this layout only from a copy at its full size."""
    if operand.op != "view" or layout == contiguous(operand.type.shape):
        return False
    own = operand.attrs["layout"]
    return bool(own.unexpand().size != own.size) and compose(layout, own) is None


def _table_shape(gather: Node, layout: Layout) -> Shape | None:
    """In which to gather for a statement that reads the result in order, with the indices' axes first."""
    table, *indices = gather.args
    outer = broadcast_shapes(*(index.type.shape for index in indices))
    is_whole = layout.is_contiguous and layout.covers(gather.type.size)
    shape = (*table.type.shape[: len(indices)], *layout.shape[len(outer) :])
    fits = is_whole and layout.shape[: len(outer)] == outer and table.as_view()[1].reshape(shape)
    return shape if fits else None


def _summaries(graph: Graph, stored: set[Node]) -> Iterator[Node]:
    """Expressions that are the last use of several old values, as an activation's derivative is.

    Stored, one is fused with the kernel that made those values, and only it has to be kept until backward.
    """
    last_use = {arg.as_view()[0]: i for i, node in enumerate(graph.nodes) for arg in node.args}
    products, age = 0, dict[Node, int]()  # the count of contractions up to a value's newest source
    sources: dict[Node, set[Node]] = defaultdict(set)
    for position, node in enumerate(graph.nodes):
        products += node.op == "contract"
        newest = max([age.get(arg, 0) for arg in node.args], default=0)
        for arg in node.args if node.is_elementwise else ():
            is_old = arg not in stored and arg.is_elementwise and age[arg] + 2 < newest
            if (
                is_old
                and len(sources[arg]) > 1
                and all(last_use.get(x, position) < position for x in sources[arg])
            ):
                yield arg
        age[node] = newest if node.is_elementwise or node.op == "view" else products
        same_size = (arg for arg in node.args if estimate(arg.type.size) == estimate(node.type.size))
        sources[node] = {node} if node in stored else set().union(*(sources[arg] for arg in same_size))


def _heirs(graph: Graph) -> dict[Node, Node]:
    """The last update of a value takes over its buffer, unless that must end as an input's final contents."""
    heirs = {base: node for node in graph.nodes if (base := _base(node)) and base.args}
    for node in graph.updates.values():
        heirs.pop(node, None)
        while base := _base(node):
            heirs[base], node = node, base
    return heirs


class _Builder:
    """Collects the terms of one statement. A layout here says which element of a node each point reads."""

    def __init__(self, stored: set[Node]) -> None:
        self.stored = stored
        self.terms: list[Term] = []
        self._known: dict[tuple[Node, Layout], Term] = {}
        self._is_index = False  # those have only the statement's first axes, and gather nothing themselves

    def add(
        self,
        op: str,
        args: list[Term],
        origin: Node,
        source: Node | None = None,
        layout: Layout | None = None,
    ) -> Term:
        self.terms.append(Term(op, args, origin, source, layout))
        return self.terms[-1]

    def store(self, node: Node, layout: Layout, *operands: Term) -> list[Term]:
        self.add("store", list(operands), node, node, layout)
        return self.terms

    def load(self, node: Node, layout: Layout) -> Term:
        if (
            node.op == "view"
            and node not in self.stored
            and (composed := compose(layout, node.attrs["layout"]))
        ):
            node, layout = node.args[0], composed
        self.stored.add(node)
        return self.add("load", [], node, node, layout)

    def gather(self, node: Node, table_shape: Shape) -> Term:
        table = self.load(node.args[0], contiguous(table_shape))
        return self.add("gather", [table, *self.indices(node.args[1:])], node)

    def indices(self, nodes: tuple[Node, ...] | list[Node]) -> list[Term]:
        shape: Shape = broadcast_shapes(*(node.type.shape for node in nodes))
        was_index, self._is_index = self._is_index, True
        terms = [self.read(node, contiguous(node.type.shape).expand(shape)) for node in nodes]
        self._is_index = was_index
        return terms

    def read(self, node: Node, layout: Layout) -> Term:
        key = node, layout.canonical()
        if key not in self._known:
            stored = node.kind != "generator" and (node in self.stored or node.op == "input")
            self._known[key] = self.load(node, layout) if stored else self.inline(node, layout)
        return self._known[key]

    def inline(self, node: Node, layout: Layout) -> Term:
        if node.op == "full":
            return self.add("full", [], node, None, contiguous(()).expand(layout.shape))
        if node.op == "iota":
            return self.add("position", [], node, None, layout)
        if node.op == "view":
            composed = compose(layout, node.attrs["layout"])
            return self.read(node.args[0], composed) if composed else self.load(node, layout)
        if node.op == "gather":
            shape = None if self._is_index else _table_shape(node, layout)
            return self.gather(node, shape) if shape else self.load(node, layout)
        layouts = [compose(layout, contiguous(arg.type.shape).expand(node.type.shape)) for arg in node.args]
        if not all(layouts) or any(_would_be_spread(arg, layout) for arg in node.args):
            return self.load(node, layout)
        return self.add(
            node.op, [self.read(arg, at) for arg, at in zip(node.args, filter(None, layouts))], node
        )
