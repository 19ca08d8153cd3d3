"""`save` and `load`, against the safetensors library and against runs that were never interrupted."""

import argparse
import dataclasses
import io
import math
import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from mirror import assert_same

import compiled_grad as cg
from compiled_grad import nn

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.safetensors"


def round_trip(item):
    cg.save(item, file := io.BytesIO())
    return cg.load(io.BytesIO(file.getvalue()))


def test_plain_values_keep_their_types():
    item = {
        "a": [1, 2.5, -math.inf, None, True, "text", 2**80, (0.1, ()), b"\x00\xff", {3}],
        (1, 2): OrderedDict(b=cg.Size([2, 3]), tensor=cg.float16),
        7: {"dict": cg.device("cpu")},
    }
    assert repr(round_trip(item)) == repr(item)


def test_tensors_and_arrays_of_any_layout():
    base = np.arange(12.0).reshape(3, 4)
    x = cg.tensor(base)
    loaded = round_trip({"a": {"b": x.T}, "a.b": x[1:, ::2], "__metadata__": x[0, 3], "c": [x[:0], base.T]})
    got = [loaded["a"]["b"], loaded["a.b"], loaded["__metadata__"], *loaded["c"]]
    for part, expected in zip(got, [base.T, base[1:, ::2], base[0, 3], base[:0], base.T], strict=True):
        np.testing.assert_array_equal(np.asarray(part), expected, strict=True)
    assert isinstance(got[-1], np.ndarray)


def test_the_safetensors_library_reads_our_files_and_we_read_its(path):
    def samples(library):
        return {name: library.arange(3).to(getattr(library, name)) for name in DTYPES}

    def contents(tensors):
        return {name: (str(x.dtype).split(".")[1], x.tolist()) for name, x in tensors.items()}

    cg.save(samples(cg), path)
    assert contents(safetensors.torch.load_file(path)) == contents(samples(torch))
    safetensors.torch.save_file(samples(torch), path)
    assert contents(cg.load(path, map_location="cpu", weights_only=True)) == contents(samples(torch))


def test_tied_tensors_are_stored_once_and_stay_tied(path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    cg.save([model.state_dict(), model[0].weight], path)
    assert len(safetensors.torch.load_file(path)) == 1
    state, weight = cg.load(path)
    state["0.weight"].fill_(2)
    assert state["1.weight"].sum() == weight.sum() == 30
    assert isinstance(weight, nn.Parameter) and weight.requires_grad and not state["0.weight"].requires_grad


@pytest.mark.parametrize("lib", [cg, torch])
def test_a_conjugate_is_not_tied_to_its_base(lib):
    z = lib.tensor([1 + 2j])
    loaded = round_trip([z, z.conj(), z.imag, z.conj().imag])
    assert [x.item() for x in loaded] == [1 + 2j, 1 - 2j, 2, -2]


def test_a_path_through_a_file_is_named_as_it_was_given(path):
    path.touch()
    with pytest.raises(OSError) as caught:
        cg.save(1, path / "inner")
    assert caught.value.filename == str(path / "inner")


@pytest.mark.parametrize("write", [torch.save, lambda item, path: path.write_bytes(pickle.dumps(item))])
def test_a_pickle_is_refused_with_a_recipe_that_works(path, write):
    expected = torch.nn.BatchNorm1d(2).state_dict()
    write(expected, path)
    with pytest.raises(RuntimeError, match=r"(?s)is a pickle.*compiled_grad.save\(torch.load"):
        cg.load(path)
    cg.save(expected, path)
    assert_same(cg.load(path), expected, 0)


def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path):
    cg.save("old", path)
    with pytest.raises(TypeError, match=r"run\.0 is a Namespace"):
        cg.save({"run": [argparse.Namespace()]}, path)
    with pytest.raises(TypeError, match="activation is a function"):
        cg.save(nn.TransformerEncoderLayer(1, 1, 1, activation=lambda x: x), path)
    assert cg.load(path) == "old"


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def interrupt(descriptor):
        assert cg.load(path) == "old"
        raise KeyboardInterrupt

    cg.save("old", path)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cg.save(cg.ones(9), path)
    assert cg.load(path) == "old" and list(path.parent.iterdir()) == [path]


def test_a_damaged_or_newer_file_is_refused(path):
    cg.save({"x": cg.ones(3)}, path)
    whole = path.read_bytes()
    for damaged in [
        *(whole[:length] for length in range(len(whole))),
        whole.replace(b"[3]", b"[9]"),
        2 * whole,
    ]:
        with pytest.raises(RuntimeError, match="damaged"):
            cg.load(io.BytesIO(damaged))
    with pytest.raises(RuntimeError, match="format version 2"):
        cg.load(io.BytesIO(whole.replace(b'version":"1"', b'version":"2"')))


