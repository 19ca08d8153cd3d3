"""A tensor and its parts, the numbers and sizes that stand in for Python's while tracing, and devices."""
