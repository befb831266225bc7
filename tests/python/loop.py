"""A training loop that draws from every random generator. `EVENT` says which rank meets what, at which step."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from muster_checkpoint import Checkpointer


class Position:
    """Stands in for a data loader, whose place differs between ranks."""

    def __init__(self, start: int) -> None:
        self.value = start

    def state_dict(self) -> dict[str, int]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.value = state["value"]


def meet_event(rank: int, step: int) -> None:
    event = os.environ.get("EVENT")
    if event == f"notice {rank} {step}":
        Path(os.environ["MUSTER_STOP_FILE"]).write_text("2030-01-01T00:00:00Z")
    elif event == f"sigterm {rank} {step}":
        signal.raise_signal(signal.SIGTERM)


def main(folder: str, steps: int) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(rank)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    position = Position(100 * rank)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    checkpoints = Checkpointer(Path(folder, "run.pt"), state, per_rank={"position": position})
    for step in checkpoints.steps(steps):
        position.value += 1
        target = random.random() + numpy.random.rand() + position.value
        optimizer.zero_grad()
        (model(torch.randn(4)) - target).square().sum().backward()
        optimizer.step()
        schedule.step()
        print(f"step {step} of {ranks} ranks", flush=True)
        meet_event(rank, step)
        time.sleep(0.05)
    print("weights", torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
