"""The helper in one process."""

import os
import signal
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from muster_checkpoint import Checkpointer
from muster_transformers import RECORD, last_checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class OneProcess(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path, self.stop_file = self.folder / "runs/a.pt", self.folder / "stop-at"
        self.enterContext(mock.patch.dict(os.environ, MUSTER_STOP_FILE=str(self.stop_file), GLOO_SOCKET_IFNAME="lo"))
        self.addCleanup(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        self.state = {"model": torch.nn.Linear(2, 2)}

    def saved_step(self) -> int:
        return Checkpointer(self.path, self.state, catch_sigterm=False).step

    def test_it_saves_by_steps_by_time_and_at_the_end(self) -> None:
        steps = Checkpointer(self.path, self.state, every_steps=2).steps(5)
        self.assertEqual([self.saved_step() for _ in steps], [0, 0, 2, 2, 4])
        self.assertEqual(list(Checkpointer(self.path, self.state).steps(5)), [])
        self.assertEqual(signal.getsignal(signal.SIGTERM), signal.SIG_DFL)

        with mock.patch("time.monotonic", return_value=0) as clock:
            saved = []
            for _ in Checkpointer(self.path, self.state, every_seconds=60).steps(10):
                clock.return_value += 25
                saved.append(self.saved_step())
        self.assertEqual(saved, [5, 5, 5, 8, 8])

    def test_a_notice_is_seen_at_the_next_check_and_before_the_first_step(self) -> None:
        for _ in range(2):
            with self.assertRaises(SystemExit) as stop:
                for _ in Checkpointer(self.path, self.state, check_every=3).steps(10):
                    self.stop_file.write_text("2030-01-01T00:00:00Z")
            self.assertEqual((stop.exception.code, self.saved_step()), (75, 3))

    def test_a_save_that_fails_leaves_the_last_checkpoint_and_no_litter(self) -> None:
        checkpoints = Checkpointer(self.path, self.state, every_steps=1)
        checkpoints.advance()
        with mock.patch("os.fsync", side_effect=OSError("disk full")), self.assertRaises(OSError):
            checkpoints.advance()
        self.assertEqual(list(self.path.parent.iterdir()), [self.path])
        self.path.with_name("a.pt.1234.partial").touch()
        self.assertEqual((self.saved_step(), list(self.path.parent.iterdir())), (1, [self.path]))

    def test_mistakes_are_named(self) -> None:
        Checkpointer(self.path, self.state).save()
        with self.assertRaisesRegex(ValueError, "holds no 'critic'"):
            Checkpointer(self.path, {"critic": self.state["model"]})
        with self.assertRaisesRegex(ValueError, "check_every"):
            Checkpointer(self.path, self.state, check_every=0)
        with mock.patch.dict(os.environ, LOCAL_RANK="0", WORLD_SIZE="2"):
            self.assertRaisesRegex(RuntimeError, "init_process_group", Checkpointer, self.path, self.state)
        torch.save(self.state["model"].state_dict(), self.path)
        with self.assertRaisesRegex(ValueError, "not written by a Checkpointer"):
            Checkpointer(self.path, self.state)

    def test_the_trainer_resumes_from_the_next_checkpoint_if_it_has_deleted_the_one_on_record(self) -> None:
        for step in [5, 20]:
            (self.folder / f"checkpoint-{step}").mkdir()
        for recorded, found in [(0, None), (5, "checkpoint-5"), (10, "checkpoint-20")]:
            (self.folder / RECORD).write_text(f"{recorded}\n")
            self.assertEqual(last_checkpoint(self.folder), found and str(self.folder / found))

    def test_a_sharded_model_is_refused(self) -> None:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        fully_shard(self.state["model"], mesh=init_device_mesh("cpu", (1,)))
        with self.assertRaisesRegex(ValueError, "'model' is sharded"):
            Checkpointer(self.path, self.state)


if __name__ == "__main__":
    unittest.main()
