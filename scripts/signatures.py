"""A function's signatures as its source spells them, seen through the wrappers that make it an op."""

import ast
import builtins
import copy
import functools
import importlib.util
import inspect
import sys
import typing
from inspect import Parameter, Signature
from types import FunctionType
from typing import Any, NamedTuple

ANY = "<typing:Any>"


class Origin(NamedTuple):
    """Where to import a name from. An annotation is text, in which each name is `<module:name>`."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"<{self.module}:{self.name}>"


def signatures(function: FunctionType) -> list[Signature]:
    """Those of its overloads, and last its own. What it only passes on, the callee's parameters replace."""
    own = _written(function)
    call, callee = _passing_on(function)
    if call:
        return [_merged(own, inner, call) for inner in signatures(callee)]
    if hasattr(function, "__wrapped__"):
        return signatures(function.__wrapped__)
    return [*map(_written, typing.get_overloads(function)), own]


@functools.cache
def _nodes(module: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse(inspect.getsource(sys.modules[module]))))


def _definition(function: FunctionType) -> ast.FunctionDef:
    code = function.__code__
    for node in _nodes(function.__globals__["__name__"]):
        if (
            isinstance(node, ast.FunctionDef)
            and (*node.decorator_list, node)[0].lineno == code.co_firstlineno
        ):
            return node
    raise TypeError(f"{code.co_filename}:{code.co_firstlineno}: write this as a `def`, with annotations")


def _origin(name: str, module: str) -> Origin:
    for node in _nodes(module):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                if isinstance(node, ast.Import):
                    return Origin("", alias.name)
                path = "." * node.level + (node.module or "")
                return Origin(importlib.util.resolve_name(path, sys.modules[module].__package__), alias.name)
    is_own = hasattr(sys.modules[module], name) and not hasattr(builtins, name)
    return Origin(module if is_own else "builtins", name)


def _annotation(node: ast.expr | None, module: str) -> Any:
    if node is None:
        return Parameter.empty
    is_quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
    tree = ast.parse(node.value, mode="eval") if is_quoted else copy.deepcopy(node)
    for part in ast.walk(tree):
        if isinstance(part, ast.Name):
            part.id = str(_origin(part.id, module))
    return ast.unparse(tree)


def _written(function: FunctionType) -> Signature:
    """From the source, since `wraps` replaces a function's annotations and their `repr` varies by version."""
    node, module = _definition(function), function.__globals__["__name__"]
    notes = {x.arg: x.annotation for x in ast.walk(node.args) if isinstance(x, ast.arg)}
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return Signature(
        [x.replace(annotation=_annotation(notes[x.name], module)) for x in parameters],
        return_annotation=_annotation(node.returns, module),
    )


def _passing_on(function: FunctionType) -> tuple[ast.Call | None, Any]:
    """The call that gets the function's `**` parameter, or its `*args`, and the function that it calls."""
    node = _definition(function)
    passed = {f"**{node.args.kwarg.arg}"} if node.args.kwarg else set()
    passed |= {"*args"} if node.args.vararg and node.args.vararg.arg == "args" else set()
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    for call in (x for x in ast.walk(node) if passed and isinstance(x, ast.Call)):
        if passed <= {*map(ast.unparse, call.args), *map(ast.unparse, call.keywords)}:
            callee = scope.get(ast.unparse(call.func))
            if ast.unparse(call.func) == "super().__init__":
                callee = super(scope["__class__"], scope["__class__"]).__init__
                call = ast.Call(call.func, [ast.Name("self"), *call.args], call.keywords)
            if inspect.isfunction(callee) and inspect.unwrap(callee) is not function:
                return call, callee
    return None, None


def _merged(outer: Signature, inner: Signature, call: ast.Call) -> Signature:
    """The wrapper's own parameters, and those of the callee that the call leaves open."""
    positional, left = list(map(ast.unparse, call.args)), list(inner.parameters.values())
    passed = {"args", *(ast.unparse(keyword.value) for keyword in call.keywords if not keyword.arg)}
    own = [x for x in outer.parameters.values() if x.name not in passed]
    taken = {*(x.name for x in own), *(keyword.arg for keyword in call.keywords)}
    if "*args" in positional:
        given, left = left[: positional.index("*args")], left[positional.index("*args") :]
        for x in given:
            if x.kind is x.VAR_POSITIONAL and x.name[:-1] in inner.parameters:
                taken.add(x.name[:-1])  # `*sizes` and `size` spell one argument, which was given
            elif x.kind is x.VAR_POSITIONAL:
                left.insert(0, x)
    else:
        left = [x for x in left if x.kind >= x.KEYWORD_ONLY]
    result = inner.return_annotation if outer.return_annotation == ANY else outer.return_annotation
    return ordered([*own, *(x for x in left if x.name not in taken)], result)


def ordered(parameters: list[Parameter], result: Any) -> Signature:
    return Signature(sorted(parameters, key=lambda x: x.kind), return_annotation=result)
