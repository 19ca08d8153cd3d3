"""A module's `state_dict`, both ways. Models override PyTorch's private methods here, so those are kept."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from ..autograd.hooks import RemovableHandle
from ..autograd.modes import no_grad
from ..core.tensor import Tensor, any_state
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ops.creation import as_tensor
from ..ops.sparse import SparseTensor
from .hooks import Hooked
from .parameter import is_lazy, replace_data

_EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` left out."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Saveable(Hooked):
    """The part of `Module` that saves and loads."""

    _version = 1
    _modules: Any

    def _saved_tensors(self) -> dict[str, Tensor]:
        """The tensors that it saves, by name, without those of its submodules."""
        raise NotImplementedError

    def _sparse_buffers(self) -> dict[str, SparseTensor]:
        """Its own sparse buffers. Loading replaces them, since the pattern may differ."""
        raise NotImplementedError

    def get_extra_state(self) -> Any:
        """Define this, and `set_extra_state`, to keep something other than tensors in the `state_dict`."""
        raise ProgramError(f"{type(self).__name__} has no get_extra_state method")

    def set_extra_state(self, state: Any) -> None:
        """Gets what `get_extra_state` returned."""
        raise ProgramError(f"{type(self).__name__} has no set_extra_state method")

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, prefix, keep_vars)` runs before the module's entries are taken."""
        return self._add_hook("before saving", hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, state_dict, prefix, local_metadata)` may edit the dict."""
        return self._add_hook("after saving", hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, state_dict, prefix, metadata, strict, missing, unexpected, errors)` may edit them."""
        return self._add_hook("before loading", hook)

    def _register_load_state_dict_pre_hook(self, hook: Any, with_module: bool = False) -> RemovableHandle:
        return self._add_hook("before loading", hook if with_module else partial(_without_module, hook))

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, incompatible_keys)` may edit the two lists."""
        return self._add_hook("after loading", hook)

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers, not copied. A tied one appears under each of its names."""
        state = OrderedDict() if destination is None else destination
        metadata = {"version": self._version}
        for hook in self._hooks_for("before saving"):
            hook.function(self, prefix, keep_vars)
        self._save_to_state_dict(state, prefix, keep_vars)
        for name, child in self._modules.items():
            child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in self._hooks_for("after saving"):
            state = state if (changed := hook.function(self, state, prefix, metadata)) is None else changed
        if metadata != {"version": Saveable._version} and isinstance(state, OrderedDict):
            vars(state).setdefault("_metadata", {})[prefix[:-1]] = metadata
        return state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._saved_tensors().items():
            destination[prefix + name] = tensor if keep_vars or is_lazy(tensor) else tensor.detach()
        destination.update((prefix + name, sparse) for name, sparse in self._sparse_buffers().items())
        if type(self).get_extra_state is not Saveable.get_extra_state:
            destination[prefix + _EXTRA] = self.get_extra_state()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Load everything, or list every mismatch and leave the tensors as they were."""
        if not isinstance(state_dict, Mapping):
            raise ArgumentTypeError(f"a state_dict must be a mapping, not a {type(state_dict).__name__}")
        keys, faults = IncompatibleKeys([], []), list[str]()
        metadata = getattr(state_dict, "_metadata", {})

        def load(module: Saveable, state: dict[str, Any], prefix: str) -> None:
            local = {**metadata.get(prefix[:-1], {}), "assign_to_params_buffers": assign}
            undo.callback(vars(module).update, module._sparse_buffers())
            module._load_from_state_dict(state, prefix, local, True, *keys, faults)
            for name, child in module._modules.items():
                inner = f"{prefix}{name}."
                load(child, {key: item for key, item in state.items() if key.startswith(inner)}, inner)
            for hook in module._hooks_for("after loading"):
                hook.function(module, keys)

        own = _all_tensors(self)
        with no_grad(), ExitStack() as undo:
            for tensor in own:
                undo.callback(
                    _restore, tensor, type(tensor), tensor.data, not is_lazy(tensor) and tensor.clone()
                )
            load(self, dict(state_dict) if assign else _apart(state_dict, own), "")
            if strict:
                faults += [f"Missing key: {name}" for name in keys.missing_keys]
                faults += [f"Unexpected key: {name}" for name in keys.unexpected_keys]
            if faults:
                raise ProgramError(
                    "\n  ".join([f"this state_dict does not fit a {type(self).__name__}:", *faults])
                )
            undo.pop_all()
        return keys

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._hooks_for("before loading"):
            hook.function(
                self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        own: dict[str, Any] = {prefix + name: tensor for name, tensor in self._saved_tensors().items()}
        for key in filter(state_dict.__contains__, own):
            if fault := _load(key, own[key], state_dict[key], local_metadata.get("assign_to_params_buffers")):
                error_msgs.append(f"size mismatch for {key}: {fault}")
        for name, old in self._sparse_buffers().items():
            key = prefix + name
            own[key], new = None, state_dict.get(key, old)
            if not isinstance(new, SparseTensor) or new.shape != old.shape:
                error_msgs.append(f"{key} must be a sparse tensor of shape {tuple(old.shape)}")
            elif new is not old:
                setattr(
                    self, name, new._map(partial(Tensor.to, device=old.device, dtype=old.dtype, copy=True))
                )
        if type(self).set_extra_state is not Saveable.set_extra_state:
            own[prefix + _EXTRA] = None
            if prefix + _EXTRA in state_dict:
                self.set_extra_state(state_dict[prefix + _EXTRA])
        if strict:
            inner = tuple(f"{prefix}{name}." for name in self._modules)
            # Checkpoints from before batch norm counted its batches are still common.
            missing_keys += (x for x in own if x not in state_dict and not x.endswith("num_batches_tracked"))
            unexpected_keys += (
                x for x in state_dict if x.startswith(prefix) and not (x in own or x.startswith(inner))
            )


def _without_module(hook: Callable[..., Any], module: Saveable, *args: Any) -> None:
    hook(*args)


def _all_tensors(module: Saveable) -> list[Tensor]:
    inner = (tensor for child in module._modules.values() for tensor in _all_tensors(child))
    return list(dict.fromkeys([*module._saved_tensors().values(), *inner]))


def _apart(state_dict: Mapping[str, Any], own: list[Tensor]) -> dict[str, Any]:
    """The dict, with copies of whatever may share memory with the tensors that are about to be written."""
    storages = {any_state(tensor).variable.storage for tensor in own}
    is_exposed = any(storage.shared for storage in storages)

    def apart(item: Any) -> Any:
        if isinstance(item, Tensor) and not is_lazy(item):
            return item.clone() if is_exposed or any_state(item).variable.storage in storages else item
        return as_tensor(item).clone() if is_exposed and hasattr(item, "__dlpack__") else item

    return {key: apart(item) for key, item in state_dict.items()}


def _load(key: str, tensor: Tensor, item: Any, assign: Any) -> str:
    """Returns what is wrong with the shape, if anything."""
    if is_lazy(item):
        return "" if is_lazy(tensor) else "none is given"
    if not hasattr(item, "shape"):
        raise ProgramError(f"{key} must be a tensor or an array, not a {type(item).__name__}")
    source = as_tensor(item)
    if is_lazy(tensor):
        tensor.materialize(source.shape)
    if source.shape != tensor.shape:
        return f"{tuple(source.shape)} is given, and {tuple(tensor.shape)} needed"
    with no_grad():
        if assign:
            replace_data(tensor, source)
        else:
            tensor.copy_(source)
    return ""


def _restore(tensor: Tensor, kind: type, memory: Tensor, values: Any) -> None:
    tensor.__class__ = kind
    replace_data(tensor, memory if is_lazy(tensor) else memory.copy_(values))
