"""What a hand-written text means."""

import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from compiled_grad.ir import interpret, parse, parse_file
from compiled_grad.ir.errors import RangeError
from compiled_grad.ir.graph import PRIMITIVES
from compiled_grad.ir.specialize import specialize
from compiled_grad.ir.text.signatures import signature_of
from compiled_grad.passes.autodiff import differentiate
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests" / "data" / "version1.cg"
REFERENCE = (ROOT / "docs" / "text-form.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```cg\n(.*?)```", REFERENCE, re.DOTALL)


def graph_of(inputs, *statements):
    return parse("\n".join(["version 2", f"graph({inputs}) {{", *statements, "}"]))


def assert_is_sample(graph):
    total = np.ones(3, np.float32)
    y, picked = interpret(graph, np.float32([[0, 1, 2], [3, 4, 5]]), total, np.array(2))
    assert y.tolist() == [[0, 0.5, 20], [3, 0.5, 50]]
    assert picked.tolist() == [20, 50]
    assert total.tolist() == [1 + 4 * 3, 1 + 4 * 1, 1 + 4 * 70]


def test_a_file_of_version_1_opens():
    assert_is_sample(parse_file(SAMPLE))


def test_version_1_takes_a_loops_results_one_by_one():
    text = """version 1
    graph(%x: float32[2], %y: float32[2]) {
      %loop = iterate %x, %y, times=3 with (%a, %b) {
        %sum = add %a, %b
        store %b, %sum
      }
      %last = carried %loop, position=1, type=float32[2]
      %again = carried %loop, position=1, type=float32[2]
      return %last, %again
    }"""
    for graph in (parse(text), parse(str(parse(text))), lower(parse(text), AVX2)):
        assert [x.tolist() for x in interpret(graph, *np.float32([[1, 2], [10, 20]]))] == [[13, 26]] * 2


def test_a_file_of_version_2_opens():
    graph = parse_file(SAMPLE.with_name("version2.cg"))
    options = {name: x for name, x in parse(str(graph)).nodes[0].attrs.items() if name != "body"}
    assert repr(options) == repr({"name": "centre", "axes": (1,), "gain": -2.5, "is_exact": True})
    for stage in (graph, lower(graph, AVX2)):
        total = np.ones(3, np.float32)
        centred, peak = interpret(stage, np.float32([[0, 1, 5], [3, 6, 0]]), total)
        assert (centred.tolist(), peak.tolist()) == ([[-2, 0.5, 3], [0, 0.5, -3]], [3, 6, 5])
        assert total.tolist() == [7, 13, 11]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("  ", "\t"),
        lambda text: "\n \n" + text.replace("\n", " \n\t\n# é\n"),
        lambda text: text.rstrip(),
        lambda text: text + "# the end",
        lambda text: text.replace("[1, -2.5, 1e1]", "[\n1,  # one\n-2.5,\n1e1,\n]"),
    ],
)
def test_other_ways_to_save_a_file_read_the_same(change, tmp_path):
    text = change(SAMPLE.read_text(encoding="utf-8"))
    (tmp_path / "saved.cg").write_bytes(text.encode())
    assert_is_sample(parse_file(tmp_path / "saved.cg"))
    assert_is_sample(parse(text))


def test_a_later_error_quotes_the_line_of_the_text():
    graph = parse(SAMPLE.read_text(encoding="utf-8").replace("\n", "\r\n"), "in memory")
    with pytest.raises(RangeError, match=r'column 7 is "out of range"\n --> in memory:6\n6 \| check %ok'):
        interpret(graph, np.ones((2, 3), np.float32), np.ones(3, np.float32), np.array(7))


def random_entry(rng):
    def bound():
        return rng.choice(["", "", rng.randint(-7, 7)])

    step = rng.choice(["", "", ":", ":1", ":2", ":3", ":-1", ":-2", ":9"])
    return rng.choice([str(rng.randint(-5, 4)), "...", "None", *[f"{bound()}:{bound()}{step}"] * 4])


