"""What a module holds, and what this machine can run."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..exporting.manifest import TensorInfo, describe, unseal
from ..ir import parse
from ..ir.context import printable
from ..ir.errors import Error
from ..ir.types import DTYPES
from ..runtime.executable import Executable

_TRIAL = "version 2\ngraph(%x: float32[3]) {\n%y = sum %x, axes=[0]\nreturn %y\n}"


def describe_module(path: Path, as_json: bool) -> str:
    manifest = unseal(path)[1]
    if as_json:
        shown = ("arguments", "results", "written", "forward")
        functions = {
            name: {k: x for k, x in f.items() if k in shown} for name, f in manifest["functions"].items()
        }
        general = {key: x for key, x in manifest.items() if key not in ("failures", "parallel", "source")}
        return json.dumps(general | {"functions": functions}, indent=2)
    lines = [f"format {manifest['format']}, compiled by IREE {manifest['iree']}", "targets:"]
    lines += [f"  {target}: {', '.join(variants)}" for target, variants in manifest["targets"].items()]
    lines.append("functions:")
    for name, signature in manifest["functions"].items():
        notes = [f", after {signature['forward']}"] if signature["forward"] else []
        notes += [f", writes {signature['arguments'][number]['name']}" for number in signature["written"]]
        arguments, results = _listed(signature["arguments"]), _listed(signature["results"])
        lines.append(f"  {name}({arguments}) -> ({results}){''.join(notes)}")
    state = manifest["state"]
    nbytes = sum(math.prod(map(int, x["shape"])) * DTYPES[x["dtype"]].itemsize for x in state)
    where = f"in {manifest['weights']}" if manifest["weights"] else "embedded"
    lines.append(f"state: {nbytes:,} bytes, {where}" if state else "state: none")
    lines += [f"  {_listed([tensor])}, {tensor['role']}" for tensor in state]
    return "\n".join(map(printable, lines))


def _listed(tensors: Iterable[TensorInfo]) -> str:
    return ", ".join(f"{tensor['name']}: {describe(tensor)}" for tensor in tensors)


def describe_target(target: str) -> str:
    """A driver may be listed and still not work, so this compiles a sum and runs it."""
    try:
        (total,) = Executable(parse(_TRIAL), target)(np.array([1, 2, 4], np.float32))
    except Error as error:
        reason = error.message.splitlines()[0]
        return f"cannot run: {reason} ({error.help})" if error.help else f"cannot run: {reason}"
    return "runs" if total[0] == 7 else f"cannot run: it sums 1, 2 and 4 to {total[0]}"
