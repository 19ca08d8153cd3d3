"""The first lines of real scripts."""

import importlib
import struct
import tomllib
from pathlib import Path

import pytest

import compiled_grad as torch


@pytest.mark.parametrize(
    "path",
    [
        "nn.modules.module.Module",
        "nn.modules.loss._Loss",
        "nn.modules.batchnorm._BatchNorm",
        "nn.modules.conv._ConvNd",
        "nn.parameter.Parameter",
        "nn.init.xavier_uniform_",
        "nn.utils.rnn.pad_sequence",
        "nn.utils.clip_grad.clip_grad_norm_",
        "optim.adamw.AdamW",
        "optim.radam.RAdam",
        "optim.optimizer.Optimizer",
        "optim.lr_scheduler._LRScheduler",
        "utils.data.dataloader.DataLoader",
        "utils.data.dataset.Dataset",
        "utils.data.sampler.BatchSampler",
        "distributions.normal.Normal",
        "distributions.categorical.Categorical",
        "backends.cudnn.benchmark",
        "backends.cuda.matmul",
        "cuda.amp.GradScaler",
        "random.manual_seed",
        "utils.data.distributed.DistributedSampler",
        "autograd.Variable",
        "autograd.set_detect_anomaly",
        "onnx.export",
        "nn.modules.sparse.Embedding",
        "distributed.init_process_group",
        "nn.parallel.DistributedDataParallel",
    ],
)
def test_pytorchs_import_paths(path):
    module, _, name = path.rpartition(".")
    for library in ("torch", "compiled_grad"):
        assert hasattr(importlib.import_module(f"{library}.{module}"), name)


without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@without_a_gpu
def test_a_script_that_looks_for_a_gpu_stays_on_the_cpu():
    torch.cuda.manual_seed_all(0)
    torch.set_float32_matmul_precision("high")
    assert not (
        torch.cuda.is_available() or torch.backends.mps.is_available() or torch.accelerator.is_available()
    )
    assert repr(torch.ones(1).pin_memory().to("cpu", non_blocking=True).device) == "device(type='cpu')"


@without_a_gpu
@pytest.mark.parametrize("move", [lambda x: x.cuda(), lambda x: x.to("cuda:0"), lambda x: x.to(0)])
def test_a_script_that_insists_on_a_gpu_is_told_that_there_is_none(move):
    with pytest.raises(RuntimeError, match="there is no cuda device"):
        move(torch.nn.Linear(1, 1))


def test_a_variable_is_a_new_leaf_in_the_same_memory():
    x = torch.ones(2)
    variable = torch.autograd.Variable(x, requires_grad=True)
    x += 1
    assert variable.tolist() == [2, 2] and variable.requires_grad and not x.requires_grad
    assert isinstance(x, torch.autograd.Variable)


def test_wrappers_for_speed_leave_a_module_as_it_is():
    with torch.device("cpu"):
        model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 3)
    wrapped = torch.nn.DataParallel(torch.jit.script(model))
    assert wrapped(torch.ones(1)).tolist() == [3] and list(wrapped.state_dict()) == ["module.weight"]
    assert torch.compile(model)._orig_mod is model


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    assert torch.__version__ == project["version"]


def test_arithmetic_on_a_size_gives_a_size():
    shape = torch.ones(2, 3).shape
    assert [x.numel() for x in (shape + (5,), (5,) + shape, shape * 2)] == [30, 30, 36]


def test_the_default_tensor_type():
    try:
        torch.set_default_tensor_type("torch.DoubleTensor")
        assert torch.ones(1).dtype is torch.float64
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


def test_tensorboard_takes_tensors(tmp_path):
    from compiled_grad.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(tmp_path)) as writer:
        writer.add_scalar("loss", torch.tensor(0.3, requires_grad=True) * 2, 1)
    assert struct.pack("<f", 0.6) in next(tmp_path.iterdir()).read_bytes()


@pytest.mark.parametrize("has_gpu", [False, True])
def test_seeding_the_gpu_counts_only_where_there_is_one(has_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    torch.manual_seed(1)
    torch.cuda.manual_seed_all(2)
    assert torch.initial_seed() == (2 if has_gpu else 1)
