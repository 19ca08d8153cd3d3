"""What a C program sees of a library: its names, its memory, and the machines that it is for."""

import platform
import re
import tempfile

import numpy as np
import pytest
from libraries import SANITIZED, STRICT, build, require, run

import compiled_grad as cg
from compiled_grad.exporting.native.library import runtime_file
from compiled_grad.exporting.variants import CHECKED
from compiled_grad.files import safetensors

WEIGHT = np.arange(129 * 160, dtype=np.float32).reshape(129, 160) % 7
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
PRELUDE = """#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net/net.h"
static float x[40][129], y[40][160];
static void fill(void) { for (int i = 0; i < 40 * 129; i++) x[i / 129][i % 129] = 1; }
"""
PRODUCT = """int main(void) {
  net *m = net_create();
  if (!m) return puts(net_error(NULL)), 0;
  fill();
  assert(!net_product(m, *x, *y));
  printf("%s %g\\n", net_cpu(m), y[39][159]);
}"""


def product():
    weight = cg.tensor(WEIGHT)
    return {"product": (lambda x: x @ weight, (cg.ones(40, 129),))}


def test_instances_memory_and_bad_pointers(tmp_path):
    total = cg.zeros(())

    def add(int, self, **_):
        int.add_(self)
        return total.add_(1) * 1, self[0] * 1e-30

    functions = product() | {"prédire": (add, (cg.ones(2), cg.ones(2)))}
    cg.export(tmp_path / "net", functions, emit="c", cpu="host", weights=tmp_path / "w.safetensors")
    source = r"""#include <sys/wait.h>
    #include <unistd.h>
    size_t allocations;
    void __sanitizer_malloc_hook(const volatile void *at, size_t bytes) { allocations++; }
    static bool is_mapped(void) {
      char line[4096];
      bool found = false;
      FILE *maps = fopen("/proc/self/maps", "r");
      while (fgets(line, sizeof line, maps)) found |= strstr(line, "w.safetensors") != NULL;
      return fclose(maps), found;
    }
    #define SAYS(m, text) assert(strstr(net_error(m), text))
    int main(void) {
      assert(!net_create()); SAYS(NULL, "pass its path to net_create_from");
      assert(!net_create_from("absent")); SAYS(NULL, "absent: No such file");
      assert(!net_create_from(".") && !net_create_from(NULL) && !is_mapped());
      net *a = net_create_from("w.safetensors"), *b = net_create_from("w.safetensors");
      assert(is_mapped() && !*net_error(a) && !net_set_threads(a, 1000) && !net_set_threads(a, 2));
      float v[3] = {1, 2, 3}, w[2] = {1e-10f, 5}, count, small;
      size_t before = allocations;
      assert(before > 0);
      fill();
      assert(!net_product(a, *x, *y) && !net_pru00e9dire(a, v, w, &count, &small));
      assert(!net_pru00e9dire(a, v, w, &count, &small) && count == 2 && v[1] == 12 && allocations == before);
      volatile float tiny = 1e-30f;
      assert(small == 0 && tiny * 1e-10f != 0);  // it flushes denormals, and only during the call
      assert(net_pru00e9dire(a, v, v + 1, &count, &small) == NET_VALUE_ERROR);
      SAYS(a, "must not share memory");
      assert(net_product(a, NULL, *y) == NET_VALUE_ERROR); SAYS(a, "`x` of `product` is NULL");
      assert(net_product(NULL, *x, *y) && net_set_threads(a, 0) && net_save_state(a, NULL));
      assert(net_save_state(a, "absent/file") == NET_FILE_ERROR && net_save_state(a, "/dev/full"));
      assert(!net_save_state(a, "w.safetensors"));  // which both have mapped
      assert(!net_pru00e9dire(b, v, w, &count, &small) && count == 1 && !net_product(b, *x, *y));
      if (!fork()) {  // the child has no helpers
        float expected = y[39][159];
        y[39][159] = 0;
        int status = net_product(a, *x, *y);
        net_destroy(a);
        _exit(status || y[39][159] != expected);
      }
      int status;
      assert(wait(&status) > 0 && status == 0);
      net_destroy(a), net_destroy(b), net_destroy(NULL);
      assert(!is_mapped());
      printf("%g\n", y[39][159]);
    }"""
    (tmp_path / "w.safetensors").chmod(0o600)
    build(tmp_path, PRELUDE + source, *SANITIZED)
    assert float(run(tmp_path, "./main")) == WEIGHT[:, 159].sum()
    assert safetensors.read(tmp_path / "w.safetensors")["total"] == 2
    assert (tmp_path / "w.safetensors").stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.glob("*.partial"))


@on_x86
def test_the_best_code_that_fits_runs_and_a_new_library_leaves_no_old_object(tmp_path):
    require("qemu-x86_64")
    rows = {"longer": (lambda rows: rows + 1, (cg.ones(2),))}  # with no bound on its work
    cg.export(tmp_path / "net", product() | rows, emit="c", dynamic={"rows": {0: "n"}})
    assert "x86-64-v4" in (tmp_path / "net/net.h").read_text()
    build(tmp_path, PRELUDE + PRODUCT)
    for cpu, code in (("Nehalem", "v2"), ("Haswell", "v3"), ("Haswell,-xsave", "v2")):
        expected = f"x86_64:x86-64-{code} {WEIGHT[:, 159].sum():g}\n"
        assert run(tmp_path, "qemu-x86_64", "-cpu", cpu, "./main") == expected
    assert "cannot run the model's code" in run(tmp_path, "qemu-x86_64", "-cpu", "core2duo", "./main")
    cg.export(tmp_path / "net", product(), emit="c", cpu="x86-64-v4")
    assert sorted(path.name for path in tmp_path.glob("net/*.o")) == ["net.code0.o", "net.data.o"]


