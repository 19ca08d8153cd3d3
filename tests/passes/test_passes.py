"""Text in, text out."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from compiled_grad.ir import parse
from compiled_grad.ir.errors import CompilerError
from compiled_grad.ir.interpreter import interpret
from compiled_grad.ir.printer import format_graph
from compiled_grad.ir.specialize import specialize
from compiled_grad.passes import pipeline
from compiled_grad.passes.emit import emit
from compiled_grad.passes.pipeline import lower, passes, stages
from compiled_grad.passes.target import AVX2


def check(last_pass, source, expected):
    def lines(text):
        return [re.sub(r" *#.*", "", line).strip() for line in text.strip().splitlines()]

    result = dict(stages(parse("version 2\n" + source), AVX2))[last_pass]
    assert lines(format_graph(result, locations=False))[1:] == lines(expected)


def test_a_view_taken_before_a_write_sees_it():
    source = """
    graph(%x: float32[2, 4], %y: float32[4]) {
      %column = view %x[:, 1]
      %row = view %x[0, :]
      write %row, %y
      return %column
    }"""
    expected = """
    graph(%0: float32[2, 4], %1: float32[4]) {
      %2 = update %0[0, :], %1
      %3 = view %2[:, 1]
      store %0, %2
      return %3
    }"""
    check("functionalize", source, expected)


def test_reads_look_through_writes():
    source = """
    graph(%x: float32[2, 4], %y: float32[4]) {
      %first = view %x[0, :]
      %second = view %x[1, :]
      write %first, %y
      %sum = add %first, %second
      return %sum
    }"""
    expected = """
    graph(%0: float32[2, 4], %1: float32[4]) {
      %2 = update %0[0, :], %1
      %3 = view %0[1, :]
      %4 = add %1, %3
      store %0, %2
      return %4
    }"""
    check("simplify", source, expected)


def test_a_read_that_looks_through_a_write_leaves_it_dead():
    source = """
    graph(%x: float32[4], %y: float32[4]) {
      %rows = full value=0.0, type=float32[2, 4]
      write %rows[0], %x
      %first = neg %rows[0]
      write %rows[0], %y
      write %rows[1], %first
      return %rows
    }"""
    expected = """
    graph(%0: float32[4], %1: float32[4]) {
      %2 = empty type=float32[2, 4]
      %3 = neg %0
      %4 = update %2[0, :], %1
      %5 = update %4[1, :], %3
      return %5
    }"""
    check("dead-writes", source, expected)


def test_products_share_the_copy_that_each_asked_for():
    source = """version 2
    graph(%x: float32[64, 1, 8], %y: float32[64, 1, 8], %w: float32[1, 64, 8]) {
      %a = contract %x, %w, axes=[2]
      %b = contract %y, %w, axes=[2]
      return %a, %b
    }"""
    after = dict(stages(parse(source), AVX2))
    copies = [sum(node.op == "copy" for node in after[name].nodes) for name in ("layouts", "read-paddings")]
    assert copies == [2, 1]


def test_overwritten_fills_and_writes_are_dropped():
    source = """
    graph(%x: float32[4], %y: float32[4]) {
      %rows = full value=0.0, type=float32[2, 4]
      %first = view %rows[0, :]
      %second = view %rows[1, :]
      write %first, %x
      write %second, %x
      write %first, %y
      return %rows
    }"""
    expected = """
    graph(%0: float32[4], %1: float32[4]) {
      %2 = empty type=float32[2, 4]
      %3 = update %2[1, :], %0
      %4 = update %3[0, :], %1
      return %4
    }"""
    check("dead-writes", source, expected)


def test_a_write_from_a_disjoint_slice_stays_in_place():
    source = """
    graph(%x: float32[4]) {
      %from = view %x[:2]
      %to = view %x[2:]
      write %to, %from
    }"""
    expected = """
    graph(%0: float32[4]) {
      kernel %0 with (%1: float32[4]) {
        %2 = view %1[:2]
        %3 = view %1[2:]
        write %3, %2
      }
    }"""
    check("kernels", source, expected)


def test_a_write_from_an_overlapping_slice_copies_just_that_slice():
    source = """
    graph(%x: float32[9]) {
      %from = view %x[:3]
      %to = view %x[1:4]
      write %to, %from
    }"""
    expected = """
    graph(%0: float32[9]) {
      %1 = empty type=float32[3]
      kernel %0, %1 with (%2: float32[9], %3: float32[3]) {
        %4 = view %2[:3]
        %5 = view %3[:]
        write %5, %4
      }
      kernel %1, %0 with (%6: float32[3], %7: float32[9]) {
        %8 = view %6[:]
        %9 = view %7[1:4]
        write %9, %8
      }
    }"""
    check("kernels", source, expected)


def test_a_softmax_is_one_kernel():
    source = """
    graph(%x: float32[2, 4]) {
      %most = amax %x, axes=[1]
      %shifted = sub %x, %most
      %weights = exp %shifted
      %total = sum %weights, axes=[1]
      %y = div %weights, %total
      return %y
    }"""
    expected = """
    graph(%0: float32[2, 4]) {
      %1 = empty type=float32[2, 4]
      kernel %0, %1 with (%2: float32[2, 4], %3: float32[2, 4]) {
        %4 = view %2[:, :]
        %5 = amax %4, axes=[1]
        %6 = sub %4, %5
        %7 = exp %6
        %8 = sum %7, axes=[1]
        %9 = div %7, %8
        %10 = view %3[:, :]
        write %10, %9
      }
      return %1
    }"""
    check("kernels", source, expected)


def test_fusion_keeps_the_shape_in_which_regions_are_known_to_be_apart():
    source = """version 2
    graph(%size: bool[n], %x: float32[n + 1, 2, n + 1]) {
      %y = neg %x[:, :, -1]
      write %x[:, :, 0], %y
      %rows = view %x, layout=layout([2, n + 1], [n*n + 2*n + 1, n + 1], 0)
      %sums = sum %rows, axes=[1]
      return %sums
    }"""
    x = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    kernels = specialize(lower(parse(source), AVX2), {"n": 2})
    assert interpret(kernels, np.zeros(2, bool), x)[0].tolist() == [[-2 - 5 - 8], [-11 - 14 - 17]]


PASSES = {step.name: step for step in passes(AVX2)}


def graph_with(statement):
    return parse(f"version 2\ngraph(%x: float32[4], %b: bool[], %i: int64[]) {{\n{statement}\n}}")


def test_each_pass_has_a_name_of_its_own():
    assert len(PASSES) == len(passes(AVX2))


@pytest.mark.parametrize("name", list(PASSES)[1:])
def test_a_pass_refuses_a_graph_with_writes(name):
    with pytest.raises(CompilerError, match=f"(?s)`{name}` needs .*:3.*this `write`.*run `functionalize`"):
        PASSES[name](graph_with("write %x, %x[::-1]"))


@pytest.mark.parametrize(
    ("name", "statement", "missing"),
    [
        (
            "simplify",
            '_, _ = iterate %b, %i, times=2 with (%c, %j) {\ncheck %c, %j, kind="index", message=""\n}',
            "functionalize",
        ),
        (
            "inline-calls",
            '_ = call %x, name="f" with (%a) {\n%c = neg %a\nwrite %c, 0\nreturn %c\n}',
            "functionalize",
        ),
        ("layouts", "%y = add %x, 1", "simplify"),
        ("kernels", "_ = iterate %x, times=2 with (%a) {\n%y = add %a, 1\n}", "simplify"),
        ("kernels", "%y = sum %x[:0], axes=[0]", "simplify"),
        ("kernels", "%y = cumsum %x, axis=0", "expand"),
        ("kernels", 'check %b, %i, kind="index", message=""', "hoist-checks"),
    ],
)
def test_a_pass_refuses_a_graph_that_another_must_see_first(name, statement, missing):
    with pytest.raises(CompilerError, match=f"run `{missing}` first"):
        PASSES[name](graph_with(statement))


def test_only_kernels_are_emitted():
    with pytest.raises(CompilerError, match="run `kernels` first"):
        emit(graph_with("%y = neg %x"), AVX2, "")


def test_a_pass_must_leave_the_form_that_it_declares():
    idle = replace(pipeline.expand, run=lambda graph: graph)
    with (
        mock.patch.object(pipeline, "expand", idle),
        pytest.raises(CompilerError, match="after expand, `cumsum`"),
    ):
        lower(graph_with("%y = cumsum %x, axis=0\nreturn %y"), AVX2)
