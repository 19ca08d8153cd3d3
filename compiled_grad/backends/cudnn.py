from ..devices import does_nothing, never

enabled = allow_tf32 = True
benchmark = deterministic = False
is_available, version = never, does_nothing
