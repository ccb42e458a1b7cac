"""A real Slurm cluster on one machine. Each host has namespaces of its own, and reaches only the others."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from tests.recovery.network import Network
from tests.recovery.runs import wait_for

PACKAGES = "slurmctld slurmd slurm-client munge iproute2"
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=controller(10.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
NodeName=n[1-{nodes}] NodeAddr=10.0.0.[2-{last}] CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class SlurmCluster(contextlib.ExitStack):
    """Nodes n1, n2, ... whose names do not resolve. Each has two GPUs as far as Slurm knows."""

    def __init__(self, home, nodes):
        super().__init__()
        missing = [name for name in ("slurmctld", "slurmd", "srun", "munged", "ip") if not shutil.which(name)]
        assert not missing, (
            f"{missing} are missing. Run `apt-get install --no-install-recommends {PACKAGES}`."
        )
        assert Network.is_possible(), "making network namespaces takes root"
        self.home, self._nodes, self._hosts = home, nodes, {}
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "PET_"))},
            "SLURM_CONF": str(home / "slurm.conf"),
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
        }

    def start(self):
        home, nodes = self.home, self._nodes
        (home / "slurm.conf").write_text(_CONFIGURATION.format(home=home, nodes=nodes, last=nodes + 1))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (home / "key").touch(0o400)
        (home / "key").write_bytes(secrets.token_bytes(1024))
        self._network = self.enter_context(Network())
        files = " ".join(f"--{kind}-file={home}/munge.{kind}" for kind in ("pid", "log", "seed"))
        munge = f"munged -f --key-file={home}/key --socket={home}/munge.socket {files}"
        self._boot("controller", f"{munge} && slurmctld -D")
        wait_for((home / "controller.pid").exists, 30)
        for number in range(1, nodes + 1):
            (home / f"n{number}").mkdir()
            self._boot(f"n{number}", f"slurmd -D -N n{number}")
        wait_for(lambda: self.run("sinfo", "-h", "-o", "%t %D").stdout.split() == ["idle", str(nodes)], 30)
        return self

    def popen(self, *command, **options):
        """Start a command on the controller's host. It ends with the cluster at the latest."""
        inside = *self._on(1), "unshare", "--pid", "--fork", "--kill-child"
        process = subprocess.Popen(
            [*inside, *map(str, command)],
            **{"stdin": subprocess.DEVNULL, "env": self._environment, "text": True, **options},
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def run(self, *command, timeout_s=240, **options):
        process = self.popen(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        output, errors = process.communicate(timeout=timeout_s)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def run_on(self, node, *command):
        """Run a command among a node's processes, as a login there would."""
        pid = self._hosts[node][1].pid
        (first,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        inside = "nsenter", f"--target={first}", "--net", "--pid", "--uts", "--mount"
        return subprocess.run(
            [*inside, *command], env=self._environment, capture_output=True, text=True, timeout=30
        )

    def job(self, number):
        """The fields that `scontrol show job` has."""
        words = self.run("scontrol", "show", "job", number).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def power_off(self, node):
        """Its packets vanish, and all its processes end. Nobody is told."""
        host, process = self._hosts[node]
        self._network.unplug(host)
        process.kill()
        process.wait()

    def mark_down(self, node):
        """What the controller does by itself after `SlurmdTimeout`, 300 s by default."""
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test").check_returncode()

    def _on(self, host):
        """`ip netns exec` would hide /sys/fs/cgroup, without which slurmd does not start."""
        return "nsenter", f"--net=/run/netns/{self._network.on(host)[3]}"

    def _boot(self, name, command):
        host = self._network.add_host()
        apart = "unshare", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"
        with (self.home / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [*self._on(host), *apart, "bash", "-c", f"hostname {name}; {command} & wait"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        self._hosts[name] = host, process
