"""What an object's class says of how to look into it."""

import enum
import io
import logging
import re
import sys
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ..core.tensor import Tensor
from . import foreign, holders, native
from .origins import Origin, origin_of

_INTERNAL = re.compile(r"compiled_grad\.(ir|passes|runtime|core\.(state|trace)|guards|compiling)\b")
_REGISTRIES = ("torch._ops", "torch.library", "torch._library")  # of PyTorch's ops, which never change
_INTERCEPTORS = {"__getattr__", "__getattribute__", "__setattr__"}


class Depth(enum.IntEnum):
    """How much is read of an object that has escaped."""

    NAMED = 0  # the attributes that any code names, and the special methods
    DATA = 1  # all of its own attributes
    ALL = 2  # those of its classes too


class Kind:
    """How to look into the objects of one class. A class of ours can help with four methods:

    - `__traced__` returns what to look into instead of the object;
    - `__before_trace__` prepares the object;
    - `__parts__` names the attributes that the library reads without naming them, which are otherwise all;
    - `__live_entries__` yields the dicts and keys of numbers to read at run time.
    """

    def __init__(self, kind: Any) -> None:
        self.type, self.origin = kind, origin_of(kind)
        self.is_class, self.is_module = issubclass(kind, type), issubclass(kind, ModuleType)
        self.is_proxy, self.has_parts = hasattr(kind, "__traced__"), hasattr(kind, "__parts__")
        self.is_tensor = issubclass(kind, Tensor) and not self.is_proxy
        self.container = holders.container_of(kind)
        self.fields = {} if self.is_class else holders.fields(kind)
        self.bases = list(filter(holders.is_mutable_class, kind.__mro__))
        is_known = self.container or issubclass(kind, (type, ModuleType, FunctionType, CellType, Tensor))
        self.is_native = not is_known and native.is_native(kind, self.fields)
        self.is_indiscreet = not self.is_module and foreign.is_indiscreet(kind)
        # Whether another value can be put in the place of one.
        self.is_assignable = not self.is_native and self.container not in (tuple, frozenset, set)
        origins = {origin_of(x) for x in self.bases if x.__module__ not in ("abc", "typing")}
        is_intercepted = Origin.LIBRARY in origins or any(vars(x).keys() & _INTERCEPTORS for x in self.bases)
        # Whether taking an attribute runs no code but that attribute's own.
        self.is_plain = (self.is_class or not (is_known or self.is_native)) and not is_intercepted
        self.depth = self._least_depth(origins)
        self._is_file = issubclass(kind, io.IOBase)
        module = str(kind.__module__)
        is_logger = issubclass(kind, logging.Filterer | logging.LoggerAdapter)
        is_cache = module == "_abc"  # which `isinstance` fills
        self.is_internal = (
            is_logger or is_cache or bool(_INTERNAL.match(module)) or module.startswith(_REGISTRIES)
        )

    def _least_depth(self, origins: set[Origin]) -> Depth:
        """Its own code may read it without naming its attributes, unless the walk reads all of that code."""
        if self.is_class or self.is_module or self.is_tensor:
            return Depth.NAMED
        if Origin.FOREIGN in origins:
            return Depth.ALL
        is_record = hasattr(self.type, "__dataclass_fields__") or issubclass(self.type, SimpleNamespace)
        return Depth.DATA if is_record or (Origin.LIBRARY in origins and not self.has_parts) else Depth.NAMED

    def is_opaque(self, item: Any) -> bool:
        """Whether only its identity counts: it takes output, or is a part of our machinery or Python's."""
        is_output = self._is_file and not item.closed and item.writable()
        return self.is_internal or is_output or item is sys.modules
