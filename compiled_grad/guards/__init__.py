"""The Python state around a traced function: what it can read, what it changes, and what it constructs."""
