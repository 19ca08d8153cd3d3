"""The example of a flow whose start is fitted."""

import pytest
import spectral_flow
from mirror import assert_same
from PIL import Image
from published import in_pytorch


def test_a_step_and_its_gradient_are_pytorchs():
    def step(example):
        state = example.true_state().requires_grad_()
        spectrum = example.step(0, example.torch.fft.rfft2(state, norm="forward"))
        spectrum.abs().square().sum().backward()
        return example.torch.view_as_real(spectrum), state.grad * 100

    assert_same(step(spectral_flow), step(in_pytorch(spectral_flow)), 1e-5)


@pytest.mark.slow
def test_it_finds_the_start_and_plots_it(tmp_path, capsys):
    spectral_flow.main(["--output", str(tmp_path / "plot.png")])
    assert float(capsys.readouterr().out.split()[-1]) < 0.05
    assert Image.open(tmp_path / "plot.png").width > 1000
