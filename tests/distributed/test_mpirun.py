"""Jobs of two ranks on this machine, under a real `mpirun`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import compiled_grad as cg

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples/data_parallel.py"
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",  # with the next line, shared memory and no network
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


@pytest.fixture
def mpirun(tmp_path):
    if not shutil.which("mpirun"):
        (pytest.fail if os.environ.get("COMPILED_GRAD_REQUIRE_MPI") == "1" else pytest.skip)("no mpirun")

    def run(ranks, *arguments, fails=False):
        command = ["mpirun", "-n", str(ranks), sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | OPEN_MPI, capture_output=True, text=True, timeout=300
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr if fails else done.stdout

    return run


def test_two_ranks(mpirun):
    assert mpirun(2, HERE / "ranks.py").count("passed") == 2


KILLED_IN_THE_THIRD_EPOCH = f"""
import os, runpy, signal
import compiled_grad.distributed as dist
from compiled_grad.utils.data import DistributedSampler

def set_epoch(sampler, epoch):
    sampler.epoch = epoch
    dist.barrier()  # the last epoch's checkpoint has been written
    if (sampler.rank, epoch) == (1, 2):
        os.kill(os.getpid(), signal.SIGKILL)

DistributedSampler.set_epoch = set_epoch
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def test_the_example_resumes_after_a_rank_is_killed_and_matches_one_rank(mpirun, tmp_path):
    options = "--epochs", 4, "--checkpoint"
    (tmp_path / "killed.py").write_text(KILLED_IN_THE_THIRD_EPOCH)
    assert "signal 9" in mpirun(2, "killed.py", *options, "two", fails=True)
    assert cg.load(tmp_path / "two")["epochs"] == 2
    assert mpirun(2, EXAMPLE, *options, "two").startswith("epoch 3 on 2 ranks")
    losses = [float(line.split()[-1]) for line in mpirun(1, EXAMPLE, *options, "one").splitlines()]
    assert losses[-1] < losses[0]
    one, two = (cg.load(tmp_path / name)["model"] for name in ("one", "two"))
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=1e-4)


@pytest.mark.parametrize(
    "rank_0, rank_1, says",
    [
        ("time.sleep(1000)", "1 / 0", "ZeroDivisionError"),
        ("dist.barrier()", "sys.exit(0)", "rank 0 is at a barrier, and rank 1 has ended"),
    ],
)
def test_a_rank_that_ends_early_ends_the_job(mpirun, rank_0, rank_1, says):
    code = "import sys, time, compiled_grad.distributed as dist; dist.init_process_group()"
    assert says in mpirun(2, "-c", f"{code}; {rank_1} if dist.get_rank() else {rank_0}", fails=True)


def test_mistakes_in_starting():
    with pytest.raises(ValueError, match="init_process_group"):
        cg.nn.parallel.DistributedDataParallel(cg.nn.Linear(1, 1))
    with pytest.raises(NotImplementedError, match="no backend 'gloo'"):
        cg.distributed.init_process_group("gloo")


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [0, 1, 6, 7])
def test_the_sampler_deals_as_pytorchs_does(size, drop_last):
    for rank in range(3):
        ours, theirs = (
            library.utils.data.DistributedSampler(range(size), 3, rank, False, drop_last=drop_last)
            for library in (cg, torch)
        )
        assert list(ours) == list(theirs) and len(ours) == len(theirs)


def test_shuffled_shares_cover_the_data_and_change_with_the_epoch():
    samplers = [cg.utils.data.DistributedSampler(range(30), 3, rank) for rank in range(3)]
    shares = list(map(list, samplers))
    assert sorted(index for share in shares for index in share) == list(range(30))
    samplers[0].set_epoch(1)
    assert list(samplers[0]) != shares[0] and list(samplers[1]) == shares[1]
