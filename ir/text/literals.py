"""From syntax to sizes, types, subscripts and the values of attributes."""

from __future__ import annotations

import difflib
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..layout import Layout
from ..sizes import WORDS, Shape, Size, Symbolic, at_most, floor_divide, loop_index
from ..types import DTYPES, MAX_RANK, Array, DType, Scalar, Type, as_element, bool_, float64, limits_of
from .limits import check_layout, check_shape, check_size
from .source import Fault, abridged, blaming
from .subscripts import Entry, Slice
from .syntax import Syntax, rule, span


def unknown(what: str, name: Syntax, known: Collection[str], otherwise: str) -> Fault:
    nearest = difflib.get_close_matches(abridged(name), known, 1)
    help = f"did you mean `{nearest[0]}`?" if nearest else otherwise
    return Fault(f"unknown {what} `{abridged(name)}`", (span(name), ""), help=help)


def _expected(what: str, syntax: Syntax) -> Fault:
    return Fault(f"expected {what}", (span(syntax), ""))


class Literals:
    """Each method reads one kind of value, and refuses any other."""

    def __init__(self, symbols: Mapping[str, Size]) -> None:
        self._symbols = symbols

    def with_index(self, syntax: Syntax, times: Size) -> Literals:
        """The reader for a loop's body, in which the loop's index is a symbol too."""
        if rule(syntax) != "NAME" or syntax in WORDS or syntax in self._symbols:
            raise _expected("a name that no other symbol has", syntax)
        return Literals({**self._symbols, str(syntax): loop_index(times, str(syntax))})

    def attribute(self, name: str, syntax: Syntax, earlier: dict[str, Any]) -> Any:
        """An attribute's name says what kind it is, whatever the primitive."""
        match name:
            case "value":
                return self.number(syntax, earlier["type"].dtype) if "type" in earlier else self.array(syntax)
            case "type":
                return self.type(syntax)
            case "dtype":
                return self.dtype(syntax)
            case "layout":
                return self.layout(syntax)
            case "size" | "times":
                return self.count(syntax)
            case "axis" | "position":
                return self.integer(syntax)
            case "axes":
                return tuple(map(self.integer, _items(syntax, "a list of axes, such as `[0, 1]`")))
            case "index":
                return self.size(syntax)
            case "accumulate" | "distinct" | "unchecked" | "limited" | "reverse":
                return self.number(syntax, bool_)
            case "kind" | "message" | "help" | "name":
                return self.string(syntax)
            case "places":
                return tuple(map(self.place, _items(syntax, "a list of places")))
        return self._option(syntax)

    def _option(self, syntax: Syntax) -> Any:
        """Another attribute of a `call`, whose spelling says what kind it is."""
        atom = syntax.children[0] if rule(syntax) == "negative" else syntax
        if rule(syntax) == "list":
            return tuple(map(self.integer, syntax.children))
        if rule(syntax) == "STRING":
            return self.string(syntax)
        if syntax in ("true", "false"):
            return self.number(syntax, bool_)
        if atom in ("nan", "inf") or (rule(atom) == "NUMBER" and not atom.isdigit()):
            return self.number(syntax, float64)
        return self.size(syntax)

    def size(self, syntax: Syntax) -> Size:
        with blaming(span(syntax)):
            return check_size(self._polynomial(syntax))

    def _polynomial(self, syntax: Syntax) -> Size:
        match rule(syntax):
            case "NUMBER" if syntax.isdigit():
                return int(syntax.lstrip("0")[:20] or 0)  # 20 digits are out of range already
            case "NAME" if syntax not in WORDS:
                if syntax not in self._symbols:
                    help = "a symbol must be a whole size of one of the graph's inputs, as in `float32[n]`"
                    raise unknown("symbol", syntax, self._symbols, help)
                return self._symbols[str(syntax)]
            case "negative":
                return -self._polynomial(syntax.children[0])
            case "quotient":
                size, divisor = map(self._polynomial, syntax.children)
                if not (at_most(1, divisor) and (isinstance(divisor, int) or at_most(0, size))):
                    raise _expected(
                        "a positive divisor, and with symbols in it, no negative dividend", syntax
                    )
                return check_size(floor_divide(size, divisor))
            case "sum" | "product" as operation:
                total, *rest = map(self._polynomial, syntax.children)
                for size in rest:
                    total = check_size(total + size if operation == "sum" else total * size)
                return total
        raise _expected("an integer or a symbolic size", syntax)

    def integer(self, syntax: Syntax) -> int:
        if rule(syntax) in ("NUMBER", "negative") and isinstance(size := self.size(syntax), int):
            return size
        raise _expected("an integer", syntax)

    def count(self, syntax: Syntax) -> Size:
        with blaming(span(syntax)):
            return check_shape((self.size(syntax),))[0]

    def number(self, syntax: Syntax, dtype: DType) -> Scalar | Symbolic:
        value = self._unrounded(syntax, dtype)
        if isinstance(value, Symbolic):
            return value
        if math.isinf(rounded := as_element(value, dtype)) and not math.isinf(value):
            raise _too_large(syntax, dtype)
        return rounded

    def _unrounded(self, syntax: Syntax, dtype: DType) -> Scalar | Symbolic:
        if dtype is bool_:
            if syntax not in ("true", "false"):
                raise _expected("`true` or `false`", syntax)
            return bool(syntax == "true")
        sign, atom = (-1, syntax.children[0]) if rule(syntax) == "negative" else (1, syntax)
        if dtype.is_floating_point and (rule(atom) == "NUMBER" or atom in ("nan", "inf")):
            if math.isinf(float(atom)) and atom != "inf":
                raise _too_large(syntax, dtype)
            return sign * float(atom)
        if rule(atom) not in ("NUMBER", "NAME", "sum", "product", "quotient") or atom in ("true", "false"):
            raise _expected(f"a number of type {dtype.name}", syntax)
        value = self.size(syntax)
        if isinstance(value, int) and not limits_of(dtype)[0] <= value <= limits_of(dtype)[1]:
            raise _too_large(syntax, dtype)
        return value

    def string(self, syntax: Syntax) -> str:
        if rule(syntax) != "STRING":
            raise _expected("a string in double quotes", syntax)
        try:
            return str(json.loads(syntax, strict=False))
        except json.JSONDecodeError:
            help = r"the escapes are JSON's, such as \", \\, \n and \u00e9"
            raise Fault("this string has an unknown escape", (span(syntax), ""), help=help) from None

    def place(self, syntax: Syntax) -> tuple[str, int, str]:
        file, line, label = _items(syntax, '`["file", line, "label"]`', 3)
        return self.string(file), self.integer(line), self.string(label)

    def dtype(self, syntax: Syntax) -> DType:
        if rule(syntax) != "NAME":
            raise _expected("a dtype, such as `float32`", syntax)
        if syntax not in DTYPES:
            raise unknown("dtype", syntax, DTYPES, f"use one of {', '.join(DTYPES)}")
        return DTYPES[syntax]

    def type(self, syntax: Syntax) -> Type:
        if rule(syntax) != "type":
            raise _expected("a type, such as `float32[2, 3]`", syntax)
        name, *sizes = syntax.children
        dtype = self.dtype(name)
        with blaming(span(syntax)):
            return Type(check_shape(tuple(map(self.size, sizes))), dtype)

    def layout(self, syntax: Syntax) -> Layout:
        shape, strides, offset = _call(syntax, "layout", "shape", "strides", "offset")
        layout = Layout(self._sizes(shape), self._sizes(strides), self.size(offset))
        if len(layout.shape) != len(layout.strides):
            raise _expected(f"one stride for each of the {len(layout.shape)} axes", strides)
        with blaming(span(syntax)):
            return check_layout(layout)

    def _sizes(self, syntax: Syntax) -> Shape:
        return tuple(map(self.size, _items(syntax, "a list of sizes")))

    def array(self, syntax: Syntax) -> Array:
        declared, listed = _call(syntax, "array", "type", "elements")
        type = self.type(declared)
        if not all(isinstance(size, int) for size in type.shape):
            raise _expected("a type without symbols", declared)
        elements = []
        for item in _items(listed, f"a flat list of {type.size} elements", int(type.size)):
            elements.append(self.number(item, type.dtype))
            if isinstance(elements[-1], Symbolic):
                raise _expected("a number without symbols", item)
        return np.array(elements, type.dtype.numpy).reshape([int(size) for size in type.shape])

    def subscript(self, syntax: Syntax) -> list[Entry]:
        if len(syntax.children) > 2 * MAX_RANK + 1:
            raise Fault(f"too many indices: a tensor has at most {MAX_RANK} axes", (span(syntax), ""))
        return [self._entry(child) for child in syntax.children]

    def _entry(self, syntax: Syntax) -> Entry:
        if rule(syntax) == "slice":
            start, stop, step = (*syntax.children, None)[:3]
            start, stop = (None if bound is None else self.size(bound) for bound in (start, stop))
            return Slice(start, stop, 1 if step is None else self.integer(step))
        return ... if syntax == "..." else None if syntax == "None" else self.size(syntax)


def _too_large(syntax: Syntax, dtype: DType) -> Fault:
    return Fault(f"this number does not fit in {dtype.name}", (span(syntax), ""))


def _items(syntax: Syntax, what: str, count: int | None = None) -> list[Syntax]:
    if rule(syntax) != "list" or count not in (None, len(syntax.children)):
        raise _expected(what, syntax)
    return list(syntax.children)


def _call(syntax: Syntax, name: str, *parameters: str) -> list[Syntax]:
    if rule(syntax) != "call" or syntax.children[0] != name or len(syntax.children) != len(parameters) + 1:
        raise _expected(f"`{name}({', '.join(parameters)})`", syntax)
    return list(syntax.children[1:])
