"""Saves a PyTorch training run when muster gives notice, and resumes it.

    from muster_checkpoint import Checkpointer

    checkpoints = Checkpointer("/checkpoints/run.pt", {"model": model, "optimizer": optimizer})
    for step in checkpoints.steps(100_000):
        ...

Every rank must make the same calls in the same order, after `init_process_group` if there is one.
"""

from __future__ import annotations

import atexit
import contextlib
import glob
import os
import random
import re
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, BinaryIO, NoReturn, Protocol

import torch
import torch.distributed as dist

__all__ = ["EXIT_CODE", "Checkpointer", "Notice", "write_atomically"]

# EX_TEMPFAIL. It must not be 0, which would tell muster that the training is complete.
EXIT_CODE = 75


class Stateful(Protocol):
    """A model, an optimizer, a scheduler, a gradient scaler, or anything like them."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Ranks:
    """The processes of the job. They talk through gloo, so that asking them never waits for a GPU."""

    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        if not is_distributed and "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise RuntimeError("call torch.distributed.init_process_group first: the ranks must agree when to save")
        self.rank: int = dist.get_rank() if is_distributed else 0
        self.count: int = dist.get_world_size() if is_distributed else 1
        self._group = dist.new_group(backend="gloo") if self.count > 1 else None

    def highest(self, *values: int) -> list[int]:
        """The highest of each value on any rank. It returns once all ranks have called it."""
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        if self.count > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return [int(value) for value in tensor]

    def barrier(self) -> None:
        self.highest(0)

    def require_same_step(self, step: int, path: str | os.PathLike[str]) -> None:
        """Raises on every rank unless all have found this step to resume after."""
        latest, earliest_negated = self.highest(step, -step)
        if latest != -earliest_negated:
            raise RuntimeError(
                f"some ranks find step {latest} in {path} and others step {-earliest_negated}: "
                "it must be on a volume that all pods share"
            )

    def gather(self, value: object) -> list[object]:
        """Every rank's value, on rank 0."""
        values = [value] * self.count
        if self.count > 1:
            dist.gather_object(value, values if self.rank == 0 else None, 0, self._group)
        return values

    def log(self, message: str) -> None:
        if self.rank == 0:
            print(f"muster: {message}", file=sys.stderr, flush=True)


class Notice:
    """Tells all ranks at the same step that the job is about to be stopped, by muster or by SIGTERM."""

    def __init__(self, *, catch_sigterm: bool = True) -> None:
        self.ranks = Ranks()
        self._has_sigterm = False
        self._catches_sigterm = catch_sigterm and threading.current_thread() is threading.main_thread()
        if self._catches_sigterm:
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self._has_sigterm = True
        if callable(self._earlier_handler):
            self._earlier_handler(number, frame)

    def is_given_here(self) -> bool:
        """What this rank alone has seen. Others learn of a notice sooner or later than it, or never."""
        return self._has_sigterm or _pod_is_warned()

    def is_given(self) -> bool:
        """Whether any rank has had notice. All ranks must ask together, and get the same answer."""
        return bool(self.ranks.highest(self.is_given_here())[0])

    def exit(self) -> NoReturn:
        """Ends the process once all ranks have called it, since torchrun kills the rest when one exits."""
        self.ranks.barrier()
        # torchrun would restart the workers. That is right only in the pods that survive a shrink.
        would_restart = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")) > 0
        if would_restart and os.environ.get("LOCAL_RANK") == "0" and _pod_is_warned():
            _stop_torchrun()
        atexit.register(_leave_process_group)
        sys.exit(EXIT_CODE)

    def close(self) -> None:
        """Gives SIGTERM back its earlier meaning."""
        if self._catches_sigterm:
            self._catches_sigterm = False
            signal.signal(signal.SIGTERM, self._earlier_handler or signal.SIG_DFL)


