"""A Fabric script. Arguments: the strategy, and "fail" or "exit" for what rank 1 does at the very end."""

import contextlib
import json
import sys
from pathlib import Path

import torch
from lightning_fabric import Fabric

import lightning_hogwild  # noqa: F401


def train(fabric):
    model = torch.nn.Embedding(2, 1, sparse=True, _weight=torch.zeros(2, 1))
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
    for _ in range(3 + fabric.global_rank):
        optimizer.zero_grad()
        fabric.backward(model(torch.tensor([fabric.global_rank])).neg().sum())
        optimizer.step()
    fabric.barrier()
    Path(f"rank-{fabric.global_rank}.json").write_text(json.dumps(model.weight.flatten().tolist()))
    if "fail" in sys.argv and fabric.global_rank == 1:
        raise KeyError("late")
    with contextlib.suppress(SystemExit):
        sys.exit(2)  # One that is caught ends nothing.
    if "exit" in sys.argv and fabric.global_rank == 1:
        sys.exit(3)


if __name__ == "__main__":
    fabric = Fabric(strategy=sys.argv[1], accelerator="cpu", devices=2)
    if sys.argv[1] == "hogwild":
        fabric.launch()
        train(fabric)
    else:
        fabric.launch(train)
