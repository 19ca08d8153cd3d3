"""Everything that a function can get hold of, and which entries of each object it can read or assign.

Code that only takes attributes of an object reads just those. An object that *escapes* may meet any code
that is reached, so each attribute counts that any of it names. Once there is code that can read attributes
without naming them, all count, unless a trace can report the names: see `lookups`. A container, or an object
that is written in C, is always read whole.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import inspect
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from logging import Logger, LoggerAdapter
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from ..core.tensor import Tensor
from ..ir.context import Location, context
from ..ops.formats import memory_format
from . import foreign, holders
from .bytecode import BY_KEY, ESCAPE, How, Lines, Use, Uses, uses
from .found import GLOBALS, Found
from .holders import CELL, MISSING, is_atom
from .kinds import Depth, Kind
from .lookups import BUILT_INS, REPORTERS
from .origins import Origin, module_of, origin_of

Line = Location | None
Names = dict[tuple[str, bool], Location]  # that code has computed, and whether in order to assign

_CALLED_BY_OTHERS = ("backward", "jvp", "keys", "items", "values", "__wrapped__")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_ANNOTATIONS = ("__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__")
_NEVER_CALLED = ("__init_subclass__", "__class_getitem__", "__del__", *_ANNOTATIONS)
_OF_A_DATACLASS = ("repr", "eq", "lt", "le", "gt", "ge", "hash", "setattr", "delattr", "replace")
_NOT_DATA = ("__class__", "__dict__", "__builtins__", *_ANNOTATIONS)
_LEVELS = ("level", "getEffectiveLevel", "isEnabledFor")
_CONSTANTS = (inspect.Signature, memory_format)  # that the decorators of ops enclose
_REFLECTIVE = set(map(id, foreign.REFLECTIVE))
_ANY: dict[Use, Line] = {ESCAPE: None}
_ASSIGN, _CALL = Use((), How.ASSIGNED), Use((), How.CALLED)

# The methods of Functions that run in each call, and so need no guard.
RUNS_IN_PYTHON = weakref.WeakSet[FunctionType]()


class Walk:
    """The search from a function and its arguments through code and objects."""

    def __init__(self, names: Names | None = None, skips: Collection[FunctionType] = RUNS_IN_PYTHON) -> None:
        """Without `names`, no trace will report any, so a computed name may be any name."""
        self.is_told, self.names = names is not None, Names()
        self.skips = frozenset(skips)  # the functions whose code it does not read
        self.found: list[Found] = []
        self.index: dict[int, int] = {}  # of each object, by its id
        self.depth = Depth.NAMED  # at least
        self.asks_for_types = False  # as in `type(x) is float`
        self.is_stale = False  # whether preparing an object has changed one that was found before
        self.awaited: list[str] = []  # modules that the code imports, and nobody has yet
        self._queue: deque[tuple[Found, Use, Line]] = deque()
        self._named: dict[str, dict[Use, Line]] = defaultdict(dict)  # what any code does with an attribute
        self._offered: dict[str, list[tuple[Found, Any]]] = defaultdict(list)  # the entries of what is open
        self._kinds: dict[type, Kind] = {}
        self._opened: set[tuple[type, bool]] = set()  # see `_open_classes`
        self._lookups: dict[tuple[Found, str], None] = {}  # a module's variables, and a key of `BUILT_INS`
        self._mention(dict.fromkeys(_CALLED_BY_OTHERS, _ANY))
        for key, line in (names or {}).items():
            self.learn(*key, line)

    @property
    def predates_a_callback(self) -> bool:
        """Whether a Function has moved to Python since the walk began, so that a trace must be made again."""
        return not self.skips.issuperset(RUNS_IN_PYTHON)

    def find(self, item: Any, name: str, line: Line = None, parent: Found | None = None) -> Found:
        if id(item) in self.index:
            return self.found[self.index[id(item)]]
        kind = self._kinds.get(type(item)) or self._kinds.setdefault(type(item), Kind(type(item)))
        # Within a trace, a walk that is told no names may reach more than the trace covers.
        if kind.bases and hasattr(kind.type, "__before_trace__") and (self.is_told or not context.graph):
            item.__before_trace__()
            self.is_stale |= any(
                x.is_outdated() for x in self.found if x.kind.container is dict and x.name != GLOBALS
            )
        self.index[id(item)] = len(self.found)
        self.found.append(found := Found(item, kind, name, line, parent))
        found.contents = found.look()
        return found

    def use(self, found: Found, use: Use = ESCAPE, line: Line = None) -> None:
        if use not in found.uses:
            found.uses.add(use)
            self._queue.append((found, use, line or found.line))

    def call(self, function: Found, arguments: Iterable[tuple[int | str | None, Found]]) -> None:
        """The function is called with these objects, each by position, by keyword or within an argument."""
        item = function.item
        if type(item) is MethodType:
            shifted = ((key + 1 if isinstance(key, int) else key, x) for key, x in arguments)
            owner = self._link(function, item.__self__, "self")
            return self.call(self._link(function, item.__func__), [(0, owner), *shifted])
        self.use(function)
        code = item.__code__ if type(item) is FunctionType and origin_of(item) is Origin.USER else None
        names = code.co_varnames[: code.co_argcount] if code else ()
        for key, argument in arguments:
            name = names[key] if isinstance(key, int) and key < len(names) else key
            known = uses(code, code.co_filename).locals if code and name in names else None
            for use, line in (_ANY if known is None else known.get(str(name), {})).items():
                self.use(argument, use, line)

    def open_tensors(self) -> None:
        """Any function can get hold of a tensor, and so of a method that the user has given to all."""
        self._open(self.find(Tensor, "Tensor"), (), Depth.NAMED)

    def run(self) -> None:
        while self._queue:
            found, use, line = self._queue.popleft()
            if use.path:
                self._take(found, use.path[0], Use(use.path[1:], use.how), line)
            elif use.how is How.FILLED and type(found.item) is dict and is_atom(tuple(found.contents)):
                found.assigned.add(...)
            else:
                self._escape(found)
            if not self._queue and not self._named.keys().isdisjoint(_LEVELS):
                self._read_levels()

    def learn(self, name: str, is_assigned: bool, line: Location) -> None:
        """Some code computes this name, of an attribute or a variable."""
        self.names[name, is_assigned] = line
        self._mention({name: dict.fromkeys([ESCAPE, _ASSIGN] if is_assigned else [ESCAPE], line)})
        if name in foreign.REFLECTIVE_ATTRIBUTES:
            self._deepen_all(Depth.ALL)
        for variables, reporter in self._lookups:
            self._read(variables, name, ESCAPE, line) if reporter == "globals" + BY_KEY else None

    def built_ins(self, has_arrays: bool) -> list[tuple[dict[str, Any], str, Any]]:
        """What a trace must put among the variables of modules. Where all attributes count, few matter."""
        needed = {*REPORTERS} if self.depth < Depth.ALL else {"globals" + BY_KEY}
        needed |= {"id", "type"} if has_arrays else {"id"}
        return [
            (variables.item, name.removesuffix(BY_KEY), BUILT_INS[name])
            for variables, name in self._lookups
            if name in needed
        ]

    def assigns(self, name: str) -> bool:
        """Whether any of the code assigns an attribute of this name."""
        return _ASSIGN in self._named.get(name, ())

    def guesses(self) -> dict[str, Any]:
        """By name, the numbers that count only because an installed package might read them."""
        holders = (x for x in self.found if x.owner and x.owner.kind.depth < self.depth == Depth.DATA)
        entries = (entry for x in holders if not x.has_escaped for entry in x.contents.items())
        return {name: x for name, x in entries if type(x) in (int, float) and name not in self._named}

    # Entries

    def _link(self, found: Found, item: Any, name: str = "") -> Found:
        if not any(item is other for other in found.links):
            found.links.append(item)
        return self.find(item, name or found.name, found.line, found)

    def _read(self, found: Found, key: Any, use: Use = ESCAPE, line: Line = None) -> None:
        value = found.contents.get(key, MISSING)
        if line and (use == _ASSIGN or key not in found.lines):
            found.lines[key] = line
        is_descriptor = found.kind.is_class and hasattr(type(value), "__get__")
        if use == _ASSIGN and not (is_descriptor and hasattr(type(value), "__set__")):
            return found.assigned.add(key)
        if use == _CALL and not (value is MISSING or is_descriptor or callable(value)):
            return  # so what is called is another object's method of the same name
        found.read.add(key)
        if type(value) is str and foreign.REFLECTIVE_FORMAT.search(value):
            self._deepen_all(Depth.ALL)
        if not (is_atom(value) or (is_descriptor and _is_given(found.item, value))):
            child = self.find(value, found.name_of(key), line or found.line, found)
            self.use(child, ESCAPE if is_descriptor else use, line)

    def _attributes(self, found: Found) -> Found | None:
        """Its `__dict__`."""
        if (field := found.kind.fields.get("__dict__")) not in found.contents:
            return None
        found.read.add(field)
        attributes = self.find(found.contents[field], found.name, found.line, found)
        attributes.owner = attributes.owner or found
        return attributes

    def _classes(self, found: Found) -> list[Found]:
        """Those in which its attributes are looked up, and that can change."""
        own = filter(holders.is_mutable_class, found.item.__mro__) if found.kind.is_class else ()
        return [self.find(x, x.__name__, found.line) for x in (*own, *found.kind.bases)]

    # An object that has not escaped

    def _take(self, found: Found, name: str, rest: Use, line: Line) -> None:
        """The code takes an attribute of this very object."""
        kind, is_reflective = found.kind, name in foreign.REFLECTIVE_ATTRIBUTES
        if kind.type is list and name in ("append", "extend") and not rest.path:
            return
        if kind.is_module and not (is_reflective or found.is_opaque):
            return self._take_variable(found, name, rest, line)
        if is_reflective or not kind.is_plain or kind.is_proxy or found.is_opaque:
            return self._escape(found)
        found.read.update([] if kind.is_class else [holders.CLASS])
        if name in kind.fields:
            self._read(found, kind.fields[name], rest, line)
        elif attributes := self._attributes(found):
            self._read(attributes, name, rest, line)
        for owner in self._classes(found):
            member = owner.contents.get(name)
            if rest == _ASSIGN and not hasattr(type(member), "__set__") and owner is not found:
                continue
            self._read(owner, name, rest, line)
            for method in [member.fget, member.fset, member.fdel] if type(member) is property else [member]:
                if type(method) is FunctionType and origin_of(method) is Origin.USER:
                    self.call(self.find(method, name, line), [(0, found)])
                elif hasattr(type(method), "__get__") and not holders.is_field(method):
                    self._escape(found)

    def _take_variable(self, module: Found, name: str, rest: Use, line: Line) -> None:
        variables = self._attributes(module)
        assert variables
        if name not in variables.contents and "__getattr__" in variables.contents:
            if origin_of(module.item) is Origin.USER:
                self._escape(module)
            elif hasattr(module.item, name):  # it is loaded on first use
                variables.contents = variables.look()
        self._read(variables, name, rest, line)

    # An object that has

    def _escape(self, found: Found) -> None:
        if found.has_escaped:
            return
        found.has_escaped, item, kind = True, found.item, found.kind
        self._note_powers(found)
        if kind.is_proxy:
            if kind.type.__dictoffset__ and kind.origin is Origin.LIBRARY and not kind.has_parts:
                own = self._link(found, vars(item))  # as of a compiled function
                own.owner = found
                self._open(own, (), self.depth)
            return self.use(self._link(found, item.__traced__()))
        if found.is_opaque:
            return
        if kind.type is FunctionType:
            return self._function(found)
        if kind.is_tensor and item._state.leaf and item._state.leaf.hooks:
            self.use(self._link(found, item._state.leaf.hooks, f"a hook on {found.name}"))
        if kind.is_native or kind.container or kind.type is CellType:
            self._read_whole(found)
        depth = max(self.depth, kind.depth)
        if not kind.is_class:
            found.read.add(holders.CLASS)
            self._open(found, (), depth)
        if attributes := self._attributes(found):
            self._open(attributes, item.__parts__() if kind.has_parts else ["__getattr__"], depth)
        self._open_classes(found, depth)

    def _open_classes(self, found: Found, depth: Depth) -> None:
        """A class that escapes may be constructed."""
        key = found.item if found.kind.is_class else found.kind.type, found.kind.is_class
        if key not in self._opened:
            self._opened.add(key)
            for owner in self._classes(found):
                self._open(owner, _special_methods(owner, is_constructed=found.kind.is_class), depth)

    def _read_whole(self, found: Found) -> None:
        if not found.is_whole:
            found.is_whole = True
            found.read.update(x for x in found.kind.fields.values() if x not in found.contents)  # unset slots
            for key, value in found.contents.items():
                if (key.__name__ if holders.is_field(key) else type(key) is str and key) in _NOT_DATA:
                    continue
                if not (is_atom(key) or holders.is_field(key)):
                    self.use(self.find(key, found.name, found.line, found))
                found.read.add(key) if type(value) in (int, float) else self._read(found, key)

    def _open(self, found: Found, keys: Iterable[str], depth: Depth) -> None:
        """Of a class, a `__dict__` or an object's slots: these entries are read, and others when named."""
        for key in filter(found.contents.__contains__, keys):
            self._read(found, key)
        if not found.is_open:
            found.is_open = True
            named = {name: field for name, field in found.kind.fields.items() if name != "__dict__"}
            for name, key in (
                zip(found.contents, found.contents) if found.kind.is_class or found.owner else named.items()
            ):
                self._offered[name].append((found, key))
                for use, line in list(self._named[name].items()) if name in self._named else ():
                    self._meet(found, key, use, line)
        self._deepen(found, depth)

    def _mention(self, attributes: Mapping[str, Mapping[Use, Line]]) -> None:
        for name, lines in attributes.items():
            for use, line in lines.items():
                if use not in self._named[name] or (line and not self._named[name][use]):
                    self._named[name][use] = line
                    for found, key in list(self._offered.get(name, ())):
                        self._meet(found, key, use, line)

    def _meet(self, found: Found, key: Any, use: Use, line: Line) -> None:
        """Only the user's code, which has lines, leads into a package, or the walk would see it all."""
        module = found.owner if found.owner and found.owner.kind.is_module else None
        if line or not module or origin_of(module.item) is Origin.USER:
            self._read(found, key, use, line)

    def _deepen(self, found: Found, depth: Depth) -> None:
        if not found.is_namespace:
            return self._read_whole(found) if depth >= Depth.DATA else None
        is_users = origin_of((found.owner or found).item) is Origin.USER
        for key, value in found.contents.items() if depth is Depth.ALL else ():
            # Of a package, only what a user may have set there.
            is_setting = not key.startswith("_") and (is_atom(value) or origin_of(value) is Origin.USER)
            if is_setting or (is_users and not key.startswith("__")):
                self._read(found, key)

    def _deepen_all(self, depth: Depth) -> None:
        if depth > self.depth:
            self.depth = depth
            for found in [found for found in self.found if found.is_open]:
                self._deepen(found, depth)

    def _read_levels(self) -> None:
        """A logger only takes output, but the code asks one what it would take."""
        for found in [x for x in self.found if isinstance(x.item, Logger | LoggerAdapter)]:
            logger = found.item if isinstance(found.item, Logger) else found.item.logger
            self._read(self._link(found, vars(logger.manager)), "_disable")
            while logger:
                for name in ("level", "disabled"):
                    self._read(self._link(found, vars(logger)), name)
                logger = logger.parent

    def _note_powers(self, found: Found) -> None:
        """What the function can do because it has this object."""
        item, kind = found.item, found.kind
        is_code = (
            kind.is_class
            or kind.type in (FunctionType, BuiltinFunctionType)
            or "cython" in kind.type.__name__
        )
        if id(item) in _REFLECTIVE or id(kind.type) in _REFLECTIVE:
            self._deepen_all(Depth.ALL)
        elif item is type:
            self._mention({"__class__": _ANY})
        elif item is sys.modules or item is importlib.import_module or item is builtins.__import__:
            for name, module in list(sys.modules.items()):
                if isinstance(module, ModuleType) and origin_of(module) is Origin.USER:
                    self.use(self._link(found, module, name))
        elif (foreign.is_indiscreet(item) if is_code else kind.is_indiscreet) and not found.is_opaque:
            self._mention({"__post_init__": _ANY})
            self._deepen_all(Depth.DATA)

    # Code

    def _function(self, found: Found) -> None:
        function, code, origin = found.item, found.item.__code__, origin_of(found.item)
        if function in self.skips or (origin is Origin.LIBRARY and _is_op(function)):
            return
        used = uses(code, code.co_filename if origin is Origin.USER else None)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            for use, line in used.locals.get(name, {}).items() if name != "__class__" else ():
                self._read(self._link(found, cell, name), CELL, use, line)
        if origin is not Origin.LIBRARY and (attributes := self._attributes(found)):
            self._open(attributes, (), self.depth)
        if origin is Origin.USER:
            self._users_function(found, used)
        elif origin is Origin.LIBRARY or foreign.is_indiscreet(function):
            self._installed_function(found, used)

    def _users_function(self, found: Found, used: Uses) -> None:
        function = found.item
        self._read_whole(found)
        self._mention(
            {
                name: x
                for name, x in used.attributes.items()
                if name != "__init__" or name != function.__name__
            }
        )
        variables = self._link(found, function.__globals__, GLOBALS)
        for name, lines in used.globals.items():
            self._global(found, variables, name, lines)
        for name in used.imports:
            self._import(found, importlib.util.resolve_name(name, function.__globals__.get("__package__")))
        if foreign.REFLECTIVE_ATTRIBUTES & used.attributes.keys() or any(
            map(foreign.REFLECTIVE_FORMAT.search, used.strings)
        ):
            self._deepen_all(Depth.ALL)
        takes_type = ESCAPE in used.attributes.get("__class__", ()) or "type" in used.globals
        self.asks_for_types |= takes_type and not used.globals.keys().isdisjoint(["float", "int"])
        for name in ("id", "type"):
            is_used = name in used.globals or (name == "type" and "__class__" in used.attributes)
            if is_used and self.is_told and name not in variables.contents:
                self._lookups[variables, name] = None

    def _global(self, function: Found, variables: Found, spelling: str, lines: Lines) -> None:
        name = spelling.removesuffix(BY_KEY)
        reporter = REPORTERS.get(spelling) if self.is_told else None
        if reporter and variables.contents.get(name, reporter) is reporter:
            variables.read.update({name} - variables.contents.keys())
            self._lookups[variables, spelling] = None
            for (known, _), place in self.names.items() if name == "globals" else ():
                self._read(variables, known, ESCAPE, place)
            return
        for scope in [variables] if name in variables.contents else [variables, self._builtins(function)]:
            for use, line in lines.items():
                self._read(scope, name, use, line)
        for other in variables.contents if name in ("globals", "eval", "exec") else ():
            self._read(variables, other) if not other.startswith("__") else None

    def _installed_function(self, found: Found, used: Uses) -> None:
        """Only its public variables are guarded. The code that it calls is followed within its module."""
        function = found.item
        self._mention({name: x for name, x in used.attributes.items() if not name.startswith("__")})
        for name, lines in used.globals.items():
            value = function.__globals__.get(name, MISSING)
            if type(value) is FunctionType and value.__globals__ is function.__globals__:
                self.use(self._link(found, value, name))
            elif value is not MISSING and not name.startswith("_") and _is_setting(function, value):
                for use in lines:
                    self._read(self._link(found, function.__globals__, GLOBALS), name, use)

    def _builtins(self, function: Found) -> Found:
        return self._link(function, function.item.__builtins__, GLOBALS)

    def _import(self, function: Found, name: str) -> None:
        for imported in {name: None, name.partition(".")[0]: None}:
            if module := sys.modules.get(imported):
                self.use(self._link(function, module, imported))
            else:
                self.awaited.append(imported)