@pytest.mark.parametrize("wrap", [lambda step: step, cg.compile], ids=["uncompiled", "compiled"])
def test_a_resumed_run_continues_bit_for_bit(path, wrap):
    data = cg.utils.data.TensorDataset(cg.arange(24.0).reshape(8, 3).sin())

    def start(seed):
        cg.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
        optimizer = cg.optim.AdamW(model.parameters(), 0.1)
        scheduler = cg.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        def epoch():
            for (x,) in cg.utils.data.DataLoader(data, 4, shuffle=True):
                step(x)
                scheduler.step()

        return (model, optimizer, scheduler), epoch

    first, epoch = start(0)
    epoch()
    cg.save({"states": [part.state_dict() for part in first], "random": cg.get_rng_state()}, path)
    epoch()
    second, epoch = start(1)
    checkpoint = cg.load(path)
    for part, state in zip(second, checkpoint["states"]):
        part.load_state_dict(state)
    cg.set_rng_state(checkpoint["random"])
    epoch()
    assert_same([part.state_dict() for part in second], [part.state_dict() for part in first], 0)


def test_a_loaded_array_can_be_written(tmp_path):
    cg.save([np.ones(2)] * 2, tmp_path / "arrays")
    first, second = cg.load(tmp_path / "arrays")
    first[0] = 5
    assert second.tolist() == [5, 1]


def test_numpys_random_states():
    legacy, modern = np.random.RandomState(1), np.random.Philox(2)
    states = round_trip([legacy.get_state(), modern.state])
    expected = legacy.rand(), modern.random_raw()
    legacy.set_state(states[0])
    modern.state = states[1]
    assert (legacy.rand(), modern.random_raw()) == expected


@pytest.mark.parametrize("array", [np.ma.array([1, 2], mask=[0, 1]), np.array(["text"])])
def test_an_array_that_would_come_back_as_another_is_refused(array):
    with pytest.raises(cg.Error, match=r"MaskedArray|no arrays of <U4"):
        round_trip(array)


def test_a_tensor_that_another_tool_added_is_not_dropped(path):
    def extended(item):
        cg.save(item, path)
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        safetensors.torch.save_file({"0": torch.ones(1), "extra": torch.zeros(1)}, path, metadata)
        return cg.load(path)

    assert {key: x.item() for key, x in extended({0: cg.ones(1)}).items()} == {0: 1, "extra": 0}
    with pytest.raises(RuntimeError, match=r"`extra`.*no place"):
        extended([cg.ones(1)])


def test_map_location_keeps_ties_and_may_be_a_function(path, target):
    cg.save([weight := nn.Parameter(cg.ones(1)), weight.detach()], path)
    for where in (target, {"cpu": target}, lambda storage, location: storage.to(target)):
        first, second = cg.load(path, where)
        second.fill_(2)
        assert (first.device.type, first.item()) == (target, 2)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_the_permissions_of_a_file(path, mode):
    cg.save("old", path)
    path.chmod(mode)
    cg.save("new", path)
    assert (path.stat().st_mode & 0o777, cg.load(path)) == (mode, "new")


def test_a_file_that_may_not_be_written_is_not_replaced(path, monkeypatch):
    cg.save("old", path)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write any file
    with pytest.raises(PermissionError, match=path.name):
        cg.save("new", path)
    assert cg.load(path) == "old"


@dataclasses.dataclass
class Settings:
    gain: float


class Tied(nn.Module):
    _version = 3

    def __init__(self):
        self.settings, self.layer = Settings(2.0), nn.TransformerEncoderLayer(2, 1, 2, 0.0)
        self.again = nn.Sequential(self.layer, nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.again[1].weight = self.layer.linear1.weight

    def forward(self, x):
        return self.again(self.layer(x)) * self.settings.gain


def test_a_whole_model_loads_only_with_its_classes_trusted(tmp_path):
    model, x, path = Tied(), cg.randn(3, 2), tmp_path / "model"
    cg.save([cg.compile(model), model.state_dict()], path)
    with pytest.raises(RuntimeError, match=r"\.Tied`.*not been told"):
        cg.load(path)
    with pytest.raises(RuntimeError, match=r"\.Settings`.*not been told"):
        cg.load(path, weights_only=False)
    with cg.serialization.safe_globals([Tied, Settings]):
        loaded, state = cg.load(path)
    assert type(loaded) is Tied and cg.equal(loaded(x), model(x)) and state._metadata == {"": {"version": 3}}
    assert loaded.again[0] is loaded.layer and loaded.again[1].weight is loaded.layer.linear1.weight
    assert list(loaded.state_dict()) == list(state) and not cg.serialization.get_safe_globals()
