"""One run of a function on proxies: that of `compile`, of a loop's body, or of `vmap` and `checkpoint`.

A tensor from outside is left alone, and gets a proxy in the trace's graph. What the function does to the
proxy is done to the tensor afterwards.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir.context import Location, here
from ..ir.eager.history import Leaf, Step
from ..ir.eager.scope import Scope
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value
from ..ir.eager.variable import Variable
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.graph import Graph, Node, ancestors
from ..ir.interpreter import interpret
from ..ir.layout import Layout
from ..ir.sizes import Size
from ..ir.specialize import specialize
from ..ir.types import Array
from ..passes.autodiff.backward import Seeds, backpropagate, upstream
from ..passes.loops.trim import trim_loops
from .contents import Contents
from .number import Formula
from .state import State, is_read
from .tensor import Tensor, grad_of

_UNREAD: Any = object()  # a proxy's `.grad`, until the trace depends on it


@dataclass(eq=False)
class Capture:
    """A proxy, and what it was at first."""

    proxy: State
    variable: Variable
    layout: Layout
    step: Step | None
    head: Step | None
    is_cut: bool
    grad: Any = _UNREAD

    @property
    def has_moved(self) -> bool:
        return self.proxy.variable is not self.variable or self.proxy.layout != self.layout

    @property
    def has_new_grad(self) -> bool:
        return self.proxy.grad is not _UNREAD and self.proxy.grad is not self.grad


class Crossing(NamedTuple):
    """A backward that reached ends of the trace's history, and must go on outside."""

    gradients: dict[Step, Value]
    retain: bool
    create_graph: bool
    location: Location


class Sources(enum.Enum):
    """What a value may be computed from, if Python is to see it. A guard watches all but constants."""

    CONSTANTS = enum.auto()
    MASKS = enum.auto()  # also captured boolean tensors
    INPUTS = enum.auto()  # also the arguments, any captured tensor and the dynamic sizes


class NoValue(Exception):
    """Its text ends "needs a tensor's value, and this one"."""


class ValueNeeded(ProgramError):
    """The error when traced code converts a tensor to an array or a number. A `Function` catches it."""


