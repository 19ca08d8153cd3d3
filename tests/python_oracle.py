"""Runs a script uncompiled and compiled, and compares all that it can observe after each call and backward.

`python tests/python_oracle.py 0 1000` tries the generated programs of those seeds: see `--help`.
"""

import argparse
import ast
import contextlib
import functools
import linecache
import re
import sys
import types
import warnings
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import filterfalse, zip_longest
from unittest import mock

import numpy as np
from interpreted import interpreted
from python_programs import UNREPEATABLE, program

import compiled_grad as cg

MODES = {
    "quick": functools.partial(interpreted, passes=False),
    "interpreted": interpreted,
    "compiled": contextlib.nullcontext,
}
MODULE, FILE = "generated_program", "generated_program.py"
CALL, BACKWARD = re.compile(r"(with .*: )?result\d+ = "), re.compile(r"result\d+.*\.backward\(")
UNOBSERVED = re.compile(r"__|compiled_|log$")  # `log` is only appended to, which need not be repeated
WITH_ATTRIBUTES = (types.SimpleNamespace, types.FunctionType, type, cg.Tensor, cg.nn.Module)
PARTS = {
    types.FunctionType: ["__defaults__", "__kwdefaults__", "__closure__"],
    types.CellType: ["cell_contents"],
    functools.partial: ["args", "keywords"],
    deque: ["maxlen"],
}


def uncompiled(function):
    return function


def attributes(path, value):
    """The names of those that the program may have set, after an expression that lists them."""
    if isinstance(value, type):
        return f"[n for n in 'abc' if n in vars({path})]", [n for n in "abc" if n in vars(value)]
    if not hasattr(value, "__dict__"):
        return f"[n for n in 'abc' if hasattr({path}, n)]", [n for n in "abc" if hasattr(value, n)]
    hidden = "_" if isinstance(value, cg.Tensor | cg.nn.Module) else "__"
    names = [n for n in vars(value) if not n.startswith(hidden)]
    return f"[n for n in vars({path}) if not n.startswith({hidden!r})]", names


