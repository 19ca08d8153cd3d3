"""The waveform inversion, against the same code in PyTorch."""

import pytest
import torch
import waveform_inversion as example
from mirror import assert_same
from PIL import Image
from published import in_pytorch


def scan(step, state, xs, checkpoints):
    outputs = []
    for x in xs:
        state, y = step(state, x)
        outputs.append(y)
    return state, torch.stack(outputs)


def test_the_first_steps_are_pytorchs(monkeypatch):
    def first_steps(example):
        monkeypatch.setattr(example, "TIMES", 120)
        return example.fit(example.record(example.true_speed()), 2, checkpoints=10)

    monkeypatch.setattr(torch, "scan", scan, raising=False)
    (speed, losses), (expected, expected_losses) = first_steps(example), first_steps(in_pytorch(example))
    assert_same(speed, expected, 1e-5)
    assert losses == pytest.approx(expected_losses, rel=1e-3)


@pytest.mark.slow
def test_it_finds_the_lens_and_plots_it(tmp_path, capsys):
    example.main(["--output", str(tmp_path / "plot.png")])
    assert float(capsys.readouterr().out.split()[-1]) < 0.05
    assert Image.open(tmp_path / "plot.png").width > 1000
