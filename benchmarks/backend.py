"""Time `torch.compile` with our backend and with the default one, on models of `transformers`.

    python backend.py [--backends compiled_grad,inductor,eager] [MODEL ...]

A step is forward and backward, with random weights and no dropout. "eager" is PyTorch uncompiled.
The method is that of `compare.py`.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Callable
from functools import partial

from compare import take_turns

BERT_BASE = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "use_cache": False,
}
MODELS = {
    "bert": ("BertForMaskedLM", BERT_BASE, (4, 128)),
    "llama": ("LlamaForCausalLM", SMOLLM2_135M, (2, 128)),
}


def make_step(name: str, backend: str) -> Callable[[], float]:
    import torch
    import transformers

    torch.manual_seed(0)
    architecture, options, shape = MODELS[name]
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**options))
    ids = torch.randint(model.config.vocab_size, shape)
    run = model if backend == "eager" else torch.compile(model, backend=backend)

    def step() -> float:
        model.zero_grad()
        run(input_ids=ids, labels=ids).loss.backward()
        return model.get_input_embeddings().weight.grad[ids[0]].norm().item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", default="compiled_grad,inductor,eager")
    parser.add_argument("names", nargs="*", default=list(MODELS))
    args = parser.parse_args()
    backends = args.backends.split(",")
    for name in args.names:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            os.environ.update(
                COMPILED_GRAD_CACHE=f"{empty}/ours", TORCHINDUCTOR_CACHE_DIR=f"{empty}/inductor"
            )
            timings = take_turns([partial(make_step, name, backend) for backend in backends], rounds=3)
        if not all(math.isclose(timing.result, timings[0].result, rel_tol=2e-3) for timing in timings):
            raise SystemExit(f"{name}: the gradients differ: {timings}")
        cells = (
            f"{x} {t.best * 1e3:5.0f} ms (first call {t.first:3.0f} s)" for x, t in zip(backends, timings)
        )
        print(f"{name:6}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
