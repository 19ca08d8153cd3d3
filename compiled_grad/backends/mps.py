from ..devices import never

is_available = is_built = never
