"""Data-parallel training that survives restarts. Start it with torchrun, as train.yaml does.

muster restarts the whole gang after a fault, and can give notice before it stops one. Three habits make that
cheap and exact:

- A Checkpointer saves all the state, now and then and on notice, and resumes from it.
- Each batch follows from the step and is split among the ranks, so a resumed or resized run sees the same data.
- Progress is logged often, so that `muster.dev/hang-timeout` can tell a hang from work.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from muster_checkpoint import Checkpointer
from torch.nn.parallel import DistributedDataParallel

FEATURES = 16
BATCH = 48


def batch(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in for a data loader: points, and a function of them to learn."""
    points = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(seed))
    return points, points.sin().sum(dim=1, keepdim=True)


def digest(model: torch.nn.Module) -> str:
    """Tells two runs' weights apart, down to the ninth decimal."""
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    return hashlib.sha256(" ".join(f"{weight:.9f}" for weight in weights).encode()).hexdigest()


def train(checkpoint: Path, steps: int, save_every: int, pause: float) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    checkpoints = Checkpointer(checkpoint, {"model": model, "optimizer": optimizer}, every_steps=save_every)
    attempt = os.environ.get("MUSTER_ATTEMPT", "1")
    print(f"rank {rank} of {ranks}, attempt {attempt}, starts after step {checkpoints.step}")

    shared_model = DistributedDataParallel(model)
    for step in checkpoints.steps(steps):
        points, targets = batch(step + 1)
        errors = shared_model(points[rank::ranks]) - targets[rank::ranks]
        # The ranks' gradients are averaged, which makes this the mean over the whole batch.
        loss = errors.square().sum() * ranks / BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step + 1}: loss {loss.item():.4f}")
        time.sleep(pause)

    points, targets = batch(0)
    print(f"final loss {torch.nn.functional.mse_loss(model(points), targets).item():.9f}")
    print(f"weights {digest(model)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Data-parallel training that survives restarts.")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a file that every rank can read")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--save-every", type=int, default=5, metavar="STEPS", help="0 saves only on notice")
    parser.add_argument("--pause", type=float, default=0.2, help="seconds added to a step, to leave time for faults")
    options = parser.parse_args()

    # With doubles, the order in which the ranks' gradients are summed does not show in the result.
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo")
    train(options.checkpoint, options.steps, options.save_every, options.pause)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