def test_subscripts_mean_what_they_do_in_numpy():
    rng, x = random.Random(0), np.arange(60).reshape(3, 4, 5)
    for _ in range(1000):
        subscript = ", ".join(random_entry(rng) for _ in range(rng.randint(1, 4)))
        try:
            expected = eval(f"x[{subscript}]", {"x": x})
        except IndexError:
            with pytest.raises(IndexError):
                graph_of("%x: int64[3, 4, 5]", f"return %x[{subscript}]")
        else:
            (result,) = interpret(graph_of("%x: int64[3, 4, 5]", f"return %x[{subscript}]"), x)
            assert_array_equal(result, expected, subscript, strict=True)


@pytest.mark.parametrize(
    "subscript", ["1:", ":-1", "-1", "0", "::-1", "n - 1", "-n", ":n + 5", ":0:-1", "n:"]
)
@pytest.mark.parametrize("n", [1, 2, 5])
def test_subscripts_on_a_symbolic_axis(subscript, n):
    x = np.arange(2 * n).reshape(n, 2)
    (result,) = interpret(graph_of("%x: int64[n, 2]", f"return %x[{subscript}]"), x)
    assert_array_equal(result, eval(f"x[{subscript}]", {"x": x, "n": n}), strict=True)


def test_numbers_take_the_dtype_of_a_neighbour():
    graph = graph_of(
        "%x: float32[3], %i: int64[]",
        "%positive = lt 0, %x",
        "%y = where %positive, %x, -inf",
        "write %y, 0.25, %i",
        "%z = update %y[:1], 7",
        "return %y, %z",
    )
    y, z = interpret(graph, np.float32([1, -1, 2]), np.array(2))
    assert (y.tolist(), z.tolist()) == ([1, -np.inf, 0.25], [7, -np.inf, 0.25])


def test_sizes_follow_the_rules_of_arithmetic():
    graph = graph_of("%x: bool[n, m]", "%y = full value=2*n*m - -3 - m*2 + -n, type=int64[]", "return %y")
    assert interpret(graph, np.zeros((5, 7), bool))[0] == 2 * 5 * 7 + 3 - 7 * 2 - 5


def test_one_row_of_a_broadcast_is_writable():
    graph = graph_of("%x: int64[2]", "%rows = view %x, layout=layout([3, 2], [0, 1], 0)", "write %rows[0], 5")
    interpret(lower(graph, AVX2), x := np.array([1, 2]))
    assert x.tolist() == [5, 5]


def test_a_parsed_graph_has_gradients():
    graph = differentiate(parse(EXAMPLES[0]), [0, 1])
    _, dx, dw = interpret(graph, np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([7, 8, 9]), np.ones((), "f"))
    assert (dx.tolist(), dw.tolist()) == ([[7, 0, 9], [7, 0, 9]], [5, 0, 9])


def test_a_graph_may_be_longer_than_the_recursion_limit():
    count = 2 * sys.getrecursionlimit()
    graph = graph_of("%0: int64[]", *(f"%{i + 1} = add %{i}, 1" for i in range(count)), f"return %{count}")
    assert interpret(graph, np.array(0))[0] == count


def test_lark_is_imported_only_to_parse():
    program = "import sys, compiled_grad.ir as ir; str(ir.Graph()); sys.exit('lark' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_the_examples_of_the_reference_run():
    expected = [
        [2 * 2 + 5 * 2],
        [[[0, 3], [0, 3], [1, 4]], [[1, 0, 0], [4, 3, 3]], [[3, 3, 4]]],
        [0 + 2 + 2 + 2],
        [[[-1, 0, 1], [-1, 0, 1]]],
    ]
    for text, results in zip(EXAMPLES, expected, strict=True):
        graph = parse(text)
        types = [specialize(node.type, {"n": 2}) for node in graph.inputs]
        arguments = [
            np.arange(type.size, dtype=type.dtype.numpy).reshape(type.shape) if type.shape else np.array(2)
            for type in types
        ]
        assert [result.tolist() for result in interpret(graph, *arguments)] == results


def test_the_reference_lists_every_primitive_with_its_attributes():
    table = REFERENCE.split("## Primitives")[1].split("##")[0]
    listed = {}
    for row in re.findall(r"^\| `.*", table, re.MULTILINE):
        ops, _, attributes = (re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:4])
        listed |= {op: set(attributes) for op in ops}
    assert listed == {op: set(signature_of(op).attributes) - {"body"} for op in PRIMITIVES if op != "result"}