def facts(path, value, seen, arrays):
    """Pairs of an expression and its value, for all that can be reached from `value`."""
    if value is None or type(value) in (bool, int, float, str):
        yield f"repr({path})", repr(value)
        return
    if not isinstance(value, tuple) and (first := seen.setdefault(id(value), path)) != path:
        yield f"{path} is {first}", True
        return
    yield f"type({path}).__name__", type(value).__name__
    parts = {f".{name}": getattr(value, name) for name in PARTS.get(type(value), ())}
    if isinstance(value, cg.Tensor):
        yield f"{path}.tolist()", value.tolist()
        yield f"str({path}.dtype), {path}.requires_grad", (str(value.dtype), value.requires_grad)
        yield f"{path}.grad is None", value.grad is None
        if value.grad is not None:
            yield f"{path}.grad.tolist()", value.grad.tolist()
    elif isinstance(value, np.ndarray) and arrays:
        yield f"{path}.tolist()", value.tolist()
    elif isinstance(value, set | bytearray):
        yield path, value.copy()
    elif isinstance(value, Mapping):
        yield f"list({path})", list(value)
        parts |= {f"[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, list | tuple | deque):
        yield f"len({path})", len(value)
        parts |= {f"[{i}]": item for i, item in enumerate(value)}
    is_ours = type(value).__module__ == MODULE or (isinstance(value, types.ModuleType) and not value.__spec__)
    if is_ours or isinstance(value, WITH_ATTRIBUTES):
        expression, names = attributes(path, value)
        yield expression, names
        parts |= {f".{name}": getattr(value, name) for name in names}
    for step, part in parts.items():
        yield from facts(path + step, part, seen, arrays)


def observe(variables, arrays=True):
    seen, observed = {}, []
    with contextlib.suppress(cg.Error):  # the facts end at a tensor that cannot be read, which shows
        for name in sorted(filterfalse(UNOBSERVED.match, variables)):
            observed.extend(facts(name, variables[name], seen, arrays))
    return observed


def is_exact(observed):
    """Whether the numbers are so short that float32 adds them without rounding, in any order."""
    numbers = np.concatenate([value for key, value in observed if key.endswith("tolist()")], axis=None)
    return np.all((abs(numbers) < 2**12) & (numbers * 2**6 % 1 == 0))


def assertion(expected, got):
    """A statement that holds where `expected` was observed, and fails where `got` was."""
    right, wrong = next(pair for pair in zip_longest(expected, got) if pair[0] != pair[1])
    if wrong and wrong[0] != right[0] and wrong[1] is True:  # two objects have become one
        return f"assert not ({wrong[0]})"
    return f"assert ({right[0]}) == {right[1]!r}"


@dataclass
class Failure:
    cause: str
    script: str  # it runs by itself, and ends where it fails


@contextlib.contextmanager
def variables_of(source, compiler):
    """A new module's variables, with `compiler` standing in for `cg.compile`."""
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    linecache.cache[FILE] = (len(source), None, source.splitlines(keepends=True), FILE)
    with mock.patch.object(cg, "compile", compiler), warnings.catch_warnings(action="ignore"):
        yield vars(module)


def check(source, compiler=cg.compile):
    """The first failure, or None. An error of the uncompiled run is the script's own, and is raised."""
    lines, steps = source.splitlines(), []
    with variables_of(source, uncompiled) as variables:
        for node in ast.parse(source).body:
            code, line = compile(ast.Module([node], []), FILE, "exec"), lines[node.lineno - 1]
            exec(code, variables)
            expected = observe(variables) if CALL.match(line) or BACKWARD.match(line) else None
            if expected and not is_exact(expected):
                break
            steps.append((code, lines[: node.end_lineno], expected))
    with variables_of(source, compiler) as variables:
        for code, done, expected in steps:
            refusable = expected and UNREPEATABLE in source
            before = observe(variables, arrays=False) if refusable and CALL.match(done[-1]) else None
            try:
                try:
                    exec(code, variables)
                except cg.Error:
                    if not refusable:
                        raise
                    if before and before != (after := observe(variables, arrays=False)):
                        caught = ["try:", f"    {done[-1]}", "except cg.Error:", "    pass"]
                        script = [*done[:-1], *caught, assertion(before, after)]
                        return Failure("changed by a refused call", "\n".join(script))
                    return None
                if expected and expected != (got := observe(variables)):
                    return Failure("differs", "\n".join([*done, assertion(expected, got)]))
            except Exception as error:
                cause = "refused" if isinstance(error, cg.Error) else type(error).__name__
                return Failure(f"{cause}: {str(error).partition(chr(10))[0]}", "\n".join(done))
    return None


def reduced(source, compiler=cg.compile):
    """The failure of the script, without the statements that it does not need."""
    failure, size = check(source, compiler), None
    while size != len(source):
        size, lines = len(source), source.splitlines(keepends=True)
        spans = {
            (node.lineno - 1 - len(getattr(node, "decorator_list", ())), node.end_lineno)
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.stmt)
        }
        for first, last in sorted(spans, reverse=True):
            fewer = [*lines[:first], *[""] * (last - first), *lines[last:]]
            with contextlib.suppress(Exception):  # what is left may be no valid program
                if fewer != lines and (found := check("".join(fewer), compiler)).cause == failure.cause:
                    lines, failure = fewer, found
        source = "".join(lines)
    return failure


def main():
    parser = argparse.ArgumentParser(description="Print the seeds of the generated programs that fail.")
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="not included; by default, only `start` is tried")
    parser.add_argument("--mode", choices=MODES, default="quick", help="quick skips IREE and the passes")
    parser.add_argument("--reduce", action="store_true", help="print each failure as a short script")
    options = parser.parse_args()
    seeds, failed = range(options.start, options.stop or options.start + 1), 0
    with MODES[options.mode]():
        for seed in seeds:
            try:
                failure = check(program(seed))
            except cg.Error as error:  # very rarely, as when it assigns a number to a parameter
                print(f"# seed {seed} is no valid program: {error.message}", flush=True)
                continue
            if failure:
                failed += 1
                print(f"# seed {seed}: {failure.cause}", flush=True)
                if options.reduce:
                    print(reduced(program(seed)).script, end="\n\n", flush=True)
    print(f"# {failed} of {len(seeds)} programs failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
