"""The C program that generates and fine-tunes, against PyTorch on a tiny Llama with the same weights."""

import re
import runpy
from pathlib import Path

import lora
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from architectures import SMALL
from libraries import SANITIZED, build, require, run
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence

import compiled_grad as cg

EXAMPLE = Path(__file__).parents[2] / "examples/on_device"
TEXT = "It's 2048  o'clock,\n\n  they'll say: café 中文 ½ \U0001f600!'s \t x\u00a0y   12 \n" * 8


def tokenizer_for(splitter):
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer, bpe.decoder = splitter, tokenizers.decoders.ByteLevel()
    options = {"special_tokens": ["<end>"], "initial_alphabet": ByteLevel.alphabet(), "show_progress": False}
    bpe.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=320, **options))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>")


@pytest.mark.parametrize("digits", [[], [Digits(individual_digits=True)]], ids=["gpt2", "smollm"])
def test_the_tokenizer(digits, tmp_path):
    tokenizer = tokenizer_for(Sequence([*digits, ByteLevel(add_prefix_space=False)]))
    tables = runpy.run_path(str(EXAMPLE / "export.py"))["tokenizer_tables"](tokenizer)
    text = TEXT + "".join(np.random.default_rng(0).choice(re.findall(r"(?s)..?", TEXT), 2000))
    (tmp_path / "tables").write_bytes(tables)
    source = """#include <stdio.h>
    #include "tokenizer.h"
    int32_t tables[1 << 14];
    int64_t tokens[1 << 14];
    int main(int argc, char **argv) {
      fread(tables, 1, sizeof tables, fopen("tables", "rb"));
      for (size_t i = 0, n = encode((void *)tables, argv[1], tokens); i < n; i++) printf("%ld ", tokens[i]);
    }"""
    build(tmp_path, source, f"-I{EXAMPLE}", *SANITIZED)
    assert list(map(int, run(tmp_path, "./main", text).split())) == tokenizer.encode(text)


@pytest.mark.slow
def test_generating_and_tuning(tmp_path):
    require("cc")
    tokenizer = tokenizer_for(ByteLevel(add_prefix_space=False))
    torch.manual_seed(0)
    sizes = SMALL | {"vocab_size": 320, "num_key_value_heads": 1, "initializer_range": 0.3}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    folder, options = tmp_path / "lm", ["--model", str(tmp_path / "base"), "--out", str(tmp_path / "lm")]
    torch.manual_seed(0)
    runpy.run_path(str(EXAMPLE / "export.py"))["main"](options)
    run(folder, "cc", EXAMPLE / "main.c", *folder.glob("*.[co]"), "-I.", "-pthread", "-o", "main")

    torch.manual_seed(0)  # the same adapter, and then the rounded weights
    theirs = cg.quantize(cg.from_torch(lora.with_adapter(tmp_path / "base")), bits=4).to_torch()

    def check_generation(*adapter):
        prompt = torch.tensor([tokenizer.encode("they'll say")])
        tokens = theirs.generate(input_ids=prompt, max_new_tokens=12, do_sample=False, eos_token_id=0)[0]
        expected = tokenizer.decode(tokens, skip_special_tokens=True)
        assert run(folder, "./main", "generate", "they'll say", "12", *adapter) == f"{expected}\n"
        return expected

    before = check_generation()
    (folder / "text").write_text(TEXT, encoding="utf-8")
    losses = re.findall(r"loss (.*)", run(folder, "./main", "tune", "text", "20", "adapter"))
    optimizer = torch.optim.AdamW([x for x in theirs.parameters() if x.requires_grad], lr=1e-3)
    for windows, got in zip(
        torch.tensor(np.resize(tokenizer.encode(TEXT), (20, 2, 64))), losses, strict=True
    ):
        optimizer.zero_grad()
        (loss := theirs(input_ids=windows, labels=windows).loss).backward()
        optimizer.step()
        assert float(got) == pytest.approx(loss.item(), abs=1e-3)
    assert all("lora_" in name for name in cg.load(folder / "adapter"))
    assert check_generation("adapter") != before
