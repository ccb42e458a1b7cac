"""Starting `train.py` for real, and reading what it did."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from endospore.events import EventReader
from tests.warm.interpreter import warm_python

SCRIPT = Path(__file__).with_name("train.py")
EACH_STEP = "--snapshot-every=1"
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "ENDOSPORE_TOKEN": "known only to the tests",
}


def endospore_run(workers, *flags):
    return ["-m", "endospore", "run", f"--nproc-per-node={workers}", *flags]


def torchrun(workers, *flags):
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", *address, f"--nproc-per-node={workers}", *flags]


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while True:
        began = time.thread_time()
        if found := condition():
            return found
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(max(0.005, 5 * (time.thread_time() - began)))  # Leave the cores to what is waited for.


@contextlib.contextmanager
def held(folder, fault):
    """Wait for the script to reach a planned `hold`, and let it go on afterwards."""
    wait_for((folder / f"fault-{fault}").exists)
    yield
    (folder / f"go-{fault}").touch()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def lose_the_head(start, marker):
    """Run two nodes to their end. Once `marker` exists, the head is killed and started again."""
    flags = "--nnodes=2", f"--master-port={free_port()}"
    with start(endospore_run(1, *flags, "--node-rank=1")) as other:
        with start(endospore_run(1, *flags, "--node-rank=0")):
            wait_for(marker.exists)
        start(endospore_run(1, *flags, "--node-rank=0")).finish()
        return other.finish()


class Run:
    """One start of a script. Several may share a folder, one after the other.

    Only with `cold` or `gpu` is `process` the launcher itself, and not its stand-in. See `tests.warm`.
    """

    def __init__(
        self,
        folder,
        launcher,
        *arguments,
        faults=(),
        script=SCRIPT,
        gpu=False,
        cold=False,
        inside=(),
        imports=(),
    ):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self._log = folder / f"output-{time.monotonic_ns()}.txt"
        command = [
            *inside,
            sys.executable if cold or gpu else warm_python(*imports),
            *launcher,
            script,
            folder,
            *arguments,
            *(f"--fault={f}" for f in faults),
        ]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                env={**os.environ, **ENVIRONMENT, **({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})},
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        if kind:
            print(self.output)

    def finish(self, status=0, timeout_s=240):
        with self:
            assert self.process.wait(timeout_s) == status
        return self

    @property
    def output(self):
        return self._log.read_text()

    def trace(self, what, rank=None):
        path = self.folder / "trace.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [e for e in map(json.loads, lines) if e["what"] == what and rank in (None, e["rank"])]

    def events(self, name):
        return [event for event in EventReader(self.folder / "run").read() if event["event"] == name]

    def commits(self, rank):
        return [entry["step"] for entry in self.trace("commit", rank)]

    def logged_steps(self):
        return [event["step"] for event in self.events("step")]

    def recoveries(self):
        return [(event["source"], event["step"]) for event in self.events("recovered")]

    def most_steps_lost(self):
        return max(event["steps_lost"] for event in self.events("recovered"))

    def digests(self):
        return {entry["rank"]: entry["digest"] for entry in self.trace("end")}
