"""Modules that run without this library's compiler: how they are made, and how they are loaded.

`capture` turns Python functions into a `Bundle` of graphs and state, `build` compiles that into one file,
and `loader` runs the file. `source` keeps the bundle in the file too.
"""
