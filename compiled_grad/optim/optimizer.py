"""The base class of optimizers."""

import copy
import functools
import inspect
import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from ..autograd.hooks import RemovableHandle
from ..autograd.modes import enable_grad, no_grad
from ..core import tree
from ..core.options import refuse
from ..core.tensor import Tensor, any_state, paired
from ..ir.context import context, here
from ..ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError, render
from ..ir.types import Type, no_complex
from ..nn.hooks import HookHolder
from ..nn.parameter import clear_gradient, is_lazy
from ..ops.creation import tensor
from ..ops.exchange import is_foreign
from ..ops.pairs import as_real
from .counts import advance, lies_in, new_count, pack
from .group import ParamGroup, complete, is_live, options_of

F = TypeVar("F", bound=Callable[..., Any])

_warned = weakref.WeakSet[Any]()  # not an attribute, since a trace watches those for changes
# Off in a state_dict that is older than they are.
_SWITCHES = ("amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov")


def _with_hooks(step: F) -> F:
    @functools.wraps(step)
    def hooked(self: "Optimizer", *args: Any, **keywords: Any) -> Any:
        if not self._hooks or type(self).step is not hooked:  # a subclass's has run them
            return step(self, *args, **keywords)
        args = self, *args
        for hook in self._hooks_for("before step"):
            args, keywords = hook.function(self, args, keywords) or (args, keywords)
        result = step(*args, **keywords)
        for hook in self._hooks_for("after step"):
            hook.function(self, args, keywords)
        return result

    return cast(F, hooked)