def _is_setting(function: FunctionType, value: Any) -> bool:
    if origin_of(function) is Origin.LIBRARY:  # `F`, whose functions people replace
        return isinstance(value, ModuleType) and module_of(value).endswith(".functional")
    return not (callable(value) or isinstance(value, ModuleType))


def _is_op(function: FunctionType) -> bool:
    """Whether this is a function of ours that is no method, and encloses nothing of the user's."""
    pending, seen = list[Any]([function]), set()
    while pending:
        if id(item := pending.pop()) in seen or is_atom(item) or type(item) in _CONSTANTS:
            continue
        seen.add(id(item))
        if type(item) is FunctionType and origin_of(item) is Origin.LIBRARY:
            if item.__code__.co_qualname.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>"):
                return False
            pending += (holders.read_field(CELL, cell) for cell in item.__closure__ or ())
        elif type(item) is functools.partial:
            pending += (item.func, *item.args, *item.keywords.values())
        elif isinstance(item, tuple | frozenset) and origin_of(item) is not Origin.USER:
            pending += item
        elif not isinstance(item, type) or origin_of(item) is Origin.USER:
            return False
    return True


def _is_given(owner: type, member: Any) -> bool:
    """Whether a method came with an installed class, or with `Tensor`, so that its code is not read."""
    return holders.is_field(member) or (
        (owner is Tensor or origin_of(owner) is Origin.FOREIGN) and origin_of(member) is not Origin.USER
    )


def _special_methods(owner: Found, is_constructed: bool) -> list[str]:
    """Those that Python may call by itself. The ones that `dataclass` writes only read the fields."""
    skipped: tuple[str, ...] = _NEVER_CALLED if is_constructed else (*_NEVER_CALLED, *_CONSTRUCTORS)
    skipped += ("__repr__",) * (origin_of(owner.item) is Origin.LIBRARY)
    is_dataclass = "__dataclass_fields__" in owner.contents
    return [
        name
        for name, member in owner.contents.items()
        if name.startswith("__") and name not in skipped and hasattr(type(member), "__get__")
        if not _is_given(owner.item, member)
        if not (is_dataclass and name.strip("_") in _OF_A_DATACLASS and _is_generated(member))
    ]


def _is_generated(method: Any) -> bool:
    code = getattr(method, "__code__", None)
    return origin_of(method) is Origin.FOREIGN or bool(code and "__create_fn__" in code.co_qualname)
