"""The LoRA example against PyTorch, on a tiny Llama. COMPILED_GRAD_FULL=1 takes the published model."""

import os
import subprocess
import sys

import lora
import numpy as np
import peft
import torch
import transformers
from architectures import build
from mirror import assert_same, ours

import compiled_grad as cg


def test_training_the_adapter_and_generation_in_the_stock_runner(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    if os.environ.get("COMPILED_GRAD_FULL") != "1":
        build("LlamaForCausalLM").save_pretrained(name := tmp_path / "base", max_shard_size=2000)
        assert "lm_head.weight" in cg.load(name / "model.safetensors.index.json")
    theirs, batches = lora.with_adapter(name), torch.randint(3, 30, (6, 2, 8))
    model = cg.from_torch(theirs)
    step = cg.compile(lora.trainer(model))
    optimizer = torch.optim.AdamW([x for x in theirs.parameters() if x.requires_grad], lr=1e-3)

    def expected(windows):
        optimizer.zero_grad()
        loss = theirs(input_ids=windows, labels=windows).loss
        loss.backward()
        optimizer.step()
        return loss

    for windows in batches[:-1]:
        assert_same(step(ours(windows)), expected(windows), 1e-4)
    logits = theirs(input_ids=batches[0]).logits
    model.to_torch().save_pretrained(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    assert_same(peft.PeftModel.from_pretrained(base, tmp_path)(input_ids=batches[0]).logits, logits, 2e-3)

    lora.export(tmp_path, model, step, ours(batches[0]), 5)
    assert not [
        x for x in cg.load(tmp_path / "model.safetensors").values() if lora.POSITIONS in x.shape[-2:-1]
    ]
    prompt = batches[0, :1, :3]
    np.save(tmp_path / "prompt.npy", prompt[0].numpy())
    runner = [os.path.join(os.path.dirname(sys.executable), "iree-run-module"), "--module=model.vmfb"]
    options = ["--parameters=model=model.safetensors", "--function=generate", "--input=@prompt.npy"]
    subprocess.run([*runner, *options, "--output=@tokens.npy"], cwd=tmp_path, check=True)
    tokens = theirs.generate(input_ids=prompt, max_new_tokens=5, do_sample=False, eos_token_id=None)
    assert np.load(tmp_path / "tokens.npy").tolist() == tokens[0, 3:].tolist()
    loss = cg.load_module(tmp_path / "model.vmfb").train_step(batches[-1].numpy())
    assert_same(torch.tensor(loss), expected(batches[-1]), 1e-4)
