"""Train a small character-level GPT, print a sample, and measure its loss on text that it has not seen."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

from tqdm import trange

import compiled_grad as torch
import compiled_grad.nn.functional as F
from compiled_grad import nn

LAYERS, WIDTH, HEADS, CONTEXT, BATCH = 4, 128, 4, 64, 16
PEAK_RATE, WARM_UP = 3e-3, 50


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight)))

    def loss(self, windows):
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(model, data, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK_RATE, betas=(0.9, 0.99), weight_decay=0.1)

    @torch.compile  # drawing the batch, forward, backward and the update are one call of compiled code
    def train_step():
        starts = torch.randint(len(data) - CONTEXT, (BATCH, 1))
        optimizer.zero_grad()
        loss = model.loss(data[starts + torch.arange(CONTEXT + 1)])
        loss.backward()
        optimizer.step()
        return loss

    for step in (bar := trange(steps, desc="training")):
        decay = (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min((step + 1) / WARM_UP, decay)
        bar.set_postfix(loss=f"{train_step().item():.3f}", refresh=False)


@torch.no_grad()
def sample(model, prompt, length):
    @torch.compile
    def extend(window):
        chances = (model(window[None, :-1])[0, -1] / 0.7).softmax(-1)
        window[-1:] = torch.multinomial(chances, 1)

    buffer = torch.zeros(CONTEXT + length, dtype=torch.long)
    buffer[:CONTEXT] = prompt
    for start in range(length):
        extend(buffer[start : start + CONTEXT + 1])  # the slice's offset causes no new compile
    return buffer[CONTEXT:]


@torch.no_grad()
def held_out_loss(model, data):
    windows, loss = data.unfold(0, CONTEXT + 1, CONTEXT), torch.compile(model.loss)
    return sum(loss(batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", nargs="?", type=Path, help="a UTF-8 text file; by default, Python's help topics"
    )
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args(arguments)
    try:
        text = options.path.read_text("utf-8-sig") if options.path else "".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.path} as UTF-8 text: {error}")
    if len(text) < (least := 10 * (CONTEXT + 1)):
        parser.error(f"the text has {len(text)} characters, and at least {least} are needed")

    letters = sorted(set(text))
    numbers = {letter: number for number, letter in enumerate(letters)}
    data, split = torch.tensor([numbers[letter] for letter in text]), len(text) * 9 // 10
    torch.manual_seed(0)
    model = GPT(len(letters))
    train(model, data[:split], options.steps)
    print("".join(letters[number] for number in sample(model, data[split : split + CONTEXT], 400).tolist()))
    print(f"\nheld-out loss {held_out_loss(model, data[split:]):.3f}")


if __name__ == "__main__":
    main()
