"""A call's arguments: tensors and floats for the graph, constants for the key, and objects to look into."""

import functools
import weakref
from collections import OrderedDict, UserDict
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from ..core import tree
from ..core.number import standing_for
from ..core.state import State
from ..core.tensor import Tensor, current_trace, tensor_for
from ..guards.holders import is_atom
from ..guards.origins import Origin, origin_of
from ..guards.reach import Argument
from ..guards.signature import signature
from ..ir.context import setting
from ..ir.eager.storage import Storage
from ..ir.eager.variable import Variable
from ..ir.errors import ArgumentTypeError, UnsupportedError
from ..ir.layout import Layout, contiguous
from ..ir.types import Type, float64
from ..ops.creation import as_tensor
from ..ops.exchange import array_of, is_foreign
from .arrays import ArrayArgument, ArrayRefusal

_FLOAT = Type((), float64)
_TENSORS, _KEYS = {Tensor}, {str, int}
_BUILT_IN = (tuple, list, dict, OrderedDict)


@functools.cache
def _positional(count: int) -> tree.Structure:
    return tree.flatten(((None,) * count, {}))[1]


def float_state(number: float) -> State:
    storage = Storage(np.array(number, np.float64), _FLOAT)
    storage.shared = True  # so that it is copied to a buffer that is there already
    return State(Variable(storage), contiguous(()))


class _Withheld:
    """In place of what another package's mapping keeps to itself, such as a tokenizer's notes on each word.

    That differs from batch to batch, and guarding it would cost a trace for each.
    """

    def _refuse(self, *args: Any) -> NoReturn:
        raise UnsupportedError(
            "a compiled function can read only the items of this mapping",
            help="take what else it needs outside, and pass that in",
        )

    __getattr__ = __getitem__ = __len__ = __iter__ = __eq__ = _refuse


