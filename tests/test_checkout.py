"""A checkout in which Git has made no links, as on Windows. `.ci/run` installs one."""

import shutil
import subprocess
import sys
from pathlib import Path

from compiled_grad.runtime.disk_cache import digest_of_sources

ROOT = Path(__file__).parent.parent
PROGRAM = """\
import compiled_grad as cg
from compiled_grad.ir.context import is_library_file
from compiled_grad.passes import simplify
from compiled_grad.runtime.disk_cache import digest_of_sources

print(simplify.__file__, is_library_file(simplify.__file__), digest_of_sources("ir", "passes"))
print(cg.trace(lambda x: x.exp(), cg.ones(1)))
"""


def test_it_runs_and_tells_the_users_lines_from_its_own(tmp_path):
    for name in ("ir", "passes"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copytree(
        ROOT / "compiled_grad", tmp_path / "compiled_grad", ignore=shutil.ignore_patterns("ir", "passes")
    )
    for name in ("ir", "passes"):
        (tmp_path / "compiled_grad" / name).write_text(f"../{name}")
    (tmp_path / "iris.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, "-E", "iris.py"], cwd=tmp_path, capture_output=True, text=True)
    first, _, graph = done.stdout.partition("\n")
    assert first == f"{tmp_path / 'passes/simplify.py'} True {digest_of_sources('ir', 'passes')}", done.stderr
    assert "iris.py:7" in graph
