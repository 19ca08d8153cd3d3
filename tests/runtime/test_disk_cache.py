import errno
import os
import subprocess

import numpy as np
import pytest
from building import build_pure

from compiled_grad.runtime import disk_cache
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
    (entry,) = tmp_path.iterdir()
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
    next(tmp_path.iterdir()).unlink()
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
