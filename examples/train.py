"""Data-parallel training that survives restarts. Start it with torchrun, as train.yaml does.

muster restarts the whole gang after a fault. Three habits make that cheap and exact:

- The checkpoint holds all the state, and replaces the last one in a single rename.
- Each batch follows from the step and the rank, so a resumed run sees the same data.
- Progress is logged often, so that `muster.dev/hang-timeout` can tell a hang from work.
"""

import argparse
import glob
import os
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FEATURES = 16


def batch(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in for a data loader: points, and a function of them to learn."""
    points = torch.randn(64, FEATURES, generator=torch.Generator().manual_seed(seed))
    return points, points.sin().sum(dim=1, keepdim=True)


def save(state: dict[str, object], path: Path) -> None:
    """A crash at any moment leaves either the old checkpoint or the new one.

    Each save has a file of its own, so a rank of an earlier attempt that still runs cannot write into it.
    """
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    with partial.open("xb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def remove_partial_saves(path: Path) -> None:
    """Clears what earlier attempts were writing. If one of them still is, its rename fails."""
    for partial in path.parent.glob(f"{glob.escape(path.name)}.*.partial"):
        partial.unlink(missing_ok=True)


def train(checkpoint: Path, steps: int, save_every: int, pause: float) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if rank == 0:
        remove_partial_saves(checkpoint)
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    attempt = os.environ.get("MUSTER_ATTEMPT", "1")
    print(f"rank {rank} of {ranks}, attempt {attempt}, starts after step {done}")

    shared_model = DistributedDataParallel(model)
    for step in range(done + 1, steps + 1):
        points, targets = batch(step * ranks + rank)
        loss = torch.nn.functional.mse_loss(shared_model(points), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % save_every == 0:
            if rank == 0:
                save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, checkpoint)
            print(f"step {step}: loss {loss.item():.4f}")
        time.sleep(pause)

    points, targets = batch(0)
    print(f"final loss {torch.nn.functional.mse_loss(model(points), targets).item():.9f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Data-parallel training that survives restarts.")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a file that every rank can read")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--save-every", type=int, default=5, metavar="STEPS")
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