@on_x86
def test_a_small_model_carries_two_kinds_of_code_and_any_names_compile(tmp_path):
    def add(NET_STACK_BYTES, EINVAL, int):
        return NET_STACK_BYTES + EINVAL + int

    cg.export(tmp_path / "net", {"add": (add, (cg.ones(2),) * 3)}, emit="c")
    assert "on x86_64:x86-64-v3, x86_64:x86-64-v2." in (tmp_path / "net/net.h").read_text()
    call = "!net_add(net_create(), x[0], x[1], x[2], y[0]) && y[0][1] == 3"
    build(tmp_path, f"#include <errno.h>\n{PRELUDE}int main(void) {{ fill(); assert({call}); }}", *STRICT)
    run(tmp_path, "./main")


def test_the_runtime_knows_each_feature_that_code_may_need():
    known = re.findall(r'\{"([\w.-]+)", ', runtime_file("cpu.c"))
    assert sorted(known) == sorted(" ".join(CHECKED.values()).split())


@pytest.mark.slow
def test_two_libraries_in_one_cpp_program_built_by_cmake(tmp_path):
    require("cmake", "c++")
    cg.export(tmp_path / "net", product(), emit="c", cpu="host")
    cg.export(tmp_path / "my-other", {"main": (lambda: cg.ones(()) * 3, ())}, emit="c", cpu="host")
    (tmp_path / "main.cpp").write_text("""#include "net.h"
        #include "my_other.h"
        int main() { float y; return !net_create() || my_other_main(my_other_create(), &y) || y != 3; }""")
    (tmp_path / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.16)
        project(app CXX)
        add_subdirectory(net)
        add_subdirectory(my-other)
        add_executable(app main.cpp)
        target_link_libraries(app PRIVATE net my_other)""")
    run(tmp_path, "sh", "-ec", "cmake -B build . && cmake --build build && build/app")


@pytest.mark.parametrize(
    ("system", "cpu", "magic", "probe"),
    [
        ("windows", "x86_64:x86-64-v3", b"\x64\x86", b"__chkstk"),
        ("mingw", "x86_64:x86-64-v3", b"\x64\x86", b"___chkstk_ms"),
        ("macos", "aarch64:portable", b"\xcf\xfa\xed\xfe\x0c\0\0\x01", b""),
        ("android", "aarch64:portable", b"\x7fELF", b""),
    ],
)
def test_objects_for_other_systems(system, cpu, magic, probe, tmp_path):
    weight = cg.ones(512, 512)
    functions = {"product": (lambda x: x @ weight.T, (cg.ones(256, 512),))}  # with a large frame
    cg.export(
        tmp_path / "net", functions, emit="c", system=system, cpu=cpu, weights=tmp_path / "w.safetensors"
    )
    code = (tmp_path / "net/net.code0.o").read_bytes()
    assert code.startswith(magic) and b"cg_code0_net" in code and probe in code
    if system == "mingw":
        build(tmp_path, PRELUDE + PRODUCT, *STRICT, cc="x86_64-w64-mingw32-gcc")


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["destroy"], {}, "`net_destroy` in C, and the library itself has that name"),
        (["é", "u00e9"], {}, "`net_u00e9` in C, and `é` has that name"),
        (["cast"], {"name": "static"}, "C has another use"),
        (["local"], {"name": "thread"}, "`thread_local` in C, and C has that name"),
        (["t"], {"name": "key"}, "`key_t` in C, and C has that name"),
        (["f"], {"name": "main"}, "C has another use"),
        (["f"], {"name": "cg_slots"}, "begin with `cg`"),
        (["f"], {"name": "../up"}, "does not begin with a letter"),
        (["f"], {"system": "plan9"}, "no system 'plan9'"),
        (["f"], {"system": "windows", "cpu": "aarch64:portable"}, "no architecture 'aarch64' for windows"),
        (["f"], {"cpu": "z80"}, "no CPU 'z80'"),
        (["f"], {"targets": ["cpu", "vulkan"]}, "on the CPU alone"),
        (["f"], {"weights": "w.bin"}, "need a .safetensors file"),
        (["f"], {"emit": "rust"}, "`emit` cannot be 'rust'"),
        (["f"], {"emit": "vmfb", "name": "net"}, "only a library takes"),
        (["f"], {"emit": "wasm", "system": "linux"}, "only a C library"),
        (["f"], {"emit": "wasm", "cpu": "host"}, "the same for every `cpu`"),
        (["then"], {"emit": "wasm"}, "for a promise"),
    ],
)
def test_what_is_refused_writes_nothing(names, options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ValueError, match=re.escape(message)):
        cg.export(tmp_path / "net", dict.fromkeys(names, (cg.neg, (cg.ones(1),))), **{"emit": "c"} | options)
    assert not list(tmp_path.iterdir())


def test_the_users_own_files_are_not_replaced(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    with pytest.raises(ValueError, match=r"CMakeLists\.txt was not written by compiled_grad"):
        cg.export(tmp_path, product(), emit="c", cpu="host", name="net")
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("CMakeLists.txt", "project(mine)")]
