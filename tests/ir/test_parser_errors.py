"""A text that is not a valid graph gets a diagnostic."""

import pickle
import random
import re
from pathlib import Path

import pytest

from compiled_grad.ir import ParseError, parse, parse_file, verify
from compiled_grad.ir.errors import Error, ProgramError
from compiled_grad.ir.graph import PRIMITIVES
from compiled_grad.ir.printer import format_graph
from compiled_grad.passes.pipeline import stages
from compiled_grad.passes.target import AVX2

SAMPLE = (Path(__file__).parents[1] / "data" / "version1.cg").read_text(encoding="utf-8")
SAMPLE_2 = (Path(__file__).parents[1] / "data" / "version2.cg").read_text(encoding="utf-8")
HEADER = "version 1\ngraph(%x: float32[2, 3], %v: float32[n], %i: int64[], %b: bool[]) {\n"
BROADCAST = "%e = view %x, layout=layout([2, 3], [0, 1], 0)\n"
ITERATE = "%l = iterate %x, times=2 with (%a) {\n}\n"

# The diagnostic must point at the character after the §.
FAULTS = [
    ("%y = neg %x §%x", ParseError, "expected `,`, `[`, `with` or the end of the line, and found `%x`"),
    ("%y = §", ParseError, "expected a name, and found the end of the line"),
    ("%y = neg §$x", ParseError, "unexpected character `$`"),
    ("%y =§\u00a0neg %x", ParseError, "U+00A0 NO-BREAK SPACE"),
    ("%y = view %x[0\n§return %y", ParseError, "^ this is still open"),
    ("return %x\n§%y = neg %x", ParseError, "expected `}`"),
    ('check %b, %i, kind=§"index', ParseError, "no closing quote"),
    ('check %b, %i, kind="index", message=§"\\q"', ParseError, "unknown escape"),
    ("%y = §sqr %x", ParseError, "did you mean `sqrt`?"),
    ("%y = §input", ParseError, "unknown op"),
    ("%y = neg §%z", ParseError, "unknown value `%z`"),
    ("%y = neg §%y", ParseError, "unknown value `%y`"),
    ("%total = neg %x\nreturn §%totl", ParseError, "did you mean `%total`?"),
    ("§%x = neg %x", ParseError, "^^ first here"),
    ("§neg %x", ParseError, "needs a name"),
    ("§%y = write %x, %x", ParseError, "no result"),
    ("%y = §copy %x, %x", RuntimeError, "needs 1 operand, and got 2"),
    ("§write %x", RuntimeError, "needs at least 2 operands, and got 1"),
    ("§%y = add %x", RuntimeError, "needs 2 operands"),
    ("§%y = add %x, %i", RuntimeError, "one dtype"),
    ("§%y = add %x, %x[:, :2]", RuntimeError, "do not broadcast"),
    ("%y = add §1, 2", ParseError, "expected a value"),
    ("%y = add %i, §0.5", ParseError, "expected an integer"),
    ("%y = add %x, §true", ParseError, "expected a number of type float32"),
    ("%y = §sum %x", ParseError, "needs the attribute `axes`"),
    ("%y = sum %x, §axis=0", ParseError, "did you mean `axes`?"),
    ("%y = sum %x, axes=§0", ParseError, "expected a list of axes"),
    ("%y = sum %x, axes=[§n]", ParseError, "expected an integer"),
    ("§%y = sum %x, axes=[2]", RuntimeError, "axes of its operand"),
    ("%y = sum %x, axes=[0], §axes=[1]", ParseError, "given twice"),
    ("%y = view %x[0], §layout=layout([], [], 0)", ParseError, "given twice"),
    ("%y = cast %x, dtype=§flaot32", ParseError, "did you mean `float32`?"),
    ("%y = empty type=§float32", ParseError, "expected a type"),
    ("%y = empty type=§float32[-1]", RuntimeError, "cannot be negative"),
    ("%y = iota size=§m", ParseError, "unknown symbol `m`"),
    ("%y = full value=§256, type=uint8[]", ParseError, "does not fit in uint8"),
    ("%y = full value=§1e5, type=float16[]", ParseError, "does not fit in float16"),
    ("%y = full value=§1e999, type=float64[]", ParseError, "does not fit in float64"),
    ("%y = full value=§1, type=bool[]", ParseError, "`true` or `false`"),
    ("%y = constant value=§[1]", ParseError, "`array(type, elements)`"),
    ("%y = constant value=array(int8[2, 2], §[1, 2])", ParseError, "list of 4 elements"),
    ("%y = constant value=array(§int8[n], [1])", ParseError, "without symbols"),
    ("%y = constant value=array(int8[1], [§n])", ParseError, "without symbols"),
    ('check %b, %i, kind="index", message="", places=[§["a.py", 1]]', ParseError, '["file", line, "label"]'),
    ("%y = view %x§[2]", IndexError, "index 2 is out of range for a dimension of size 2"),
    ("%y = view %x§[:, -4]", IndexError, "index -4 is out of range"),
    ("%y = view %v§[n]", IndexError, "index n is out of range"),
    ("%y = view %x§[0, 0, 0]", IndexError, "too many indices"),
    ("%y = view %x§[::0]", ValueError, "cannot be zero"),
    ("%y = view %v§[:2]", RuntimeError, "whether 2 <= n"),
    ("§%y = view %x, layout=layout([6], [1], 1)", RuntimeError, "inside its base"),
    ("%y = view %x, layout=layout([6], §[], 0)", ParseError, "one stride for each"),
    (BROADCAST + "§write %e, 1", RuntimeError, "elements overlap"),
    (BROADCAST + "§write %e[:, 0], 1", RuntimeError, "elements overlap"),
    (BROADCAST + "§loop %e, times=1 with (%a) {\nwrite %a[0], 1\n}", RuntimeError, "elements overlap"),
    ("§loop %x, %x[0], times=1 with (%a, %c) {\nstore %a, %a\n}", RuntimeError, "share their storage"),
    ("§kernel %x, %x with (%a, %c) {\n}", RuntimeError, "share their storage"),
    ("§loop %x", ParseError, "needs a body"),
    ("%y = neg %x with §(%a) {\n}", ParseError, "takes no body"),
    ("loop %x with §() {\n}", ParseError, "one input for each"),
    ("§loop %x, times=1 with (%a: int8[]) {\n}", RuntimeError, "needs operands int8[]"),
    ("§loop %x, times=1, limited=true with (%a) {\n}", RuntimeError, "as its limit"),
    ("loop %x, times=2, index=t with (%a) {\n%b = iota size=§t\n}", RuntimeError, "the loop's index"),
    ("loop %x, times=9, index=t with (%a) {\nwrite %a§[t], 1\n}", RuntimeError, "only at run time"),
    ("loop %x with (%a) {\nwrite %a, §%i\n}", ParseError, "a body sees only its inputs"),
    ("loop %x, times=§-1 with (%a) {\n}", RuntimeError, "cannot be negative"),
    ("§%l = iterate %x, times=2 with (%a) {\nwrite %a, 0\n}", RuntimeError, "cannot write"),
    (ITERATE + "§%y = neg %l", RuntimeError, "not a tensor"),
    (ITERATE + "return §%l", RuntimeError, "not a tensor"),
    (ITERATE + "§%y = carried %l, position=1, type=float32[2, 3]", RuntimeError, "has a result 1"),
    (ITERATE + "§%y = carried %l, position=0, type=int8[]", RuntimeError, "carries float32[2, 3]"),
    ("§%y = carried %x, position=0, type=int8[]", RuntimeError, "has a result 0"),
    ("%y = neg %x\nstore §%y, %x", ParseError, "needs an input"),
    ("store %x, §%i", RuntimeError, "of type float32[2, 3]"),
    ("store %x, %x\nstore §%x, %x", ParseError, "twice"),
    # Limits
    ("%y = add %i, §9223372036854775808", RuntimeError, "64 bits"),
    ("%y = add %i, §" + "9" * 5000, RuntimeError, "64 bits"),
    ("%y = iota size=§" + "4294967296*" * 1000 + "0", RuntimeError, "64 bits"),
    ("%y = iota size=§" + "n*" * 1000 + "n", RuntimeError, "over 256 terms"),
    ("%y = empty type=§bool[" + "n," * 9 + "]", RuntimeError, "over 256 terms"),
    ("%y = empty type=§bool[" + "1," * 65 + "]", RuntimeError, "at most 64 axes"),
    ("%y = view %x§[" + "None," * 63 + "]", RuntimeError, "at most 64 axes"),
    (
        "%y = iota size=16777217\n§%z = add %y, %y[:, None]",
        RuntimeError,
        "at most 281,474,976,710,656 elements",
    ),
    ("%y = sum %x, axes=" + "[" * 31 + "§" + "[" * 100_000, ParseError, "at most 32 deep"),
    ("loop with () {\n" * 31 + "loop with §() {\n", ParseError, "at most 32 deep"),
    (
        "%0 = copy %x\n" + "".join(f"%{i + 1} = view %{i}[:]\n" for i in range(200)) + "return §%200[:]",
        RuntimeError,
        "at most 200 deep",
    ),
]
WHOLE_TEXTS = [
    ("§", ParseError, "starts with the line `version 2`"),
    ("§graph() {\n}", ParseError, "starts with the line `version 2`"),
    ("version §3\n@ another syntax", ParseError, "upgrade"),
    ("version §0\n", ParseError, "write `version 2`"),
    ("version 1\ngraph() {§\n\n", ParseError, "found the end of the file"),
    ("version 1\ngraph(§%x) {\n}", ParseError, "needs a type"),
    ("version 1\ngraph(%x: bool[2*§n]) {\n}", ParseError, "unknown symbol"),
    ("version 1\ngraph() {\n}\n§graph", ParseError, "expected the end of the file"),
    ("§" + " " * 10_000_001, ParseError, "at most 10,000,000 characters"),
]
CALL = 'call %x, name="f" with (%a) {\n'
FAULTS_OF_VERSION_2 = [
    ("§%y = iterate %x, %i, times=2 with (%a, %j) {\n}", ParseError, "each result: 2, not 1"),
    ("§%y, %z = neg %x", ParseError, "each result: 1, not 2"),
    (f"%y, §%y = {CALL}return %a, %a\n}}", ParseError, "defined twice"),
    (f"§%y = {CALL}}}", RuntimeError, "returns something"),
    (f"§%y = {CALL}write %a, 0\nreturn %a\n}}", RuntimeError, "leaves its inputs alone"),
    ('§%y = call %i, name="f" with (%a) {\n%b = div %a, %a\nreturn %b\n}', RuntimeError, "without checks"),
    ('§%y = call %x, name="f", index=0 with (%a) {\nreturn %a\n}', RuntimeError, "another name"),
    ("%y = §call %x with (%a) {\nreturn %a\n}", ParseError, "the attribute `name`"),
    ("%y = §carried %x, position=0, type=int8[]", ParseError, "unknown op"),
]
CASES = [(f"{HEADER}{text}\n}}".replace("1", "2", 1), *rest) for text, *rest in FAULTS_OF_VERSION_2]
CASES += [(f"{HEADER}{text}\n}}", *rest) for text, *rest in FAULTS] + WHOLE_TEXTS