class Optimizer(HookHolder):
    """A subclass defines `step`, as in PyTorch, or else `_initial_state` and `_update`."""

    _saves_step = False  # whether PyTorch's state for a parameter holds its count of updates
    _is_elementwise = True
    _ahead: frozenset[Tensor] = frozenset()  # the parameters whose state was made for a compiled step

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if getattr(cls.step, "__code__", None) is not Optimizer.step.__code__:  # or it has them
            cls.step = _with_hooks(cls.step)  # type: ignore[method-assign]

    def __init__(
        self,
        params: Iterable[Any],
        defaults: dict[str, Any],
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        """`foreach`, `fused` and `capturable` choose among PyTorch's kernels, and change nothing here."""
        refuse(differentiable=differentiable)
        if isinstance(params, Tensor | set) or not isinstance(params, Iterable):
            raise ArgumentTypeError(
                f"an optimizer takes a list of tensors or of dicts, not a {type(params).__name__}",
                help="pass model.parameters()",
            )
        params = list(params)
        if not params:
            raise ArgumentError("optimizer got an empty parameter list")
        self.defaults = defaults
        self.state: dict[Any, Any] = defaultdict(dict)
        self.param_groups: list[ParamGroup] = []
        self._hidden: dict[Tensor, dict[str, Any]] = {}  # holds each "step" that `state` does not
        self._vectors: dict[int, Tensor | None] = {}  # by group: see `counts`
        for group in params if isinstance(params[0], dict) else [{"params": params}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with options of their own, as a dict with the key "params"."""
        if not isinstance(param_group, dict):
            raise ArgumentTypeError(f"a parameter group is a dict, not a {type(param_group).__name__}")
        complete(param_group, self.defaults, self._params())
        self.param_groups.append(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `.grad` to None, or fill it with zeros."""
        for param in self._params():
            clear_gradient(param, set_to_none)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(optimizer, args, kwargs)` runs before each step, and may return other `args` and `kwargs`."""
        return self._add_hook("before step", hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(optimizer, args, kwargs)` runs after each step."""
        return self._add_hook("after step", hook)

    def register_state_dict_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """`hook(optimizer)` runs before `state_dict`."""
        return self._add_hook("before saving", hook, prepend)

    def register_state_dict_post_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """`hook(optimizer, state_dict)` may edit the dict, or return another."""
        return self._add_hook("after saving", hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """`hook(optimizer, state_dict)` may edit the dict, or return another."""
        return self._add_hook("before loading", hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """`hook(optimizer)` runs after `load_state_dict`."""
        return self._add_hook("after loading", hook, prepend)

    def _through_hooks(self, when: str, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in self._hooks_for(when):
            state_dict = hook.function(self, state_dict) or state_dict
        return state_dict

    @_with_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. A `closure` is called first, for its loss."""
        with enable_grad():
            loss = closure and closure()
        graded = {param for param in self._params() if param.grad is not None}
        self._warn_of_missing_gradients(graded)
        with no_grad():
            options = [options_of(group, self.defaults) for group in self.param_groups]
            self._prepare(graded.__contains__)
            for number, group in enumerate(self.param_groups):
                self._step_group(group["params"], graded, options[number], self._vectors.get(number))
        return loss

    def _step_group(
        self, params: list[Tensor], graded: set[Tensor], options: ParamGroup, vector: Tensor | None
    ) -> None:
        counts = [self._count(param) if param in graded else None for param in params]
        if any(reached := [count is not None for count in counts]):
            vectors = self._coefficients(options, advance(counts, vector))
            rows = zip(params, *(x if context.graph else x.tolist() for x in vectors))
            for param, *coefficients in itertools.compress(rows, reached):
                state = self.state.get(param, {})
                if param._state.is_complex:
                    param, state = self._as_pairs(param, state)
                self._update(param, state, options, *coefficients)

    def _as_pairs(self, param: Tensor, state: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """As in PyTorch, the two parts of a complex number are updated as two parameters."""
        if not self._is_elementwise:
            raise no_complex(type(self).__name__)
        pairs = as_real(param.detach())
        pairs.grad = as_real(cast(Tensor, param.grad).detach())
        return pairs, {name: as_real(x) if isinstance(x, Tensor) else x for name, x in state.items()}

    def _initial_state(self, param: Tensor, group: ParamGroup) -> Iterable[str]:
        """The names of the tensors that `_update` keeps."""
        return ()

    def _state_type(self, param: Tensor, name: str) -> Type:
        return any_state(param).tensor_type

    def _initial_value(self, name: str) -> Any:
        return 0

    def _coefficients(self, group: ParamGroup, steps: Tensor) -> list[Tensor]:
        """Vectors that depend on each parameter's count of updates, this one included."""
        return [steps]

    def _update(self, param: Tensor, state: dict[str, Any], group: ParamGroup, *coefficients: Any) -> None:
        """Change one parameter in place, given its element of each coefficient: a number, if uncompiled."""
        raise UnsupportedError(f"{type(self).__name__} has no step method")

    def _count(self, param: Tensor) -> Tensor | None:
        count = (self.state if self._saves_step else self._hidden).get(param, {}).get("step")
        return count if isinstance(count, Tensor) else None

    def _prepare(self, wanted: Callable[[Tensor], bool]) -> None:
        """Take the groups and the state as the caller left them, and add what these parameters lack."""
        for number, group in enumerate(self.param_groups):
            for param in filter(wanted, group["params"]):
                if not context.graph and self._is_outdated(param, group):
                    del self.state[param]
                self._make_state(param, group)
            if not context.graph:
                self._vectors[number] = pack(
                    list(map(self._count, group["params"])), self._vectors.get(number)
                )
        for param in self._hidden.keys() - set(self._params()):
            del self._hidden[param]

    def _make_state(self, param: Tensor, group: ParamGroup) -> None:
        counter = self.state[param] if self._saves_step else self._hidden.setdefault(param, {})
        if not isinstance(count := counter.get("step", 0), Tensor):
            counter["step"] = new_count(count)
        for name in self._initial_state(param, group):
            if self.state[param].get(name) is None:
                type = self._state_type(param, name)
                stored = param.new_full(type.stored.shape, self._initial_value(name), dtype=type.dtype.part)
                self.state[param][name] = paired(stored, type.dtype.is_complex)

    def _made_ahead(self, param: Any) -> list[Any]:
        """A parameter's state, the count aside, if it was made for a compiled step and is still unused."""
        if param not in self._ahead or (count := self._count(param)) is None or count.item():
            return []
        entries = {name: entry for name, entry in self.state.get(param, {}).items() if name != "step"}
        is_untouched = all(
            isinstance(x, Tensor) and as_real(x).eq(self._initial_value(name)).all()
            for name, x in entries.items()
        )
        return list(entries.values()) if is_untouched else []

    def _is_outdated(self, param: Tensor, group: ParamGroup) -> bool:
        """Whether state was made ahead for other options, or before the parameter was converted."""
        if param not in self._ahead:
            return False
        found = [
            x for name, x in self.state.get(param, {}).items() if name != "step" and isinstance(x, Tensor)
        ]
        needed = [
            (self._state_type(param, x), any_state(param).device) for x in self._initial_state(param, group)
        ]
        return list(map(_kind, found)) != needed and bool(self._made_ahead(param))

    def __before_trace__(self) -> None:
        """Make the state outside the graph, so that the first step is like the rest."""
        if _reaches_our_step(type(self)):
            lacking = [param for param in self._params() if not self.state.get(param)]
            self._prepare(lambda param: param.requires_grad and not is_lazy(param))
            if made := {param for param in lacking if self.state.get(param)}:
                self._ahead = self._ahead.intersection(self._params()) | made

    def __live_entries__(self) -> Iterable[tuple[ParamGroup, str]]:
        """The options that a compiled step reads at run time."""
        groups = self.param_groups
        return [(group, name) for group in groups for name, value in group.items() if is_live(name, value)]

    def state_dict(self) -> dict[str, Any]:
        """In PyTorch's layout, where a parameter is its position. The tensors are not copied."""
        for hook in self._hooks_for("before saving"):
            hook.function(self)
        positions = {param: position for position, param in enumerate(self._params())}
        state = {
            positions.get(key, key): entry
            for key, entry in self.state.items()
            if not isinstance(key, Tensor) or (key in positions and not self._made_ahead(key))
        }
        groups = [{**group, "params": [positions[x] for x in group["params"]]} for group in self.param_groups]
        return self._through_hooks("after saving", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Put copies in place of the groups and the state, or list every mismatch and load nothing."""
        state_dict = self._through_hooks("before loading", dict(state_dict))
        groups, saved, old = state_dict["param_groups"], state_dict["state"], self.param_groups
        given, needed = ([len(group["params"]) for group in side] for side in (groups, old))
        if given != needed:
            raise ArgumentError(
                f"the state_dict has groups of {given} parameters, and the optimizer {needed}"
            )
        if faults := list(self._mismatches(groups, saved)):
            raise ArgumentError(
                "\n  ".join([f"this state_dict does not fit this {type(self).__name__}:", *faults])
            )
        params = dict(zip((position for group in groups for position in group["params"]), self._params()))
        state = defaultdict[Any, Any](dict)
        for key, entry in saved.items():
            state[params.get(key, key)] = (
                self._entry_for(params[key], entry) if key in params else _copied(entry)
            )
        groups = [{**_copied(dict(new)), "params": group["params"]} for group, new in zip(old, groups)]
        self.__setstate__({"state": state, "param_groups": groups})
        for group, new in zip(old, groups):
            new.update({x: group[x] for x in (*self.defaults, "param_names") if x in group and x not in new})
        for hook in self._hooks_for("after loading"):
            hook.function(self)

    def _entry_for(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        entry = {name: _copied(value, None if name == "step" else param) for name, value in saved.items()}
        if self._saves_step and "step" in entry:
            entry["step"] = new_count(entry["step"])
        return entry

    def __setstate__(self, state: dict[str, Any]) -> None:
        """After unpickling and, as in PyTorch, after `load_state_dict`."""
        vars(self).update({"_hidden": {}, "_vectors": {}, "_ahead": frozenset(), **state})
        for group in self.param_groups:
            group.update({name: False for name in _SWITCHES if name in self.defaults and name not in group})
        # The first release pickled the counts apart from the state.
        for params, counts in zip(vars(self).pop("_counted", ()), vars(self).pop("_steps", ())):
            for param, count in zip(params, counts.tolist()):
                if self._saves_step and self.state.get(param):
                    self.state[param] = {"step": new_count(count)} | self.state[param]

    def _mismatches(self, groups: list[dict[str, Any]], saved: dict[int, dict[str, Any]]) -> Iterator[str]:
        for group, new in zip(self.param_groups, groups):
            refuse(differentiable=new.get("differentiable"))
            settings = {**group, **dict.fromkeys(_SWITCHES, False), **new}
            for param, position in zip(group["params"], new["params"]):
                if not (entry := saved.get(position)):
                    continue
                if self._saves_step and "step" not in entry:
                    yield f"step is missing for parameter {position}"
                for name in self._initial_state(param, settings):
                    needed = self._state_type(param, name).shape
                    if name not in entry:
                        yield f"{name} is missing for parameter {position}"
                    elif (shape := tuple(getattr(entry[name], "shape", needed))) != needed:
                        yield f"{name} is of shape {shape} for parameter {position}, not {needed}"

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for position, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {position}")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
        return "\n".join([*lines, ")"])

    def _warn_of_missing_gradients(self, graded: set[Tensor]) -> None:
        if self in _warned:
            return
        if missing := [any_state(x) for x in self._params() if x not in graded and x.requires_grad]:
            _warned.add(self)
            count = sum(param.requires_grad for param in self._params())
            message = f"{len(missing)} of {count} trainable parameters got no gradient, and are not updated"
            places = [
                (state.ensure_leaf().location, f"this {state.tensor_type} has none") for state in missing[:3]
            ]
            text = render(
                message, places, "compiled_grad.why_no_grad(loss, param) shows where the path is cut"
            )
            warnings.warn_explicit(text, UserWarning, *here())


def _reaches_our_step(kind: Any) -> bool:
    """A `step` that calls no other makes its own state, and must find none made ahead."""
    steps = (
        vars(base)["step"] for base in kind.__mro__[: kind.__mro__.index(Optimizer)] if "step" in vars(base)
    )
    codes = (getattr(inspect.unwrap(step), "__code__", None) for step in steps)
    return kind._update is not Optimizer._update and all(code and "step" in code.co_names for code in codes)


def _kind(tensor: Tensor) -> Any:
    return any_state(tensor).tensor_type, any_state(tensor).device


def step_counts(optimizer: Optimizer) -> list[Tensor | None]:
    """For each group, the vector that holds its counts of updates, if there is one."""
    return [optimizer._vectors.get(number) for number in range(len(optimizer.param_groups))]


def written_tensors(optimizer: Optimizer) -> list[Tensor]:
    """Everything that a step may change."""
    optimizer.__before_trace__()
    params, vectors = optimizer._params(), [x for x in step_counts(optimizer) if x is not None]
    options = [group.get(name) for group in optimizer.param_groups for name in optimizer.defaults]
    leaves = tree.flatten([list(optimizer.state.values()), list(map(optimizer._count, params)), options])[0]
    tensors = dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Tensor))
    apart = [x for x in tensors if not any(lies_in(x, vector) for vector in vectors)]
    return [param for param in params if param.grad is not None] + apart + vectors


def descent_gradient(param: Tensor, group: ParamGroup, weight_decay: float) -> Tensor:
    """The gradient of what is minimized: the loss or its negation, and a penalty on the weights."""
    grad: Any = param.grad
    signed: Tensor = -grad if group["maximize"] else grad
    return signed + weight_decay * param if weight_decay else signed


def decayed_gradient(param: Tensor, group: ParamGroup) -> Tensor:
    """`descent_gradient`. A decoupled weight decay shrinks the parameter instead."""
    decay, is_decoupled = group["weight_decay"], group["decoupled_weight_decay"]
    if decay and is_decoupled:
        param.mul_(1 - group["lr"] * decay)
    return descent_gradient(param, group, 0 if is_decoupled else decay)


def _copied(value: Any, like: Tensor | None = None) -> Any:
    """With our tensors in place of arrays, on the device of `like` and, if floating, in its dtype."""

    def copied(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor | np.ndarray) or is_foreign(leaf)):
            return copy.deepcopy(leaf)
        result = tensor(leaf)
        if like is None:
            return result
        is_like = result.is_complex() if like.is_complex() else result.dtype.is_floating_point
        return result.to(like if is_like else like.device)

    leaves, structure = tree.flatten(value)
    return tree.unflatten(structure, map(copied, leaves))
