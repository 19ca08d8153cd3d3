"""Call a module's function with values from the command line. A program is first compiled to a module."""

import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer

from ..exporting import nesting
from ..exporting.build import write_module
from ..exporting.loader import load_module
from ..exporting.manifest import Manifest, TensorInfo, describe, unseal
from ..exporting.naming import unique
from ..ir.types import DTYPES, Array, pairs_of
from .sources import load
from .values import read_inputs


class Invocation:
    """A function of a module, loaded, with the inputs that the command line gives it."""

    def __init__(
        self, source: str, inputs: Sequence[str], function: str | None, target: str | None, state: Path | None
    ) -> None:
        program = None if source.endswith(".vmfb") else load(source, inputs, runs=True)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "program.vmfb") if program else Path(source)
            if program:
                write_module(path, program.bundle({}), [target or "cpu"], "host")
            manifest = unseal(path)[1]
            self.name = _choose(manifest, function)
            self.module = load_module(path, target=target, weights=state)
        names = filter(None, (manifest["functions"][self.name]["forward"], self.name))
        self._signatures = {name: manifest["functions"][name] for name in names}
        specs = [spec for signature in self._signatures.values() for spec in signature["arguments"]]
        self._values = program.values() if program else read_inputs(inputs, [spec["name"] for spec in specs])
        if len(self._values) != len(specs):
            wanted = ", ".join(f"{spec['name']}: {describe(spec)}" for spec in specs)
            raise typer.BadParameter(
                f"got {len(self._values)}, and the arguments are ({wanted})", param_hint="--input"
            )

    def __call__(self) -> dict[str, Array]:
        """The results, then the arguments that were written, by name."""
        values, found, taken = iter(self._values), {}, set[str]()
        for name, signature in self._signatures.items():
            given: list[Any] = [_for_graph(next(values), spec) for spec in signature["arguments"]]
            for number in signature["written"]:
                given[number] = _own_copy(given[number], signature["arguments"][number]["dtype"])
            tensors = iter(given)
            args = [nesting.fill(shape, tensors) for shape in signature["takes"].values()]
            results = nesting.take(signature["returns"], getattr(self.module, name)(*args), "result")
            prefix = "grad_" if signature["forward"] else ""
            for spec, value in zip(signature["results"], results):
                found[unique(prefix + spec["name"], taken)] = value
            for number in signature["written"]:
                found[unique(signature["arguments"][number]["name"], taken)] = given[number]
        return found


def _for_graph(value: Any, spec: TensorInfo) -> Any:
    """A graph file does not say which of its pairs are complex numbers."""
    is_complex = isinstance(value, np.ndarray) and value.dtype.kind == "c"
    takes_pairs = is_complex and not spec.get("is_complex") and spec["shape"][value.ndim :] == [2]
    return pairs_of(value) if takes_pairs else value


def _own_copy(value: Any, dtype: str) -> Array:
    is_widened = not isinstance(value, np.ndarray) and DTYPES[dtype].is_floating_point
    return np.array(value, DTYPES[dtype].numpy if is_widened else None)


def _choose(manifest: Manifest, name: str | None) -> str:
    functions = manifest["functions"]
    own = [
        key for key, signature in functions.items() if not signature["forward"] and key != "set_learning_rate"
    ]
    if name is None and len(own) == 1:
        return own[0]
    if name not in functions:
        raise typer.BadParameter(f"name one of {', '.join(functions)}", param_hint="--function")
    return name


def time_calls(call: Invocation, runs: int, as_json: bool) -> str:
    call()  # the first call also allocates
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    figures = {"min": min(times), "median": statistics.median(times), "max": max(times)}
    if as_json:
        return json.dumps({"function": call.name, "runs": runs} | {f"{k}_ms": x for k, x in figures.items()})
    return f"{call.name}: {', '.join(f'{key} {x:.3f} ms' for key, x in figures.items())} over {runs} calls"
