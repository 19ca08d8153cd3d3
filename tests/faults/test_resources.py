"""Memory and disk that run out. `runtime/test_disk_cache.py` has the folders that cannot be written."""

import errno
import tempfile

import pytest

import compiled_grad as cg
from compiled_grad.runtime import device

HUGE = 1 << 24  # its square is beyond any address space


@pytest.mark.parametrize(
    "allocate",
    [
        lambda x: cg.zeros(HUGE, HUGE),
        lambda x: cg.empty(HUGE, HUGE, HUGE),
        lambda x: cg.randn(HUGE, HUGE),
        lambda x: cg.arange(HUGE * HUGE),
        lambda x: x[0].expand(HUGE, HUGE) + 1,
        lambda x: x[0].expand(HUGE, HUGE).contiguous(),
        lambda x: x.repeat(HUGE, HUGE),
    ],
)
@pytest.mark.parametrize("mode", [lambda function: function, cg.compile], ids=["uncompiled", "compiled"])
def test_an_allocation_beyond_memory_is_an_error_at_its_line(allocate, mode):
    x = cg.ones(2)
    with pytest.raises(RuntimeError, match=rf"test_resources\.py:{allocate.__code__.co_firstlineno}\n"):
        mode(allocate)(x)
    assert (x + 1).tolist() == [2, 2]


def test_a_call_whose_buffers_cannot_be_had_changes_nothing(monkeypatch):
    count = cg.zeros(())
    step = cg.compile(lambda x: x + count.add_(1))
    assert step(cg.ones(77)).sum() == 2 * 77
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
        patch.setattr(device, "_padded_bytes", lambda type: HUGE * HUGE)
        step(cg.ones(77))
    assert count == 1 and step(cg.ones(77)).sum() == 3 * 77


def test_a_full_cache_folder_is_no_error_and_gets_no_litter(monkeypatch, tmp_path):
    def full(data):
        raise OSError(errno.ENOSPC, "No space left on device")

    def on_a_full_disk(*args, create=tempfile.NamedTemporaryFile, **options):
        file = create(*args, **options)
        file.write = full
        return file

    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", on_a_full_disk)
    assert cg.compile(lambda x: -x)(cg.ones(2)).tolist() == [-1, -1]
    assert not list(tmp_path.iterdir())
