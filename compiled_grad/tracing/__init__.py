"""Turn a Python function into a graph, and calls of it into calls of compiled code."""
