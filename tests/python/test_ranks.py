"""The helper in real processes. Run this file by itself: it moves into a network of its own."""

import fcntl
import itertools
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).parent
# Importing PyTorch in several processes at once is slow on a small machine.
SECONDS = 600
PORTS = itertools.count(29500)


def setUpModule() -> None:
    """PyTorch's stores listen on every address."""
    user = os.getuid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


class Pod:
    def __init__(self, folder: Path, arguments: list[str], **variables: str) -> None:
        home = Path(tempfile.mkdtemp(dir=folder))
        self.stop_file, self._log = home / "stop-at", home / "log"
        self.stop_file.touch()
        variables |= {"MUSTER_STOP_FILE": str(self.stop_file), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with self._log.open("w") as log:
            command = [sys.executable, *arguments]
            self.process = subprocess.Popen(command, cwd=HERE, env=os.environ | variables, stdout=log, stderr=log)

    def log(self) -> str:
        return self._log.read_text()

    def steps(self) -> list[int]:
        return [int(step) for step in re.findall(r"step (\d+) of", self.log())]

    def sizes(self) -> list[int]:
        """The world sizes at which it has trained, in order."""
        return [int(size) for size, _ in itertools.groupby(re.findall(r"of (\d+) ranks", self.log()))]

    def weights(self) -> str:
        return self.log().split("weights [")[1].split("]")[0]

    def until(self, is_so: Callable[[], bool]) -> None:
        deadline = time.monotonic() + SECONDS
        while not is_so():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.05)

    def end(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(40)
        except subprocess.TimeoutExpired:
            self.process.kill()


class Ranks(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def start(self, arguments: list[str], **variables: str) -> Pod:
        pod = Pod(self.folder, arguments, **variables)
        self.addCleanup(pod.end)
        return pod

    def attempt(self, program: str, volumes: list[str], event: str, code: int) -> list[Pod]:
        """Runs a rank on each volume for up to 12 steps, and expects all to exit with `code`."""
        gang = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(next(PORTS)), "WORLD_SIZE": str(len(volumes))}
        pods = [
            self.start([program, str(self.folder / volume), "12"], RANK=str(rank), LOCAL_RANK="0", EVENT=event, **gang)
            for rank, volume in enumerate(volumes)
        ]
        for pod in pods:
            self.assertEqual(pod.process.wait(SECONDS), code, pod.log())
        return pods

    def test_a_run_that_one_rank_stops_twice_repeats_no_step_and_ends_on_the_same_weights(self) -> None:
        calm = self.attempt("loop.py", ["calm"] * 2, "", 0)
        for event, steps, code in [
            ("notice 1 3", range(4), 75),
            ("sigterm 0 6", range(4, 7), 75),
            # A notice in the last step is too late to matter.
            ("notice 0 11", range(7, 12), 0),
        ]:
            pods = self.attempt("loop.py", ["shared"] * 2, event, code)
            self.assertEqual([pod.steps() for pod in pods], [list(steps)] * 2)
        self.assertEqual(pods[0].weights(), calm[0].weights())

        for pod in self.attempt("loop.py", ["shared", "its-own"], "", 1):
            self.assertIn("a volume that all pods share", pod.log())

    def test_under_torchrun_a_gang_grows_and_shrinks_and_only_warned_pods_end(self) -> None:
        def torchrun(is_host: bool) -> Pod:
            rendezvous = f"--rdzv-conf=is_host={is_host},last_call_timeout=1,keep_alive_interval=2"
            flags = ["--nnodes=1:2", "--max-restarts=9", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400"]
            program = ["loop.py", str(self.folder), "1000000"]
            arguments = ["-m", "torch.distributed.run", *flags, rendezvous, "--local-addr=127.0.0.1", *program]
            # With a shared store, the agents wait for each other for ever when one joins late.
            return self.start(arguments, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

        host = torchrun(is_host=True)
        host.until(lambda: host.sizes() == [1])
        guest = torchrun(is_host=False)
        host.until(lambda: host.sizes() == [1, 2])
        guest.stop_file.write_text("2030-01-01T00:00:00Z")
        self.assertNotEqual(guest.process.wait(SECONDS), 0)
        host.until(lambda: host.sizes() == [1, 2, 1])
        host.stop_file.write_text("2030-01-01T00:00:00Z")
        self.assertNotEqual(host.process.wait(SECONDS), 0)
        self.assertEqual(host.steps(), list(range(len(host.steps()))), host.log())
        self.assertIn(f"saved step {len(host.steps())}, stopping", host.log())

    def test_the_trainer_stops_on_notice_and_resumes_from_its_last_complete_checkpoint(self) -> None:
        calm = self.attempt("trainer.py", ["calm"] * 2, "", 0)
        warned = self.attempt("trainer.py", ["shared"] * 2, "notice 1 6", 75)
        (self.folder / "shared/checkpoint-9").mkdir()  # As a save that was cut short leaves it.
        resumed = self.attempt("trainer.py", ["shared"] * 2, "", 0)
        self.assertEqual([pod.steps() for pod in warned + resumed], [list(range(7))] * 2 + [list(range(7, 12))] * 2)
        self.assertEqual(resumed[0].weights(), calm[0].weights())

        for pod in self.attempt("trainer.py", ["shared", "its-own"], "", 1):
            self.assertIn("a volume that all pods share", pod.log())


if __name__ == "__main__":
    unittest.main()
