"""Writing files safely, and the format of tensors in them. Loading a module needs no more than this."""
