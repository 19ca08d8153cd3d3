"""Text in, text out."""

import re

from compiled_grad.ir import parse
from compiled_grad.ir.printer import format_graph
from compiled_grad.passes.pipeline import stages
from compiled_grad.passes.target import AVX2


def check(last_pass, source, expected):
    def lines(text):
        return [re.sub(r" *#.*", "", line).strip() for line in text.strip().splitlines()]

    result = dict(stages(parse("version 1\n" + source), AVX2))[last_pass]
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
