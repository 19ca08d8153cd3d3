"""A language model's perplexity, and its generation in IREE's stock runner, with weights of each width.

    python benchmarks/quantized.py TEXT [--bits 32 8 4] [--device local-task]

The perplexity is over the text's first windows. Generation is `examples/lora.py`'s, exported. Its speed comes
from the difference between a long and a short prompt, which it takes token by token, so loading is not
counted. With local-sync it is in CPU time.
"""

import argparse
import math
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import compiled_grad as cg

LORA = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "lora.py"))
WINDOW, SHORT, LONG = 256, 2, 122  # tokens


def perplexity(model: Any, tokens: list[int]) -> float:
    loss = cg.compile(cg.no_grad()(lambda x: model(input_ids=x, labels=x, use_cache=False).loss))
    windows = cg.tensor(tokens[: len(tokens) // WINDOW * WINDOW]).view(-1, 1, WINDOW)
    return math.exp(np.mean([loss(window).item() for window in windows]))


def generation(model: Any, tokens: list[int], device: str, folder: Path) -> str:
    import iree._runtime_libs

    module, weights, prompt = (folder / name for name in ("model.vmfb", "model.safetensors", "prompt.npy"))
    functions = {"generate": (LORA["generator"](model, 1), (cg.tensor(tokens[:4]),))}
    cg.export(module, functions, weights=weights, dynamic={"prompt": {0: "length"}}, cpu="host")
    runner = Path(next(iter(iree._runtime_libs.__path__))) / "iree-run-module"
    flags = f"--module={module}", f"--parameters=model={weights}", f"--device={device}", f"--input=@{prompt}"

    def run(length: int) -> tuple[float, float]:
        np.save(prompt, tokens[:length])
        command = ["/usr/bin/time", "-f", "%e %U %S %M", runner, *flags, "--function=generate"]
        report = subprocess.run(command, capture_output=True, check=True).stderr
        wall, user, system, peak = map(float, report.split()[-4:])
        return user + system if device == "local-sync" else wall, peak

    (short, _), (long, peak) = (min(run(length) for _ in range(2)) for length in (SHORT, LONG))
    speed, size = (LONG - SHORT) / (long - short), weights.stat().st_size / 2**20
    return f"{speed:5.1f} tokens/s  peak {peak / 1024:4.0f} MiB  weights {size:4.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, nargs="+", choices=(32, 8, 4), default=(32, 8, 4))
    parser.add_argument("--windows", type=int, default=8, help="0 skips the perplexity")
    parser.add_argument("--device", choices=("local-task", "local-sync"), default="local-task")
    args = parser.parse_args()
    tokens = transformers.AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text("utf-8"))
    if len(tokens) < WINDOW * max(args.windows, 1):
        sys.exit(f"the text has only {len(tokens)} tokens")
    original = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    for bits in args.bits:
        model = cg.from_torch(original) if bits == 32 else cg.quantize(cg.from_torch(original), bits)
        with tempfile.TemporaryDirectory() as folder:
            row = f"{bits:2} bits  {generation(model, tokens, args.device, Path(folder))}"
        if args.windows:
            row += f"  perplexity {perplexity(model, tokens[: args.windows * WINDOW]):.2f}"
        print(row, flush=True)


if __name__ == "__main__":
    main()
