"""Write a published language model as a C library, with 4-bit weights and a LoRA adapter that can be trained.

main.c is a program over that library. Only this script needs PyTorch, peft and transformers.
"""

import argparse
import itertools
import json
import sys
import unicodedata
from pathlib import Path

import numpy as np
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import compiled_grad as cg

sys.path.append(str(Path(__file__).parents[1]))
import lora

WINDOWS = 2, 64  # of a training step: how many, and the tokens of each. main.c has the same numbers.
POSITIONS = 256  # that the key-value cache holds


def functions(model):
    cache = transformers.StaticCache(model.config, POSITIONS)

    @cg.no_grad()
    def choose_next(token):
        return model(input_ids=token.view(1, 1), cache=cache).logits[0, 0].argmax()

    choose_next(cg.tensor(0))  # the cache makes its tensors on first use
    cache.reset()
    return {
        "next": (choose_next, (cg.tensor(0),)),
        "train_step": (lora.trainer(model), (cg.zeros(WINDOWS, dtype=cg.long),)),
    }


def kind_of(code):
    """As tokenizer.h numbers them."""
    category = unicodedata.category(chr(code))[0]
    return 3 if category == "Z" or chr(code) in "\t\n\v\f\r\x85" else {"L": 1, "N": 2}.get(category, 0)


def tokenizer_tables(tokenizer):
    """The file that tokenizer.h reads: int32s, and then the bytes of every token."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    splitter = spec["pre_tokenizer"] or {"type": None}
    *digits, last = splitter.get("pretokenizers", [splitter])
    is_known = last["type"] == "ByteLevel" and last["use_regex"] and not last["add_prefix_space"]
    is_known &= digits in ([], [{"type": "Digits", "individual_digits": True}]) and not spec["normalizer"]
    if not is_known or spec["model"]["type"] != "BPE" or spec["model"]["ignore_merges"]:
        raise ValueError("tokenizer.h knows only byte-level BPE, as GPT-2 and SmolLM2 have it")
    ids, letters = tokenizer.get_vocab(), bytes_to_unicode()
    byte_of = {letter: bytes([byte]) for byte, letter in letters.items()}
    texts = [b"".join(byte_of.get(x, x.encode()) for x in token) for token in sorted(ids, key=ids.get)]
    merges = sorted((ids[a], ids[b], rank, ids[a + b]) for rank, (a, b) in enumerate(spec["model"]["merges"]))
    ranges = [(next(codes), kind) for kind, codes in itertools.groupby(range(sys.maxunicode + 1), kind_of)]
    tables = [
        [len(texts), len(merges), len(ranges), len(digits), tokenizer.eos_token_id],
        [ids.get(letters[byte], -1) for byte in range(256)],
        merges,
        ranges,
        list(itertools.accumulate(map(len, texts), initial=0)),
    ]
    return b"".join([*(np.array(table, np.int32).tobytes() for table in tables), *texts])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--out", type=Path, default=Path("lm"), help="the folder to write")
    parser.add_argument("--cpu", default="host", help="such as portable, or aarch64:portable")
    options = parser.parse_args(arguments)
    try:
        tables = tokenizer_tables(transformers.AutoTokenizer.from_pretrained(options.model))
        original = lora.with_adapter(options.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    model, weights = cg.quantize(cg.from_torch(original), bits=4), options.out / "weights.safetensors"
    cg.export(options.out, functions(model), emit="c", name="lm", cpu=options.cpu, weights=weights)
    (options.out / "tokenizer.bin").write_bytes(tables)


if __name__ == "__main__":
    main()
