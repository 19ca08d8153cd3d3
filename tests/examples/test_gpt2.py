"""The GPT-2 example, with the published weights, against the transformers library."""

import copy
import os

import gpt2
import pytest
import torch
from mirror import assert_same
from published import download

import compiled_grad as cg

TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote down the weather. "
    "In forty years no ship was lost on his rocks, and nobody on the mainland learned his name."
)


@pytest.fixture(scope="module")
def reference():
    paths = download(gpt2.REPOSITORY, "config.json", "model.safetensors", "tokenizer.json")
    from transformers import GPT2LMHeadModel  # takes seconds, which a skipped test can save

    return GPT2LMHeadModel.from_pretrained(os.path.dirname(paths[0])).eval()


@pytest.fixture(scope="module")
def pretrained(reference):
    model, tokenizer = gpt2.pretrained()
    return model, torch.tensor(tokenizer.encode(TEXT).ids)


@cg.no_grad()
def test_logits(pretrained, reference):
    model, tokens = pretrained
    error = torch.from_dlpack(cg.compile(model)(tokens[None, :8])) - reference(tokens[None, :8]).logits
    assert error.abs().max() < 1e-3


def test_generation_traces_once_for_all_positions(pretrained, reference):
    (model, tokens), traces = pretrained, []
    with model.register_forward_hook(lambda *_: traces.append(None)):
        generated = gpt2.generate(model, tokens[:6].tolist(), 8)
    expected = reference.generate(tokens[None, :6], max_new_tokens=8, do_sample=False)
    assert generated == expected[0, 6:].tolist()
    assert len(traces) == 1


@pytest.mark.slow("10")
@pytest.mark.parametrize("steps", [2, 10])
def test_the_first_losses_of_fine_tuning(pretrained, reference, steps):
    (model, tokens), reference = copy.deepcopy((pretrained, reference))
    batches = tokens.unfold(0, 9, 3)[:steps, None]
    optimizer, expected = torch.optim.AdamW(reference.parameters(), lr=5e-5, fused=True), []
    for windows in batches:
        optimizer.zero_grad()
        loss = reference(windows, labels=windows).loss
        loss.backward()
        optimizer.step()
        expected.append(loss.detach())
    losses = list(gpt2.fine_tune(model, batches))
    assert len(losses) == steps
    assert_same(torch.tensor(losses), torch.stack(expected), 2e-4)
