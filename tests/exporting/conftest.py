import subprocess
from pathlib import Path

import iree._runtime_libs
import pytest

import compiled_grad as cg


@pytest.fixture
def export(tmp_path):
    """Exports for the host alone, which is quickest, and returns the file."""

    def run(functions, **options):
        cg.export(tmp_path / "model.vmfb", functions, **{"cpu": "host"} | options)
        return tmp_path / "model.vmfb"

    return run


@pytest.fixture(scope="session")
def stock():
    """Runs IREE's own iree-run-module."""
    program = Path(iree._runtime_libs.__file__).with_name("iree-run-module")

    def run(path, function, *flags, device="local-sync", command=(program,)):
        flags = (f"--module={path}", f"--function={function}", f"--device={device}", *flags)
        return subprocess.run([*command, *flags], capture_output=True, text=True, cwd=path.parent)

    return run
