"""HIP and Metal, for which nothing here can run code."""

import re

import pytest

import compiled_grad as cg
from compiled_grad.exporting.manifest import unseal


def step(x, scale):
    return (x @ x.T * scale).softmax(1).argmax(1)


def test_a_module_holds_code_for_amd_and_apple(tmp_path):
    cg.export(
        path := tmp_path / "m.vmfb", {"f": (step, (cg.ones(9, 5), 0.5))}, targets=["hip:gfx1100", "metal"]
    )
    assert unseal(path)[1]["targets"] == {"hip": ["gfx1100"], "metal": ["metal-msl-fb"]}
    data = path.read_bytes()
    assert re.search(rb"amd-amdhsa-[-a-z]*gfx1100", data) and b"threadgroup_barrier" in data
    assert not re.search(rb"\bdouble\b", data)


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["metal"], "float64 tensors"), (["hip", "hip:gfx90a"], "only one"), (["hip:gfx999"], "AMD's gfx999")],
)
def test_refusals(targets, message, tmp_path):
    with pytest.raises(cg.Error, match=message):
        cg.export(tmp_path / "m.vmfb", {"f": (cg.neg, (cg.ones(3).double(),))}, targets=targets)


def test_compile_does_not_offer_them():
    with pytest.raises(ValueError, match="only export has the target 'hip'"):
        cg.compile(cg.neg, target="hip")
