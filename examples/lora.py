"""Fine-tune a published language model with LoRA on a text file, save the adapter, and export a module.

The module trains and generates without Python. The script ends by printing a command that runs it.
It needs PyTorch, peft and transformers 5.27 or later, which define the model.
"""

import argparse
import shlex
from pathlib import Path

import numpy as np
import peft
import transformers

import compiled_grad as cg

CONTEXT, BATCH = 64, 2  # of fine-tuning
POSITIONS = 128  # that the key-value cache holds


def with_adapter(name):
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))


def trainer(model, rate=1e-3):
    """A function that takes a step on a batch of token windows, and returns its loss."""
    optimizer = cg.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=rate)

    def train_step(windows):
        optimizer.zero_grad()
        loss = model(input_ids=windows, labels=windows, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss

    return train_step


def generator(model, count):
    """A function from a prompt to the `count` likeliest tokens after it."""
    cache = transformers.StaticCache(model.config, POSITIONS)

    def choose_next(token):
        return model(input_ids=token.view(1, 1), cache=cache).logits[0, 0].argmax()

    @cg.no_grad()
    def generate(prompt):
        cache.reset()
        length, chosen = prompt.shape[0], cg.zeros(POSITIONS, dtype=cg.long)
        chosen[:length] = prompt

        def advance(t):
            chosen[t + 1] = cg.where(t + 1 < length, chosen[t + 1], choose_next(chosen[t]))

        cg.fori_loop(0, length + count - 1, advance)
        return chosen[length : length + count].clone()

    with cg.no_grad():
        choose_next(cg.tensor(0))  # the cache makes its tensors on first use
    cache.reset()
    return generate


def export(folder, model, train_step, windows, count):
    prompt = windows[0, :4]
    functions = {"train_step": (train_step, (windows,)), "generate": (generator(model, count), (prompt,))}
    weights, axes = folder / "model.safetensors", {"prompt": {0: "length"}}
    cg.export(folder / "model.vmfb", functions, weights=weights, dynamic=axes, cpu="host")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder"
    )
    parser.add_argument("--bits", type=int, choices=(8, 4), help="quantize the frozen weights")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--out", type=Path, default=Path("lora"), help="the folder to write")
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_text("utf-8-sig")
        tokenizer, original = (
            transformers.AutoTokenizer.from_pretrained(options.model),
            with_adapter(options.model),
        )
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    data, prompt = cg.tensor(tokenizer.encode(text)), tokenizer.encode(options.prompt)
    if len(data) <= CONTEXT:
        parser.error(f"the text has {len(data)} tokens, and at least {CONTEXT + 1} are needed")
    if not prompt or not 0 < options.tokens <= POSITIONS - len(prompt) or options.steps < 1:
        parser.error(f"give a prompt, a step and a token at least, and at most {POSITIONS} tokens in all")

    cg.manual_seed(0)
    model = cg.from_torch(original)
    if options.bits:
        cg.quantize(model, options.bits)
    train_step = cg.compile(trainer(model))
    batches = data[cg.randint(len(data) - CONTEXT, (options.steps, BATCH, 1)) + cg.arange(CONTEXT)]
    for step, windows in enumerate(batches, 1):
        print(f"step {step}: loss {train_step(windows).item():.3f}")
    model.to_torch().save_pretrained(options.out)

    export(options.out, model, train_step, batches[0], options.tokens)
    np.save(options.out / "prompt.npy", prompt)
    generated = cg.load_module(options.out / "model.vmfb").generate(prompt)
    print(tokenizer.decode(prompt + generated.tolist()))
    print(f"cd {shlex.quote(str(options.out))} && iree-run-module --module=model.vmfb", end=" ")
    print("--parameters=model=model.safetensors --function=generate --input=@prompt.npy")


if __name__ == "__main__":
    main()