class Arguments:
    """A trace gets copies of their containers. One whose id is in `shared` counts as an object instead."""

    __slots__ = (
        "_arrays",
        "_private",
        "_shared",
        "_structure",
        "containers",
        "given",
        "key",
        "leaves",
        "objects",
        "states",
    )

    def __init__(
        self, args: tuple[Any, ...], keywords: dict[str, Any], shared: set[int] | None = None
    ) -> None:
        self.given, self._shared = (args, keywords), shared or set()
        self.states: list[State] = []
        self.objects: list[Any] = []  # each once
        self.containers: dict[int, Any] = {}  # those that can change, by their ids
        self._arrays: set[int] = set()  # their places among the leaves
        self._private: set[int] = set()  # the ids of what is withheld
        if not keywords and _TENSORS.issuperset(map(type, args)):  # the usual call, and this is quicker
            self.leaves, self._structure = list(args), _positional(len(args))
        else:
            count = len(self._shared)
            self.leaves, self._structure = tree.flatten(self.given, self._is_object)
            if len(self._shared) > count:
                self.__init__(args, keywords, self._shared)  # type: ignore[misc]
                return
        kinds = [self._take(position, leaf) for position, leaf in enumerate(self.leaves)]
        repeats = len(self.states) > 1 and len(self.states) > len(set(self.states))
        self.key = (self._structure, repeats and tuple(map(self.states.index, self.states)), *kinds)

    def sharing(self, ids: set[int]) -> "Arguments":
        return Arguments(*self.given, self._shared | ids)

    def _is_object(self, container: Any) -> bool:
        if id(container) in self.containers:
            self._shared.add(id(container))
        if id(container) in self._shared or id(container) in self._private:
            return True
        if isinstance(container, UserDict) and origin_of(type(container)) is Origin.FOREIGN:
            self._private |= {
                id(x) for name, x in vars(container).items() if name[0] == "_" and not is_atom(x)
            }
        if isinstance(container, dict) and not _KEYS.issuperset(map(type, container)):
            return True
        if type(container) not in _BUILT_IN:
            self._object(type(container))
        elif type(container) is OrderedDict and vars(container):
            return True
        if not isinstance(container, tuple) and container is not self.given[1]:
            self.containers[id(container)] = container
        return False

    def _object(self, item: Any) -> int:
        for number, other in enumerate(self.objects):
            if other is item:
                return number
        self.objects.append(item)
        return len(self.objects) - 1

    def _take(self, position: int, leaf: Any) -> Hashable:
        if not isinstance(leaf, Tensor):
            if type(leaf) is float or isinstance(leaf, np.floating):
                self.states.append(float_state(float(leaf)))
                return f"a {type(leaf).__name__}"
            if is_atom(leaf):
                return repr(leaf)
            if id(leaf) in self._private:
                return "withheld"
            if not hasattr(type(leaf), "__dlpack__"):
                return "an object", self._object(leaf)
            leaf = self.leaves[position] = self._as_tensor(position, leaf)
        state = leaf._state
        state.tensor = weakref.ref(leaf)
        self.states.append(state)
        # Its attributes are part of the call, and so are its hooks, which a backward inside runs.
        hooks = len(state.leaf.hooks or ()) if state.leaf else 0
        kind: Any = type(leaf)
        kind = kind.__name__ if kind is Tensor or origin_of(kind) is Origin.LIBRARY else self._object(kind)
        extras = (self._object(leaf), hooks) if hooks or leaf.__dict__ else None
        return signature(state), kind, extras, position in self._arrays

    def _as_tensor(self, position: int, array: Any) -> Tensor:
        if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
            raise ArgumentTypeError(
                f"a compiled function cannot take a {type(array).__name__}, which is more than its elements",
                help="pass numpy.asarray() of it",
            )
        if not is_foreign(array):
            self._arrays.add(position)
        return as_tensor(array)

    def owners(self) -> Iterator[tuple[int | str, bool]]:
        """For each leaf, its argument's position or keyword, and whether it is all of that argument."""
        (_, _, args), (_, names, keywords) = self._structure[2]
        for key, structure in (*enumerate(args), *zip(names, keywords)):
            yield from [(key, structure is None)] * tree.count_leaves(structure)

    def roots(self) -> list[Argument]:
        """The objects, each with the parameter through which alone the function gets it, if there is one."""
        ways: dict[int, list[int | str | None]] = {id(item): [] for item in self.objects}
        for (key, is_whole), leaf in zip(self.owners(), self.leaves):
            ways.get(id(leaf), []).append(key if is_whole else None)
        is_plain = [len(ways[id(x)]) == 1 and not isinstance(x, type | Tensor) for x in self.objects]
        return [(ways[id(x)][0] if plain else None, x) for x, plain in zip(self.objects, is_plain)]

    def holders(self) -> list[Any]:
        """What the function may change in them: containers, and the attributes of dataclasses and tensors."""
        containers = self.containers.values()
        records = [x for x in containers if not isinstance(x, list | dict)]
        return [*containers, *map(vars, records), *(vars(x) for x in self.leaves if isinstance(x, Tensor))]

    def key_with(self, layouts: dict[int, Layout]) -> tuple[Any, ...]:
        """The key, if the tensors at these places among the leaves had other shapes and strides."""
        key: list[Any] = list(self.key)
        for position, layout in layouts.items():
            whole, *others = key[position - len(self.leaves)]
            key[position - len(self.leaves)] = whole.over(layout), *others
        return tuple(key)

    @property
    def has_arrays(self) -> bool:
        return bool(self._arrays)

    def for_tracing(self, refusals: list[ArrayRefusal] | None, as_constants: bool) -> tuple[Any, list[Any]]:
        """The arguments in new containers, and the holders among those.

        Floats become run-time numbers, unless `as_constants`. Arrays become tensors if `refusals` is None.
        """
        states, leaves = iter(self.states), list(self.leaves)
        for position, leaf in enumerate(self.leaves):
            if type(leaf) is float or isinstance(leaf, np.floating):
                number = current_trace().number(tensor_for(next(states)))
                leaves[position] = type(leaf)(number) if as_constants else standing_for(type(leaf), number)
            elif isinstance(leaf, Tensor):
                next(states)
                if refusals is not None and position in self._arrays:
                    with setting(graph=None, trace=None):
                        leaves[position] = ArrayArgument(leaf, array_of(leaf).copy(), refusals)
            elif id(leaf) in self._private:
                leaves[position] = _Withheld()
        copy = object.__new__(Arguments)
        copy.given, copy._shared = tree.unflatten(self._structure, leaves), set(self._shared)
        copy.objects, copy.containers, copy.leaves, copy._private = [], {}, self.leaves, set()
        tree.flatten(copy.given, copy._is_object)
        return copy.given, copy.holders()
