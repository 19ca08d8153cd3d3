"""The ResNet example, with the published weights, against the same code in PyTorch."""

import re

import pytest
import resnet18
import safetensors.torch
import torch
from matplotlib.cbook import get_sample_data
from mirror import assert_same
from PIL import Image
from published import download, in_pytorch

import compiled_grad as cg

PORTRAIT = get_sample_data("grace_hopper.jpg", asfileobj=False)
BOW_TIE, SUIT, MILITARY_UNIFORM = 457, 834, 652


@pytest.fixture(scope="module")
def weights():
    return safetensors.torch.load_file(*download(resnet18.REPOSITORY, "model.safetensors"))


def test_it_sees_what_the_admiral_wears(weights, tmp_path, capsys):
    resnet18.main([str(PORTRAIT), "--output", str(tmp_path / "map.png")])
    likeliest = map(int, re.findall(r"class (\d+)", capsys.readouterr().out)[:3])
    assert set(likeliest) == {BOW_TIE, SUIT, MILITARY_UNIFORM}
    assert Image.open(tmp_path / "map.png").getextrema()[1] == 255


@pytest.mark.slow
def test_logits_gradients_and_running_statistics(weights):
    def train(library, model, wrap):
        @wrap
        def step(pictures, labels):
            logits = model(pictures)
            library.nn.functional.cross_entropy(logits, labels).backward()
            return logits

        logits = step(pictures, torch.tensor([3, 652]))
        return logits, [p.grad for p in model.parameters()], list(model.buffers())

    example = in_pytorch(resnet18)
    pictures = example.read_picture(PORTRAIT)[0, :, 80:144, 48:176].unflatten(2, (2, 64)).permute(2, 0, 1, 3)
    (reference := example.ResNet18()).load_state_dict(weights)
    expected = train(torch, reference, lambda step: step)
    assert_same(train(cg, resnet18.pretrained(), cg.compile), expected, 1e-3)
