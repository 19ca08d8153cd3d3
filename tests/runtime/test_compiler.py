import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from building import build_pure
from primitive_table import TABLE, graph_of, samples

from compiled_grad.ir.eager.value import apply
from compiled_grad.ir.errors import CompilerError
from compiled_grad.ir.types import float32, int64
from compiled_grad.passes.emit import emit
from compiled_grad.passes.emit.elementwise import ELEMENTWISE
from compiled_grad.passes.pipeline import lower
from compiled_grad.runtime.compiler import compile_mlir
from compiled_grad.runtime.executable import Executable
from compiled_grad.runtime.targets import backend


def test_a_refused_module_names_the_line_and_the_saved_mlir(monkeypatch, tmp_path):
    def model(x):
        return [apply("exp", x)]

    monkeypatch.setitem(ELEMENTWISE, "exp", lambda x: x.call("math.absi"))  # an integer op, on floats
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))  # which cannot know of that patch
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(CompilerError, match=r"IREE refused the module.*math\.absi") as caught:
        Executable(build_pure(model, np.zeros(3, np.float32)), "cpu")
    assert f"{__file__}:{model.__code__.co_firstlineno + 1}" in str(caught.value)
    assert "math.absi" in Path(re.search(r"saved to (.*)", str(caught.value))[1]).read_text()


@pytest.fixture(scope="module")
def ptx_files(tmp_path_factory):
    """Every primitive, compiled for CUDA, which needs no GPU."""
    folder, cuda = tmp_path_factory.mktemp("ptx"), backend("cuda")
    graph, _ = graph_of([(op, s) for op in TABLE for s in samples(op, [float32, int64])[:1]])
    flags = (*cuda.flags, f"--iree-hal-dump-executable-binaries-to={folder}")
    compile_mlir(emit(lower(graph, cuda.machine), cuda.machine, cuda.device).text, cuda._replace(flags=flags))
    return sorted(folder.glob("*.ptx"))


def test_cuda_modules_compile_to_ptx(ptx_files):
    assert ptx_files
    for path in ptx_files:
        assert ".entry" in path.read_text()
        assert ".extern .func" not in path.read_text()  # nothing is left to link


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas, from the CUDA toolkit, is not on PATH")
def test_ptxas_accepts_them(ptx_files):
    for path in ptx_files:
        subprocess.run(["ptxas", "-arch=sm_90", path, "-o", path.with_suffix(".cubin")], check=True)
