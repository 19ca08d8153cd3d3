import subprocess
import sys

import pytest


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_importing_the_package_or_its_command_loads_nothing_heavy():
    assert run("import compiled_grad.cli, sys; print(*{'numpy', 'iree', 'lark'} & set(sys.modules))") == "\n"


def test_using_tensors_loads_neither_the_compiler_nor_the_parser():
    code = "import compiled_grad as cg, sys; cg.ones(1); print(*{'iree.compiler', 'lark'} & set(sys.modules))"
    assert run(code) == "\n"


@pytest.mark.parametrize("part", ["nn.functional", "optim", "autograd", "utils.data", "func", "distributed"])
def test_any_part_may_be_imported_first(part):
    code = f"import compiled_grad.{part}; from compiled_grad.ops.creation import ones"
    code += "; x = ones(1, requires_grad=True)"
    assert run(f"{code}; (x.pin_memory() * 2).backward(); print(x.grad)") == "tensor([2.])\n"
