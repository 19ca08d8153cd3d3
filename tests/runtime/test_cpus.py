"""Code never runs on a CPU that lacks a feature which it may use."""

import subprocess
from pathlib import Path

import iree._runtime_libs
import pytest

import compiled_grad as cg
from compiled_grad.exporting.variants import CHECKED, variants
from compiled_grad.passes import target as machines
from compiled_grad.runtime import building, cpus

ANSWER = '{{cpu = "{}", cpu_features = "{}", target_triple = "x86_64-unknown-unknown-eabi-elf"}}'


@pytest.fixture
def find_host(monkeypatch, tmp_path):
    """Finds the CPU of one of several machines that share a cache. With no answer, LLVM must not be asked."""
    monkeypatch.setenv("COMPILED_GRAD_CACHE", str(tmp_path))

    def find(fingerprint, *answer):
        monkeypatch.setattr(cpus, "_fingerprint", lambda: fingerprint)
        monkeypatch.setattr(cpus, "describe_device", lambda *_: ANSWER.format(*answer).encode())
        return cpus.find_cpu("host")

    return find


def test_machines_that_share_a_cache_get_code_of_their_own(find_host, monkeypatch):
    amd = find_host("AuthenticAMD", "znver3", "+avx2,+fma,+f16c,+sse4a")
    intel = find_host("GenuineIntel", "skylake", "+avx2,+fma,+f16c,-sse4a")
    assert (find_host("AuthenticAMD"), find_host("GenuineIntel")) == (amd, intel)
    assert amd.machine == intel.machine == machines.AVX2

    monkeypatch.setattr(building, "compile_mlir", lambda text, backend, shared: (" ".join(backend.flags), 0))
    graph = cg.trace(cg.neg, cg.ones(4))
    codes = [building.build(graph, cpu.backend, (), False).code for cpu in (amd, intel, amd)]
    assert [("=znver3" in code, "+sse4a" in code) for code in codes] == [
        (True, True),
        (False, False),
        (True, True),
    ]


def test_an_emulated_cpu_is_not_taken_for_the_real_one(find_host, monkeypatch):
    find_host("AuthenticAMD", "znver3", "")
    monkeypatch.setattr(cpus.platform, "machine", lambda: "emulated")
    assert find_host("AuthenticAMD", "generic", "").name == "generic"


def test_a_machine_without_a_fingerprint_always_asks(find_host):
    assert [find_host("", name, "").name for name in ("znver3", "skylake")] == ["znver3", "skylake"]


def test_a_feature_that_a_virtual_machine_hides_is_not_used(find_host):
    cpu = find_host("a guest", "icelake-server", "+avx2,+avx512vl,+f16c,+fma,+avx2,-avx512vl")
    assert cpu.machine == machines.AVX2 and "-avx512vl" in cpu.backend.flags[-1]


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="it reads /proc")
def test_the_fingerprint_has_the_features_and_not_the_clock():
    fields = {line.split(":")[0].strip() for line in cpus._fingerprint().splitlines()}
    assert fields >= {"vendor_id", "model", "flags"} or fields >= {"CPU implementer", "CPU part", "Features"}
    assert not fields & {"cpu MHz", "bogomips", "BogoMIPS"}


def test_an_export_uses_no_feature_that_it_cannot_check():
    """LLVM would shift bytes with GFNI, which a Skylake lacks, though it has all else that can be checked."""
    (variant,) = variants(["cpu"], "x86_64:alderlake", False)
    features = variant.backend.flags[-1].partition("=")[2].split(",")
    assert {"-gfni", "-avxvnni", "+avx2", "+bmi2"} <= set(features)
    assert all(map(cpus.find_cpu("skylake", "x86_64").has, (x[1:] for x in features if x[0] == "+")))


def test_iree_knows_the_features_that_an_export_asks_for():
    listing = subprocess.check_output(
        [Path(iree._runtime_libs.__file__).with_name("iree-cpuinfo")], text=True
    )
    assert set(CHECKED[cpus.find_cpu("host").architecture].split()) <= set(listing.split())
