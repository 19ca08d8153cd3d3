"""Make the same calls of a C library or of WebAssembly as of a module, and compare what comes of them."""

import json
import os
import shutil
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

STRICT = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"
SANITIZED = "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
ARRAYS = {"bool": "Uint8", "int64": "BigInt64", "float16": "Uint16", "bfloat16": "Uint16"}


class Call(NamedTuple):
    """`outcome` is an error's message, or the results followed by the arguments that `written` numbers."""

    name: str
    sizes: tuple
    arguments: tuple
    outcome: str | list
    results: int
    written: tuple = ()


def require(*programs):
    for program in (x for x in programs if not shutil.which(x)):
        is_required = os.environ.get("COMPILED_GRAD_REQUIRE_TOOLCHAINS") == "1"
        (pytest.fail if is_required else pytest.skip)(f"{program} is not installed")


def run(folder, *command):
    """Without what is preloaded for Vulkan, which a sanitizer or an emulator would not take."""
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=300)
    output, errors = (x.decode(errors="replace").replace("\r\n", "\n") for x in (done.stdout, done.stderr))
    assert done.returncode == 0, output + errors
    return output


def build(folder, source, *flags, cc="cc"):
    """With the library in `folder / "net"`."""
    require(cc)
    (folder / "main.c").write_text(source)
    run(folder, cc, *flags, "main.c", *sorted(folder.glob("net/*.[coa]")), "-lm", "-pthread", "-o", "main")


# Each tensor is at an odd address, and ends where its allocation does.
_C = r"""#include <stdio.h>
#include <stdlib.h>
#include "net/net.h"
static void *fresh(size_t bytes) { return (char *)calloc(1, bytes + 1) + 1; }
static void *given(FILE *file, size_t bytes) {
  void *at = fresh(bytes);
  return fread(at, 1, bytes, file) == bytes ? at : NULL;
}
static void show(const void *at, size_t bytes) {
  for (size_t i = 0; i < bytes; i++) printf("%02x", ((const unsigned char *)at)[i]);
  printf(" ");
}
int main(void) {
  FILE *file = fopen("arguments", "rb");
  net *m = CREATE;
  if (!m) return puts(net_error(NULL)), 1;
  net_set_threads(m, 3);
  CALLS
  net_destroy(m);
  return fclose(file);
}"""


def c_program(folder, calls, create="net_create()"):
    def text(call):
        fails = isinstance(call.outcome, str)
        results = [1 << 16] * call.results if fails else [x.nbytes for x in call.outcome[: call.results]]
        tensors = [f"given(file, {x.nbytes})" for x in call.arguments] + [f"fresh({n})" for n in results]
        names = [f"t{n}" for n in range(len(tensors))]
        shown = [*names[len(call.arguments) :], *(names[n] for n in call.written)]
        sizes = [f'"{x}"' if isinstance(x, str) else str(x) for x in call.sizes]
        shows = (f"show({x}, {y.nbytes});" for x, y in zip(shown, [] if fails else call.outcome))
        return f"""{{ {"".join(f"void *{name} = {x}; " for name, x in zip(names, tensors))}
            if (net_{call.name}({", ".join(["m", *sizes, *names])})) printf("!%s", net_error(m));
            else {{ {" ".join(shows)} }}
            printf("\\f"); {"".join(f"free((char *){name} - 1); " for name in names)} }}"""

    (folder / "arguments").write_bytes(b"".join(x.tobytes() for call in calls for x in call.arguments))
    return _C.replace("CREATE", create).replace("CALLS", "\n".join(map(text, calls)))


_JS = """import fs from "node:fs";
import { create } from "./net/net.mjs";
const m = await create();
const bytes = (hex) => Uint8Array.from(Buffer.from(hex, "hex")).buffer;
const show = (x) => process.stdout.write(Buffer.from(x.buffer).toString("hex") + " ");
const files = {
  save_state: (path) => fs.writeFileSync(path, m.save_state()),
  save_trainable: (path) => fs.writeFileSync(path, m.save_state({ trainable: true })),
  load_state: (path) => m.load_state(fs.readFileSync(path)),
  load_partial: (path) => m.load_state(fs.readFileSync(path), { strict: false }),
};
for (const [name, sizes, given, written] of JSON.parse(fs.readFileSync("calls.json"))) {
  const tensors = given.map(([type, hex]) => new globalThis[type](bytes(hex)));
  try {
    const results = (files[name] ?? m[name])(...sizes, ...tensors) ?? [];
    [results, written.map((n) => tensors[n])].flat().forEach(show);
  } catch (error) {
    process.stdout.write("!" + error.message);
  }
  process.stdout.write("\\f");
}"""


def run_in_node(folder, calls):
    def tensor(x):
        return ARRAYS.get(x.dtype.name, x.dtype.name.capitalize()) + "Array", x.tobytes().hex()

    require("node")
    listed = [(x.name, x.sizes, list(map(tensor, x.arguments)), x.written) for x in calls]
    (folder / "calls.json").write_text(json.dumps(listed))
    (folder / "main.mjs").write_text(_JS)
    return run(folder, "node", "main.mjs")


def outcomes(output, calls):
    for text, call in zip(output.split("\f")[:-1], calls, strict=True):
        if text.startswith("!") or isinstance(call.outcome, str):
            yield text[1:] if text.startswith("!") else "no error"
        else:
            pairs = zip(text.split(" ")[:-1], call.outcome, strict=True)
            yield [np.frombuffer(bytes.fromhex(x), y.dtype).reshape(y.shape) for x, y in pairs]


def assert_same(output, calls, tolerance=1e-4):
    for number, (got, call) in enumerate(zip(outcomes(output, calls), calls)):
        label = f"call {number}, of {call.name}"
        if isinstance(got, str) or isinstance(call.outcome, str):
            assert isinstance(call.outcome, str) and call.outcome in got, f"{label}: {got}"
            continue
        for x, y in zip(got, call.outcome):
            np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=label)
