"""Forks, workers, exits and long runs: whatever could hang, kill or bloat a process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCENARIOS = ["workers", "fork_and_exit", "fork_during_a_trace", "exit_with_live_tensors", "many_steps"]


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
@pytest.mark.parametrize("name", SCENARIOS)
def test_it_ends_cleanly(name):
    script = Path(__file__).with_name("scenarios.py")
    command = [sys.executable, "-W", "ignore::DeprecationWarning", script, name]  # of a fork with threads
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            errors = process.communicate(timeout=180)[1]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with any child that hangs
            raise
    assert (process.returncode, errors) == (0, "")