class Trace(Scope, ABC):
    """One run of a function on proxies, and all that tensors and ops can ask of it."""

    parent: Trace | None

    def __init__(self, name: str, contents: Contents) -> None:
        Scope.__init__(self, name, contents.source)
        self.contents = contents
        self.proxies: dict[State, State] = {}
        self.provided: dict[State, State] = {}  # in a backward, the proxies of its forward's traced tensors
        self.captures: dict[State, Capture] = {}  # by proxy
        self.originals: dict[State, State] = {}  # by proxy
        self.leaves: set[Step] = set()  # the ends at which a backward stops, and sets `.grad` inside
        self.inherited: set[Any] = set()  # the hooks that those have outside
        self.crossings: list[Crossing] = []
        self.finishers: dict[Any, Location] = {}  # see `engine.Finisher`
        self.prints: list[Any] = []
        self.handed: Any = None  # of the outermost trace: see `guards.handed`
        self._examples: dict[Node, Array] = {}

    def outermost(self) -> Trace:
        return self.parent.outermost() if self.parent else self

    def proxy(self, state: State) -> State:
        if state.variable.storage.graph is self.graph:
            return state
        if state in self.provided:
            return self.provided[state]
        if state not in self.proxies:
            with self.outside():
                outer = self.parent.proxy(state) if self.parent else state
                outer.variable.storage.require_usable()
                outer.uncut_history()
            self.proxies[state] = self.proxies[outer] = self.proxies.get(outer) or self._new_proxy(outer)
        return self.proxies[state]

    @abstractmethod
    def _new_proxy(self, outer: State) -> State:
        """Give it memory and a history, and `_capture` it."""

    def _capture(self, outer: State, proxy: State, can_set_grad: bool = True) -> Capture:
        step, variable = proxy.step, proxy.variable
        proxy.cut, proxy.grad, proxy.is_complex = list(outer.cut), _UNREAD, outer.is_complex
        proxy.leaf = step if isinstance(step, Leaf) else None
        if self.parent and outer.leaf in self.parent.outer_steps and outer.leaf not in self.parent.leaves:
            can_set_grad = False  # nor can the trace around this one
        if can_set_grad and proxy.leaf and outer.leaf and outer.step is outer.leaf:
            proxy.leaf.hooks = list(outer.leaf.hooks or ())
            self.inherited.update(proxy.leaf.hooks)
            self.leaves.add(proxy.leaf)
        self.originals[proxy] = outer
        self.captures[proxy] = Capture(proxy, variable, proxy.layout, step, variable.head, bool(outer.cut))
        return self.captures[proxy]

    def take_hooks(self, end: Step) -> list[Any]:
        """Clear an end's hooks, which a later backward finds outside. Returns those added inside."""
        hooks, end.hooks = end.hooks or [], None
        return [hook for hook in hooks if hook not in self.inherited]

    def reading_grad(self, proxy: State) -> None:
        if proxy.grad is _UNREAD:
            with self.outside():
                proxy.grad = self.captures[proxy].grad = self._outer_grad(proxy)

    def _outer_grad(self, proxy: State) -> Tensor | None:
        return grad_of(self.originals[proxy])

    def consulting_grad(self, state: State) -> None:
        """The user's code reads or sets a `.grad`, so no part of that gradient may still be on its way."""
        for finisher, backward in self.finishers.items():
            if state.leaf and finisher in (state.leaf.hooks or ()):
                raise ProgramError(
                    f"this gradient is averaged over the ranks only after the {self.name} has run",
                    (backward, "computed here"),
                    (here(), "needed here"),
                    help="make two functions: one that ends with backward(), and one with the update",
                )
        if state in self.captures and (end := self.captures[state].step):
            self.require_apart([end], self.crossed())
        if self.parent and state in self.originals:
            self.parent.consulting_grad(self.originals[state])

    def crossed(self) -> list[Step]:
        return [end for crossing in self.crossings for end in crossing.gradients]

    def propagate(
        self, seeds: Seeds, targets: Sequence[Step] | None, retain: bool, create_graph: bool
    ) -> dict[Step, Value]:
        """Without targets, the gradients that someone can read."""
        if targets is not None:
            if any(map(self.has_hooks_outside, targets)):
                raise UnsupportedError(
                    f"this gradient is taken inside a {self.name}, and would pass by a hook outside it",
                    help="register the hook inside",
                )
            self.require_apart(targets, [step for step, _ in seeds])
            return backpropagate(seeds, set(targets), retain=retain, create_graph=create_graph)
        onward = self.outer_steps.keys() - self.leaves
        gradients = backpropagate(
            seeds, None, lambda step: step in onward or is_read(step), retain, create_graph
        )
        if arrived := {end: gradients[end] for end in self.outer_steps if end in onward and end in gradients}:
            self.crossings.append(Crossing(arrived, retain, create_graph, here()))
        return gradients

    def require_apart(self, targets: Collection[Step], roots: Sequence[Step]) -> None:
        """Refuse if a part of the targets' gradients would come from the roots by way of ops outside."""
        if roots and (ends := [step for step in targets if step in self.outer_steps]):
            self._require_apart(ends, [step for step in upstream(roots) if step in self.outer_steps])

    @abstractmethod
    def _require_apart(self, targets: Sequence[Step], reached: Sequence[Step]) -> None:
        """Both are ends."""

    @abstractmethod
    def has_hooks_outside(self, step: Step) -> bool:
        """Whether it is an end whose hooks do not run inside."""

    @abstractmethod
    def is_same_history(self, first: Step, second: Step) -> bool:
        """Whether two ends stand for one step."""

    @abstractmethod
    def is_excerpt(self, storage: Storage) -> bool:
        """Whether this stands for only a part of a storage outside."""

    @abstractmethod
    def evaluate(self, value: Value, sources: Sources) -> Array:
        """What it holds in this call, and in any that the trace is used for. Otherwise raises `NoValue`."""

    def examples(self, values: Sequence[Value]) -> list[Array]:
        """What they hold in this call: in the first iteration of each loop, and for the first example."""
        outputs, known = [self.contents.current(x.data) for x in values], self._examples
        whole, live = self.contents.result, ancestors(outputs, known.__contains__)
        known |= {x: self._example(i) for i, x in enumerate(whole.inputs) if x in live and x not in known}
        starts, nodes = list(live & known.keys()), [x for x in whole.nodes if x in live and x not in known]
        graph = trim_loops.run(specialize(Graph(starts, nodes, outputs), self.example_sizes()))
        known.update(zip(outputs, interpret(graph, *map(known.__getitem__, starts))))
        return [known[node] for node in outputs]

    def note_examples(self, values: Sequence[Value], arrays: Sequence[Array]) -> None:
        self._examples.update(zip((self.contents.current(x.data) for x in values), arrays))

    @abstractmethod
    def _example(self, input: int) -> Array:
        """That of one of the graph's inputs."""

    def example_sizes(self) -> Mapping[str, int]:
        return self.parent.example_sizes() if self.parent else {}

    def position(self, value: Value) -> Size | None:
        """What a 0-d integer holds, if that follows from the indices of loops."""
        return None

    def is_dynamic(self, state: State) -> bool:
        """Whether a tensor from outside has other sizes in each call."""
        return False

    # Only a compiled function knows of its calls and of Python's objects, so a body passes these on.

    def assume(self, formula: Formula, key: Hashable = None) -> Any:
        """The formula's value now. The trace holds for calls in which it is the same. `key` spots repeats."""
        assert self.parent
        return self.parent.assume(formula, key)

    def expect(self, formula: Formula) -> bool:
        """`assume` that Python raises no exception. An exported module has none, and just computes."""
        assert self.parent
        return self.parent.expect(formula)

    def assume_identity(self, state: State) -> None:
        """The trace holds only for this very tensor, even if it is an argument."""
        if self.parent:
            self.parent.assume_identity(state)

    def number(self, tensor: Tensor) -> Any:
        """The Python number that a 0-d tensor stands for."""
        with self.outside():
            return self.parent.number(tensor) if self.parent else tensor.item()

    def outlasts(self, array: Any) -> bool:
        """Whether the array's memory is there after the trace."""
        return self.parent is None or self.parent.outlasts(array)

    def is_log(self, item: Any) -> bool:
        """Whether the whole function does nothing with this list but append to it."""
        return bool(self.parent and self.parent.is_log(item))
