"""Libraries that need no runtime: a bundle as C, or as WebAssembly.

`entries` writes the machine code of each function, host and kernels alike. `library` compiles that and lays
out the state. `c` and `wasm` add the fixed code in `runtime/`, which only owns memory, files and threads.
"""
