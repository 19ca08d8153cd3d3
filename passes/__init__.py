"""Passes from graph to graph, and from graph to MLIR. `pipeline` lists them in order."""
