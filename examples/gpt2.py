"""Continue a prompt with distilgpt2, after fine-tuning it on a text file if one is given."""

import argparse
import math
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import compiled_grad as torch
import compiled_grad.nn.functional as F
from compiled_grad import nn

REPOSITORY = "distilbert/distilgpt2"
VOCABULARY, POSITIONS, LAYERS, WIDTH, HEADS = 50257, 1024, 6, 768, 12
CONTEXT, BATCH = 64, 2  # of fine-tuning


class Projection(nn.Module):
    """A linear layer whose weight is stored as GPT-2's are, inputs first."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = Projection(WIDTH, 3 * WIDTH), Projection(WIDTH, WIDTH)

    def forward(self, x, positions, cache):
        q, k, v = self.c_attn(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            keys, values = cache
            keys[:, :, positions] = k
            values[:, :, positions] = v
            k, v = keys, values
        visible = torch.arange(k.shape[2]) <= positions[:, None]
        return self.c_proj(F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc, self.c_proj = Projection(WIDTH, 4 * WIDTH), Projection(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.ln_2, self.mlp = nn.LayerNorm(WIDTH), MLP()

    def forward(self, x, positions, cache):
        x = x + self.attn(self.ln_1(x), positions, cache)
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = (
            nn.Embedding.from_pretrained(torch.zeros(rows, WIDTH), freeze=False)
            for rows in (VOCABULARY, POSITIONS)
        )
        self.h = nn.ModuleList(Block() for _ in range(LAYERS))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, tokens, start=0, caches=(None,) * LAYERS):
        """The logits after each token. The caches hold the keys and values of those before `start`."""
        positions = start + torch.arange(tokens.shape[1])
        x = self.wte(tokens) + self.wpe(positions)
        for block, cache in zip(self.h, caches):
            x = block(x, positions, cache)
        return F.linear(self.ln_f(x), self.wte.weight)


def pretrained():
    model, published = GPT2(), torch.load(hf_hub_download(REPOSITORY, "model.safetensors"))
    model.load_state_dict({name: published[f"transformer.{name}"] for name in model.state_dict()})
    return model, Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


@torch.no_grad()
def generate(model, prompt, count, temperature=0):
    """The `count` tokens after the prompt. At temperature 0 each is the likeliest."""
    tokens = list(prompt)
    caches = [torch.zeros(2, 1, HEADS, len(prompt) + count, WIDTH // HEADS) for _ in range(LAYERS)]

    @torch.compile
    def choose_next(token, position):
        logits = model(token.view(1, 1), position, caches)[0, 0]
        return torch.multinomial((logits / temperature).softmax(0), 1) if temperature else logits.argmax()

    for position in range(len(prompt) + count - 1):
        # As a tensor the position is a run-time value, so one compile serves them all.
        chosen = choose_next(torch.tensor(tokens[position]), torch.tensor(position))
        if position == len(tokens) - 1:
            tokens.append(chosen.item())
    return tokens[len(prompt) :]


def fine_tune(model, batches, rate=5e-5):
    """Take a step on each batch of token windows, and yield its loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)

    @torch.compile
    def train_step(windows):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss

    for windows in batches:
        yield train_step(windows).item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token")
    parser.add_argument("--fine-tune", type=Path, metavar="PATH", help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=50, help="of fine-tuning")
    options = parser.parse_args(arguments)
    if not 0 <= options.temperature < math.inf:
        parser.error("the temperature must be 0 or more")
    try:
        text = options.fine_tune.read_text("utf-8-sig") if options.fine_tune else None
        model, tokenizer = pretrained()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt or not 0 <= options.tokens <= POSITIONS - len(prompt):
        parser.error(f"the prompt must not be empty, and must fit in {POSITIONS} tokens with what follows it")

    torch.manual_seed(0)
    if text is not None:
        data = torch.tensor(tokenizer.encode(text).ids)
        if len(data) <= CONTEXT:
            parser.error(f"the text has {len(data)} tokens, and at least {CONTEXT + 1} are needed")
        starts = torch.randint(len(data) - CONTEXT, (options.steps, BATCH, 1))
        for step, loss in enumerate(fine_tune(model, data[starts + torch.arange(CONTEXT + 1)]), 1):
            print(f"step {step}: loss {loss:.3f}")
    print(tokenizer.decode(prompt + generate(model, prompt, options.tokens, options.temperature)))


if __name__ == "__main__":
    main()
