import errno
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from building import build_pure

import compiled_grad as cg
from compiled_grad.runtime import building, disk_cache
from compiled_grad.runtime.executable import Executable


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """A function that runs one small graph, and says whether that started the compiler."""
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))
    calls, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: calls.append(args) or run(*args, **kwargs))

    def negate():
        calls.clear()
        x = np.array([1, 2], np.float32)
        assert Executable(build_pure(lambda x: [-x], x), "cpu")(x)[0].tolist() == [-1, -2]
        return bool(calls)

    return negate


def test_a_damaged_entry_is_compiled_again_and_replaced(compiles, tmp_path):
    assert [compiles(), compiles()] == [True, False]
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert [compiles(), compiles()] == [True, False]


def test_a_read_only_folder_is_read_and_is_no_error(compiles, monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    compiles()
    # File modes would not stop root, whom containers run tests as.
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(disk_cache.tempfile, "NamedTemporaryFile", refuse)
    assert not compiles()
    for entry in tmp_path.iterdir():
        entry.unlink()
    assert [compiles(), compiles()] == [True, True]


def test_a_folder_that_cannot_be_made_is_no_error(compiles, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path / "file" / "cache"))
    assert compiles()


def test_the_least_recently_used_entry_goes_first(monkeypatch, tmp_path):
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2500)
    for age, key in enumerate("ab"):
        disk_cache.save(key, bytes(1000))
        os.utime(tmp_path / f"{key}.module", (age, age))
    disk_cache.load("a")
    disk_cache.save("c", bytes(1000))
    assert [key for key in "abc" if disk_cache.load(key)] == ["a", "c"]


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    """The graphs that have gone through the passes."""
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))
    graphs, lower = [], building.lower
    monkeypatch.setattr(
        building, "lower", lambda graph, machine: graphs.append(graph) or lower(graph, machine)
    )
    return graphs


def test_a_known_graph_skips_the_passes_and_its_errors_name_their_own_line(lowered):
    def first(x, i):
        return x.exp().flip(0)[i] * cg.tensor([1.0, 2.0])

    def second(x, i):
        return x.exp().flip(0)[i] * cg.tensor([1.0, 2.0])

    for function in (first, second):
        compiled = cg.compile(function, dynamic={"x": {0: "n"}})
        assert compiled(cg.zeros(500), cg.tensor([0, 499])).tolist() == [1, 2]
        with pytest.raises(IndexError, match=rf"test_disk_cache.py:{function.__code__.co_firstlineno + 1}\n"):
            compiled(cg.zeros(3), cg.tensor([0, 499]))
    assert len(lowered) == 1


def test_graphs_that_differ_in_a_constant_do_not_share_an_entry(lowered):
    for last in (0.0, -0.0, 2.0):
        data = [1.0] * 2000 + [last]
        assert repr(cg.compile(lambda x, data=data: x * cg.tensor(data))(cg.ones(1))[-1].item()) == repr(last)


def test_an_edit_of_a_pass_runs_the_passes_again(lowered, compiles, monkeypatch):
    assert compiles()
    read = Path.read_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.stem == "simplify"))
        edited = disk_cache.digest_of_sources("ir", "passes")
    monkeypatch.setattr(building, "_SOURCES", edited)
    assert not compiles()  # the MLIR is the same
    assert len(lowered) == 2