@pytest.mark.parametrize(("text", "kind", "words"), CASES, ids=[words for _, _, words in CASES])
def test_a_fault_is_named_at_its_line_and_column(text, kind, words):
    lines = text.split("§")[0].split("\n")
    with pytest.raises(Error) as caught:
        parse(text.replace("§", ""), "a.cg")
    assert isinstance(caught.value, kind)
    assert words in str(caught.value)
    assert str(caught.value).split("\n")[1].strip() == f"--> a.cg:{len(lines)}:{len(lines[-1]) + 1}"
    assert len(str(caught.value)) < 600


def test_the_layout_of_a_diagnostic():
    with pytest.raises(ParseError) as caught:
        parse("\ufeffversion 1\r\ngraph(%x: float32[]) {\r\n\t%y =\ttan %x\r\n}", "model.cg")
    assert str(pickle.loads(pickle.dumps(caught.value))).splitlines() == [
        "unknown op `tan`",
        " --> model.cg:3:7",
        "3 | %y = tan %x",
        "  |      ^^^",
        "help: did you mean `tanh`?",
    ]


@pytest.mark.parametrize(("encoding", "place"), [("utf-16", "1:1"), ("cp1252", "2:6")])
def test_a_file_in_another_encoding(encoding, place, tmp_path):
    (tmp_path / "a.cg").write_bytes("version 1\r\n# café\r\ngraph() {\r\n}".encode(encoding))
    with pytest.raises(ParseError, match=rf"not UTF-8 text\n --> .*a\.cg:{place}\n"):
        parse_file(tmp_path / "a.cg")


