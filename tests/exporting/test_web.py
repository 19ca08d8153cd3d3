"""What JavaScript sees of a library, in Node and in the example's page."""

import functools
import http.server
import shutil
import sys
import threading
from pathlib import Path

import pytest
from libraries import require, run

import compiled_grad as cg

SCRIPT = r"""import assert from "node:assert/strict";
import fs from "node:fs";
import { create } from "./net/net.mjs";
const [a, b] = [await create(), await create({ wasm: fs.readFileSync("net/net.wasm") })];
const [x, half] = [new Float32Array([1, 2]), new Uint16Array([0x3c00])];
assert.deepEqual(a.delete(x, [1, 0n], 3, half), [new Float32Array([12, 6]), new Float32Array([1])]);
assert.deepEqual(x, new Float32Array([2, 4]));
assert.deepEqual([a.state(), b.state()], [1, 0].map((n) => new Map([["calls", new Float32Array([n])]])));
const refused = (message, ...given) =>
  assert.throws(() => a.delete(...given), { name: "TypeError", message });
refused(/takes \(x, this, scale, half\)/, x);
refused(/`x` of `delete` must be a Float32Array/, [1, 2], [0, 1], 1, half);
refused(/must be a BigInt64Array/, x, new Int32Array(2), 1, half);
refused(/must be a BigInt64Array/, x, ["0", "1"], 1, half);
refused(/must be a BigInt64Array/, x, Array(2), 1, half);
refused(/must have 2 elements, and has 3/, x, [0, 1, 0], 1, half);
for (const bad of [0.5, NaN, 2n ** 63n]) refused(/is no int64/, x, [0, bad], 1, half);
refused(/must be a Uint16Array/, x, [0, 1], 1, [1]);
refused(/must not share memory/, x, [0, 1], 1, new Uint16Array(x.buffer, 2, 1));
assert.throws(() => a.delete(x, [0, 2], 1, half), { name: "RangeError", kind: "index", message: /x 2 / });
assert.deepEqual([x, a.state().get("calls")], [new Float32Array([2, 4]), new Float32Array([1])]);
assert.deepEqual((await create({ weights: a.save_state() })).state(), a.state());
await assert.rejects(create({ wasm: "old/net.wasm" }), /of another export/);
await assert.rejects(create({ weight: "misspelled" }), /at most these keys/);
await assert.rejects(create({ weights: "absent" }), /ENOENT/);
"""


def test_arguments_are_converted_or_refused(tmp_path):
    require("node")
    calls = cg.zeros(())

    def function(x, this, scale, half):
        calls.add_(1)
        return x.mul_(2)[this] * scale, half.float()

    example = cg.ones(2), cg.arange(2), 1.5, cg.ones(1, dtype=cg.float16)
    cg.export(tmp_path / "net", {"delete": (function, example)}, emit="wasm")
    cg.export(tmp_path / "old", {"delete": (cg.neg, example[:1])}, emit="wasm", name="net")
    (tmp_path / "main.mjs").write_text(SCRIPT)
    run(tmp_path, "node", "main.mjs")
    assert (
        '"delete"(x: Float32Array, _this: BigInt64Array | Numbers, scale: Float64Array | Numbers, '
        "half: Uint16Array): [Float32Array, Float32Array];"
    ) in (tmp_path / "net/net.d.mts").read_text()


@pytest.fixture
def address(tmp_path):
    require("chromium")
    shutil.copytree(Path(__file__).parents[2] / "examples/web", tmp_path, dirs_exist_ok=True)
    run(tmp_path, sys.executable, "export.py")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_the_page_learns_the_points_that_are_drawn(address, monkeypatch):
    from playwright.sync_api import sync_playwright

    monkeypatch.delenv("LD_PRELOAD", raising=False)
    corners = [("Blue", 100, 100), ("Blue", 340, 340), ("Orange", 100, 340), ("Green", 340, 100)]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        page.get_by_text("No points yet").wait_for()
        for colour, x, y in corners:
            page.get_by_label(colour, exact=True).check()
            page.locator("canvas").click(position={"x": x, "y": y})
        page.wait_for_function(r"/^4 points.*loss 0\.00/.test(document.querySelector('#status').textContent)")
        for colour, x, y in corners:  # beside each point, the picture has its colour
            pixel = f"(canvas) => [...canvas.getContext('2d').getImageData({x + 15}, {y}, 1, 1).data]"
            red, green, blue, _ = page.locator("canvas").evaluate(pixel)
            assert max((red, "Orange"), (green, "Green"), (blue, "Blue"))[1] == colour
        page.get_by_role("button").click()
        page.get_by_text("No points yet").wait_for()
        assert errors == []
