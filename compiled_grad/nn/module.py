"""The base class of models."""

from __future__ import annotations

import builtins
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeVar

from ..autograd.modes import no_grad
from ..core.names import unknown_name
from ..core.tensor import Tensor
from ..ir import types
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError, UnsupportedError
from ..ops.creation import as_tensor, zeros
from ..ops.formats import CHANNELS_LAST_RANKS
from .hooks import Hooked
from .parameter import Buffer, Parameter, clear_gradient

T = TypeVar("T")


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` left out."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Hooked):
    """Its parameters, buffers and submodules are ordinary attributes."""

    training = True
    _buffer_names: tuple[str, ...] = ()
    _unsaved_names: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        raise unknown_name(type(self).__name__, name, dir(self), like="a module")

    def __parts__(self) -> list[str]:
        """The attributes that this library reads without naming them, so that a compiled call guards them."""
        members = (name for name, item in vars(self).items() if isinstance(item, Module | Parameter))
        return [*members, *self._buffer_names, "_buffer_names", "_unsaved_names", "_hooks", "training"]

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name, self)
        if isinstance(old, Parameter) and not isinstance(value, Parameter | None):
            raise ArgumentTypeError(
                f"cannot assign a {type(value).__name__} to the parameter {name!r}",
                help="wrap it in nn.Parameter, or copy_() it into the parameter under no_grad",
            )
        if name in self._buffer_names and not isinstance(value, Tensor | Module | None):
            raise ArgumentTypeError(f"cannot assign a {type(value).__name__} to the buffer {name!r}")
        if old is None and isinstance(value, Parameter | Module):
            del vars(self)[name]  # it is listed from now, not from when its placeholder was set
        if isinstance(value, Buffer):
            self._mark(name, True, value.persistent)
        elif name in self._buffer_names and isinstance(value, Parameter | Module):
            self._mark(name, False)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name in self._buffer_names:
            self._mark(name, False)

    def _mark(self, name: str, is_buffer: bool, persistent: bool = True) -> None:
        def with_name(names: tuple[str, ...], included: bool) -> tuple[str, ...]:
            others = tuple(other for other in names if other != name)
            return (*others, name) if included else others

        self._buffer_names = with_name(self._buffer_names, is_buffer)
        self._unsaved_names = with_name(self._unsaved_names, not persistent)

    def _register(self, name: str, member: Any, kind: builtins.type) -> None:
        if not name or "." in name or hasattr(type(self), name):
            raise ArgumentError(
                f"{name!r} cannot be the name of a {kind.__name__} in a {type(self).__name__}"
            )
        if member is not None and not isinstance(member, kind):
            raise ArgumentTypeError(
                f"{name!r} must be a {kind.__name__} or None, not a {type(member).__name__}"
            )
        setattr(self, name, member)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Set a tensor that moves with the module, and if `persistent`, is saved with it."""
        self._register(name, tensor, Tensor)
        self._mark(name, True, persistent)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Set a parameter, or None, under a name that is computed."""
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """Set a submodule under a name that is computed."""
        self._register(name, module, Module)

    register_module = add_module

    def _own(self, wanted: Callable[[str, Any], bool]) -> Mapping[str, Any]:
        return MappingProxyType({name: item for name, item in vars(self).items() if wanted(name, item)})

    @property
    def _modules(self) -> Mapping[str, Module]:
        return self._own(lambda _, item: isinstance(item, Module))

    @property
    def _parameters(self) -> Mapping[str, Parameter]:
        return self._own(lambda name, item: isinstance(item, Parameter) and name not in self._buffer_names)

    @property
    def _buffers(self) -> Mapping[str, Tensor]:
        return self._own(lambda name, item: name in self._buffer_names and item is not None)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct submodules, each with its name."""
        return _distinct(iter(self._modules.items()))

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all that it holds, each with its dotted path."""
        seen, stack = set(), [(prefix, self)]
        while stack:
            path, module = stack.pop()
            if not (remove_duplicate and id(module) in seen):
                seen.add(id(module))
                yield path, module
                stack += reversed([(_join(path, name), child) for name, child in module._modules.items()])

    def _named_tensors(
        self, own: Callable[[Module], Mapping[str, Any]], prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        modules = self.named_modules(prefix=prefix, remove_duplicate=remove_duplicate)
        modules = modules if recurse else iter([(prefix, self)])
        named = ((_join(path, name), item) for path, module in modules for name, item in own(module).items())
        return _distinct(named) if remove_duplicate else named

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, each with its dotted path."""
        return self._named_tensors(lambda module: module._parameters, prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, each with its dotted path."""
        return self._named_tensors(lambda module: module._buffers, prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """The direct submodules, each once."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all that it holds, each once."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, in the order in which they were set. A tied one comes once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The tensors that are state, but no parameters."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path."""
        return _look_up(target, dict(self.named_modules(remove_duplicate=False)))

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return _look_up(target, dict(self.named_parameters(remove_duplicate=False)))

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        return _look_up(target, dict(self.named_buffers(remove_duplicate=False)))

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module in this one, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training` in every module in this one. Dropout and batch norm read it."""
        if not isinstance(mode, bool):
            raise ArgumentError(f"the training mode must be True or False, not a {type(mode).__name__}")
        if mode != self.training:
            self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `.grad` to None, or fill it with zeros."""
        for parameter in self.parameters():
            clear_gradient(parameter, set_to_none)

    def to(self, *where: Any, memory_format: Any = None, **keywords: Any) -> Self:
        """Each tensor stays the same object, so ties hold and an optimizer still finds it."""
        if not zeros(0).to(*where, **keywords).dtype.is_floating_point:
            raise ArgumentTypeError("a module can be converted only to a floating-point dtype")
        for tensor in (*self.parameters(), *self.buffers()):
            if tensor.dtype.is_floating_point:
                fits = CHANNELS_LAST_RANKS.get(memory_format, tensor.ndim) == tensor.ndim
                data = tensor.data.to(*where, memory_format=memory_format if fits else None, **keywords)
            else:  # it moves, and keeps its dtype
                data = tensor.to(zeros(0, device=tensor.device).to(*where, **keywords).device)
            _replace_data(tensor, data)
        return self

    def cpu(self) -> Self:
        """Move the parameters and buffers to the CPU."""
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        """Move the parameters and buffers to the GPU."""
        return self.to("cuda" if device is None else device)

    def type(self, dst_type: Any) -> Self:
        """Convert the floating-point parameters and buffers to a dtype, or to that of a tensor type."""
        return self.to(zeros(0).type(dst_type).dtype)

    def half(self) -> Self:
        """Convert the floating-point parameters and buffers to float16."""
        return self.to(types.float16)

    def bfloat16(self) -> Self:
        """Convert the floating-point parameters and buffers to bfloat16."""
        return self.to(types.bfloat16)

    def float(self) -> Self:
        """Convert the floating-point parameters and buffers to float32."""
        return self.to(types.float32)

    def double(self) -> Self:
        """Convert the floating-point parameters and buffers to float64."""
        return self.to(types.float64)

    def state_dict(
        self, *, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers, not copied. A tied one appears under each of its names."""
        self._refuse_overrides("get_extra_state", "_save_to_state_dict")
        state = OrderedDict() if destination is None else destination
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            if name not in self._unsaved_names:
                state[prefix + name] = tensor if keep_vars else tensor.detach()
        for name, child in self._modules.items():
            child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Load everything, or list every mismatch and load nothing."""
        if not isinstance(state_dict, Mapping):
            raise ArgumentTypeError(f"a state_dict must be a mapping, not a {type(state_dict).__name__}")
        for module in self.modules():
            module._refuse_overrides("_load_from_state_dict")
        own = Module.state_dict(self, keep_vars=True)
        given = {name: _as_source(name, item) for name, item in state_dict.items() if name in own}
        # Checkpoints from before batch norm counted its batches are still common.
        missing = [name for name in own if name not in given and not name.endswith("num_batches_tracked")]
        unexpected = [name for name in state_dict if name not in own]
        faults = [
            f"size mismatch for {name}: {tuple(source.shape)} is given, and {tuple(own[name].shape)} needed"
            for name, source in given.items()
            if source.shape != own[name].shape
        ]
        if strict:
            faults += [f"Missing key: {name}" for name in missing]
            faults += [f"Unexpected key: {name}" for name in unexpected]
        if faults:
            raise ProgramError(
                "\n  ".join([f"this state_dict does not fit a {type(self).__name__}:", *faults])
            )
        with no_grad():
            # Copied first, because a source may share memory with another of our tensors.
            sources = given if assign else {name: source.clone() for name, source in given.items()}
            for name, source in sources.items():
                if assign:
                    _replace_data(own[name], source)
                else:
                    own[name].copy_(source)
        return IncompatibleKeys(missing, unexpected)

    def _refuse_overrides(self, *names: str) -> None:
        """PyTorch would call these methods, and a model that defines one counts on that."""
        for name in names:
            if hasattr(type(self), name):
                raise UnsupportedError(
                    f"{type(self).__name__} defines {name}, which is not supported",
                    help="keep the state in buffers, and edit the dict before loading it",
                )

    def extra_repr(self) -> str:
        """The options that `repr` shows after the class's name."""
        return ""

    def _child_reprs(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines() + self._child_reprs()
        if len(lines) < 2 and not self._modules:
            return f"{type(self).__name__}({''.join(lines)})"
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


def _replace_data(tensor: Tensor, data: Tensor) -> None:
    gradient = tensor.grad
    tensor.data = data
    if gradient is not None:
        tensor.grad = gradient.to(data)


def _as_source(name: str, item: Any) -> Tensor:
    if not hasattr(item, "shape"):
        raise ProgramError(f"{name} must be a tensor or an array, not a {type(item).__name__}")
    return as_tensor(item)


def _distinct(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item


def _look_up(path: str, members: dict[str, T]) -> T:
    if path not in members:
        raise unknown_name("this module", path, members)
    return members[path]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
