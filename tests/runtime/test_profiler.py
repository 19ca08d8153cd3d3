import re

import compiled_grad as cg


def test_a_profile_names_each_kernels_line_and_changes_nothing():
    def step(x, w):
        y = (x @ w).tanh()
        w -= y.sum()

    x, w = cg.ones(9, 16)[1:], cg.ones(16, 32)
    report, first = cg.profile(step, x, w), step.__code__.co_firstlineno
    assert re.search(rf"test_profiler.py:{first + 1}\n.*\n.* ms in 1 x contract over 8x16x32", report)
    assert re.search(rf"test_profiler.py:{first + 2}\n.*\n.* ms in 1 x sub over 512", report)
    assert (w == 1).all()
