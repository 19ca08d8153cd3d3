"""Values, memory and history: what an op works on, whether it is evaluated at once or traced."""
