import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from compiled_grad.ir.alias import Alias, RegionIndex, alias, overlaps_itself
from compiled_grad.ir.layout import Layout, compose, contiguous
from compiled_grad.ir.sizes import symbol

MEMORY = np.arange(512)
repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@st.composite
def layouts(draw):
    sizes = st.sampled_from([2, 3, 4, 5, 1, 2, 3, 0])
    axes = draw(st.lists(st.tuples(sizes, st.integers(-8, 20)), max_size=3))
    layout = Layout(tuple(size for size, _ in axes), tuple(stride for _, stride in axes))
    return layout.shift(draw(st.integers(0, 20)) + sum(-stride * size for size, stride in axes if stride < 0))


def positions(layout):
    """Also a view of MEMORY."""
    return as_strided(MEMORY[layout.offset :], layout.shape, [s * MEMORY.itemsize for s in layout.strides])


def share(a, b):
    return not set(positions(a).flat).isdisjoint(positions(b).flat)


@repeatable
@given(layouts(), layouts())
def test_alias_is_exact(a, b):
    assert share(a, b) == np.shares_memory(positions(a), positions(b))
    assert alias(a, b) is (Alias.OVERLAPPING if share(a, b) else Alias.DISJOINT)


@repeatable
@given(layouts())
def test_overlaps_itself_is_exact(layout):
    assert overlaps_itself(layout) == (len(set(positions(layout).flat)) < layout.size)


@repeatable
@given(st.lists(layouts(), max_size=6), layouts())
def test_region_index_finds_every_overlap(regions, query):
    index = RegionIndex(MEMORY.size)
    for region in regions:
        index.add(region, region)
    assert {r for r in regions if share(r, query)} <= {r for bucket in index.near(query) for r in bucket}


@repeatable
@given(layouts(), st.data())
def test_composed_views_reach_the_same_elements(inner, data):
    outer = contiguous(data.draw(st.permutations(inner.shape).map(tuple)))
    for axis, size in enumerate(outer.shape):
        start, step = data.draw(st.integers(0, size // 2)), data.draw(st.integers(1, 2))
        outer = outer.slice(axis, start, len(range(start, size, step)), step)
    if composed := compose(outer, inner):
        assert positions(composed).tolist() == positions(inner).ravel()[positions(outer)].tolist()


def test_alias_with_a_symbolic_size():
    n = symbol("n")
    rows, columns = contiguous((n, 6)), contiguous((4, n))
    assert alias(rows.slice(1, 0, 3), rows.slice(1, 3, 3)) is Alias.DISJOINT
    assert alias(columns.select(0, 1), columns.select(0, 2)) is Alias.DISJOINT
    assert alias(rows.slice(1, 0, 4), rows.slice(1, 3, 3)) is Alias.MAYBE
    assert alias(rows.select(0, 0), rows.select(0, n - 1)) is Alias.MAYBE  # the same row when n is 1
