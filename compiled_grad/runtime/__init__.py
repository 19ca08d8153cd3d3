"""Compile graphs with IREE, and run them."""
