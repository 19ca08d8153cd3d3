"""Train a classifier of spirals in several processes, each with its share of every batch.

    mpirun -n 2 python examples/data_parallel.py --checkpoint spirals.safetensors

If the job is cut short, the same command goes on from the last epoch that it finished.
"""

import argparse
import math
from pathlib import Path

import compiled_grad as cg
import compiled_grad.distributed as dist
import compiled_grad.nn.functional as F
from compiled_grad import nn, optim
from compiled_grad.nn.parallel import DistributedDataParallel
from compiled_grad.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH, CLASSES = 96, 3  # the batch of all ranks together


def spirals(count):
    labels, radius = cg.arange(count) % CLASSES, cg.rand(count)
    angle = 2 * math.pi * labels / CLASSES + 5 * radius + 0.2 * cg.randn(count)
    return TensorDataset(cg.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, help="a file that every rank can read")
    args = parser.parse_args()

    dist.init_process_group("mpi")
    cg.manual_seed(0)
    data = spirals(10 * BATCH)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=BATCH // dist.get_world_size(), sampler=sampler)
    network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, CLASSES))
    model = DistributedDataParallel(network)
    optimizer = optim.AdamW(model.parameters(), lr=0.01)

    done = 0
    if args.checkpoint and args.checkpoint.exists():
        saved = cg.load(args.checkpoint)
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epochs"]

    @cg.compile
    def backward(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()  # the ranks average their gradients as the call ends
        return loss.detach()

    update = cg.compile(optimizer.step)

    for epoch in range(done, args.epochs):
        sampler.set_epoch(epoch)
        total = cg.zeros(())
        for x, y in loader:
            total += backward(x, y)
            update()
        dist.all_reduce(total, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            if args.checkpoint:
                state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
                cg.save(state | {"epochs": epoch + 1}, args.checkpoint)
            loss = total.item() / len(loader)
            print(f"epoch {epoch + 1} on {dist.get_world_size()} ranks: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