class Checkpointer:
    """Keeps a run's state in one file, on a volume that all ranks share. Loads it if it is there.

    `state` is the same on all ranks, as in data-parallel training. `per_rank` is what differs, such as a data
    loader's position; like the random generators, it is restored only if the number of ranks is unchanged.

    It saves on notice, at the end, and after `every_steps` or `every_seconds`, where 0 means never. The ranks
    look for a notice, and at the clock, after every `check_every` steps.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        state: Mapping[str, Stateful],
        *,
        per_rank: Mapping[str, Stateful] | None = None,
        every_steps: int = 0,
        every_seconds: float = 1800,
        check_every: int = 1,
        catch_sigterm: bool = True,
    ) -> None:
        for name, value, least in [
            ("every_steps", every_steps, 0),
            ("every_seconds", every_seconds, 0),
            ("check_every", check_every, 1),
        ]:
            if not value >= least:
                raise ValueError(f"{name} must be {least} or more, not {value}")
        for name, part in state.items():
            if _is_sharded(part.state_dict()):
                raise ValueError(f"{name!r} is sharded: save it with torch.distributed.checkpoint, on a Notice")
        self.path = Path(path)
        self.step = 0
        """How many steps are done."""
        self._state, self._per_rank = dict(state), dict(per_rank or {})
        self._every_steps, self._every_seconds, self._check_every = every_steps, every_seconds, check_every
        self._generators: dict[str, Any] | None = None
        self._notice = Notice(catch_sigterm=catch_sigterm)
        self._ranks = self._notice.ranks
        if self._ranks.rank == 0:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _remove_partial_writes(self.path)
        self._resume()
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def steps(self, total: int) -> Iterator[int]:
        """Like `range(total)`, less the steps that are done. Between two steps it may save, and exit."""
        try:
            if self._generators:
                # Again, in case the program has drawn from them since loading.
                _restore_generators(self._generators)
                self._generators = None
            if self.step < total and self._notice.is_given():
                self._stop()
            while self.step < total:
                yield self.step
                if self.step + 1 < total:
                    self.advance()
                else:
                    self.step += 1
                    self.save()
        finally:
            self._notice.close()

    def advance(self) -> None:
        """Counts one step, saves if that is due, and exits on notice. For loops that cannot use `steps`."""
        self.step += 1
        is_due = self._every_steps > 0 and self.step % self._every_steps == 0
        if is_due or self.step % self._check_every == 0:
            is_old = 0 < self._every_seconds <= time.monotonic() - self._saved_at
            must_stop, must_save = self._ranks.highest(self._notice.is_given_here(), is_due or is_old)
            if must_stop:
                self._stop()
            if must_save:
                self.save()

    def save(self) -> None:
        """Saves now. When it returns on any rank, the checkpoint is on disk."""
        # On every rank, because some models gather their state from all.
        state = _state_dicts(self._state)
        ranks = self._ranks.gather({"state": _state_dicts(self._per_rank), "generators": _generators()})
        if self._ranks.rank == 0:
            checkpoint = {"step": self.step, "state": state, "ranks": ranks}
            write_atomically(self.path, lambda file: torch.save(checkpoint, file))
        self._ranks.barrier()
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def _stop(self) -> NoReturn:
        if self._saved_step != self.step:
            self.save()
        self._ranks.log(f"saved step {self.step}, stopping")
        self._notice.exit()

    def _resume(self) -> None:
        checkpoint = torch.load(self.path, map_location="cpu", weights_only=True) if self.path.exists() else None
        if checkpoint is not None:
            if not isinstance(checkpoint, dict) or not {"step", "state", "ranks"} <= checkpoint.keys():
                raise ValueError(f"{self.path} was not written by a Checkpointer")
            self.step = checkpoint["step"]
        self._ranks.require_same_step(self.step, self.path)
        if checkpoint is None:
            return
        self._load(self._state, checkpoint["state"])
        self._ranks.log(f"resuming after step {self.step} from {self.path}")
        if len(checkpoint["ranks"]) == self._ranks.count:
            own = checkpoint["ranks"][self._ranks.rank]
            self._load(self._per_rank, own["state"])
            self._generators = own["generators"]
            _restore_generators(own["generators"])
        else:
            self._ranks.log(
                f"{len(checkpoint['ranks'])} ranks are now {self._ranks.count}, so each starts its own state anew"
            )

    def _load(self, parts: Mapping[str, Stateful], saved: Mapping[str, Any]) -> None:
        for name, part in parts.items():
            if name not in saved:
                raise ValueError(f"{self.path} holds no {name!r}, only {sorted(saved)}")
            part.load_state_dict(saved[name])


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """A crash at any moment leaves either the old file or the new one.

    Each write has a file of its own, so a rank of an earlier attempt that still runs cannot write into it.
    """
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # The new name must outlast a node that is switched off next. Some file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _remove_partial_writes(path: Path) -> None:
    """Clears what earlier attempts were writing. If one of them still is, its rename fails."""
    for partial in path.parent.glob(f"{glob.escape(path.name)}.*.partial"):
        partial.unlink(missing_ok=True)


def _pod_is_warned() -> bool:
    """The file is empty until a notice. The kubelet replaces it, so it is opened anew each time."""
    try:
        return bool(Path(os.environ["MUSTER_STOP_FILE"]).read_bytes().strip())
    except (KeyError, FileNotFoundError):
        return False


def _stop_torchrun() -> None:
    """On SIGTERM, torchrun ends without closing the rendezvous, so the other pods can go on.

    A shell may stand between us. torchrun is the nearest ancestor without the variables that it gives workers.
    """
    pid = os.getppid()
    try:
        while b"TORCHELASTIC_RUN_ID=" in Path(f"/proc/{pid}/environ").read_bytes():
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        if not re.search(rb"torchrun|torch\.distributed|accelerate", Path(f"/proc/{pid}/cmdline").read_bytes()):
            raise ProcessLookupError("it is not an ancestor of this process")
        os.kill(pid, signal.SIGTERM)
    except OSError as error:
        print(f"muster: cannot stop torchrun, so this pod stays until its notice ends: {error}", file=sys.stderr)


def _leave_process_group() -> None:
    """gloo's threads can abort a process that exits with its groups open."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def _state_dicts(parts: Mapping[str, Stateful]) -> dict[str, Any]:
    return {name: part.state_dict() for name, part in parts.items()}


def _is_sharded(state: object) -> bool:
    if isinstance(state, Mapping):
        return any(_is_sharded(value) for value in state.values())
    # By name, because these classes have moved between releases.
    return type(state).__name__ in ("DTensor", "ShardedTensor")


def _generators() -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    if numpy := sys.modules.get("numpy"):
        # As a list, because loading an array needs pickle's full powers.
        kind, keys, *rest = numpy.random.get_state()
        states["numpy"] = (kind, keys.tolist(), *rest)
    return states


def _restore_generators(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(states["numpy"])
