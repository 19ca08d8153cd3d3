"""A graph that fails on a Vulkan driver that would give wrong results. It runs before any other does.

Old versions of Mesa's software driver end a thread's loops after 65,535 iterations, without a word.
"""

from functools import cache

from ..ir import Graph, parse

_TEXT = """version 2
graph() {
  %total = full value=0, type=int64[1]
  %counted = iota size=70001
  %zeros = div %counted, 70001, unchecked=true
  write %total, 1, %zeros, accumulate=true, unchecked=true  # one thread adds them all
  %ok = eq %total[0], 70001
  check %ok, %total[0], kind="runtime", message="this Vulkan driver cuts loops short", help="use a newer one"
}"""


@cache
def long_loop() -> Graph:
    return parse(_TEXT, "<self-test>")