def test_a_file_that_is_too_long(tmp_path):
    (tmp_path / "a.cg").write_bytes("é".encode() * 5_000_001)
    with pytest.raises(ParseError, match="at most 10,000,000 bytes"):
        parse_file(tmp_path / "a.cg")


def mutants(seed, count):
    """Most keep the syntax, so as to reach the checks behind it."""
    rng, graph = random.Random(seed), parse(SAMPLE)
    texts = [SAMPLE, SAMPLE_2] * 4 + [
        format_graph(stage, locations=False) for _, stage in stages(graph, AVX2)
    ]
    texts = [re.findall(r'"(?:\\.|[^"])*"|%?\w+|\s+|.', re.sub("#.*", "", text)) for text in texts]
    numbers = [
        "0",
        "1",
        "-1",
        "2",
        "n",
        "n - 2",
        "-n",
        "0.5",
        "nan",
        "true",
        "None",
        "[]",
        '""',
        str(2**63 - 1),
    ]
    anything = [*numbers, *'()[]{},:=*-%"#\\\n\0é²', "...", "with", "int8[0]", "array", "layout"]
    for _ in range(count):
        tokens = list(rng.choice(texts))
        for _ in range(rng.randint(1, 2)):
            i = rng.choice([i for i, token in enumerate(tokens) if token.strip(" ")])
            if rng.random() < 0.15:
                tokens[i : i + rng.choice([0, 1, 1, 5])] = rng.choices(anything, k=rng.randint(0, 2))
            elif tokens[i] in PRIMITIVES:
                tokens[i] = rng.choice(list(PRIMITIVES))
            elif tokens[i].isdigit():
                tokens[i] = rng.choice(numbers)
            else:
                alike = [t for t in tokens if t[0] == tokens[i][0] or (t.isalpha() and tokens[i].isalpha())]
                tokens[i] = rng.choice(alike)
        yield "".join(tokens)


def test_a_mutated_file_gives_a_valid_graph_or_a_diagnostic():
    refusals = set()
    for text in mutants(seed=0, count=500):
        try:
            graph = parse(text, "a.cg")
        except Error as error:
            assert re.search(r"--> a\.cg:\d+:\d+\n", str(error)), text
            refusals.add(type(error))
        else:
            for node in graph.nodes:  # only the verifier looks for races
                if node.op == "kernel":
                    node.op, node.attrs = "loop", node.attrs | {"times": 1}
            verify(graph, "parsing")
    assert refusals >= {ParseError, ProgramError}  # some get past the syntax
