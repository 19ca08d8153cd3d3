"""The stencil example, against the same code in PyTorch."""

import pytest
import stencil
from mirror import assert_same
from PIL import Image
from published import in_pytorch


def test_the_first_steps_are_pytorchs():
    def first_steps(example):
        history = example.solve(example.true_speed())
        return history, *example.fit(history[:, example.SENSORS], 5)

    *tensors, losses = first_steps(stencil)
    *expected_tensors, expected_losses = first_steps(in_pytorch(stencil))
    assert_same(tensors, expected_tensors, 1e-4)
    assert losses == pytest.approx(expected_losses, rel=1e-4)


def test_it_finds_the_true_speed_and_plots_it(tmp_path, capsys):
    stencil.main(["--output", str(tmp_path / "plot.png")])
    assert float(capsys.readouterr().out.split()[-1]) < 0.01
    assert Image.open(tmp_path / "plot.png").width > 1000
