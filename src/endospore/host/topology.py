"""What sysfs says of this host: cores, NUMA nodes, accelerators and the cgroup's CPU quota."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from endospore.errors import UsageError
from endospore.host.cpulists import parse_cpus

# By PCI vendor: the classes that compute, and the variables that choose among the devices.
_ACCELERATORS = {
    "0x10de": (("0x0300", "0x0302"), ("CUDA_VISIBLE_DEVICES",)),
    "0x1002": (("0x0300", "0x0380", "0x1200"), ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")),
    "0x19e5": (("0x1200",), ("ASCEND_RT_VISIBLE_DEVICES",)),
    "0x1da3": (("0x1200",), ("HABANA_VISIBLE_MODULES",)),
}


@dataclass(frozen=True)
class Device:
    """A GPU or an NPU, by its PCI address. `node` is None where the firmware does not say."""

    address: str
    node: int | None = None


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The part of a host that this process may use.

    Attributes:
        nodes: Each NUMA node's cores, and each core's hyperthreads.
        distances: From each node to each other, as the firmware rates them.
        devices: The visible accelerators, in the order of local ranks.
        quota: How many CPUs' worth of time the cgroup grants, if it sets a limit.
    """

    nodes: Mapping[int, tuple[tuple[int, ...], ...]]
    distances: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    devices: tuple[Device, ...] = ()
    quota: float | None = None

    @property
    def cpus(self) -> tuple[int, ...]:
        return tuple(cpu for cores in self.nodes.values() for core in cores for cpu in core)


def read_topology(
    root: str | os.PathLike[str] = "/",
    *,
    allowed: Collection[int] | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Topology:
    """Read the `sys` and `proc` under `root`. What is absent there is done without.

    `allowed` is by default this thread's affinity, which the kernel keeps within the cpuset under
    either version of cgroups.
    """
    if allowed is None:
        if not hasattr(os, "sched_getaffinity"):
            raise UsageError("binding workers to cores needs Linux.")
        allowed = os.sched_getaffinity(0)
    root, allowed = Path(root), set(allowed)
    system = root / "sys/devices/system"
    folders = dict(sorted((int(path.name[4:]), path) for path in system.glob("node/node[0-9]*")))
    homes = {cpu: node for node, path in folders.items() for cpu in parse_cpus(read_text(path / "cpulist"))}
    cores: dict[int, dict[int, list[int]]] = {}
    for cpu in sorted(allowed):
        siblings = parse_cpus(read_text(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault(homes.get(cpu, 0), {}).setdefault(min(siblings, default=cpu), []).append(cpu)
    return Topology(
        nodes={node: tuple(map(tuple, cores[node].values())) for node in sorted(cores)},
        distances={
            node: dict(zip(folders, map(int, read_text(path / "distance").split()), strict=False))
            for node, path in folders.items()
        },
        devices=_devices(root, homes, environment),
        quota=min(_quotas(root), default=None),
    )


def _devices(root: Path, homes: Mapping[int, int], environment: Mapping[str, str]) -> tuple[Device, ...]:
    # In a container sysfs lists all of the host's GPUs, and the driver only those that were passed in.
    passed = {path.name: read_text(path / "information") for path in root.glob("proc/driver/nvidia/gpus/*")}
    by_vendor: dict[str, list[Device]] = {vendor: [] for vendor in _ACCELERATORS}
    for path in sorted(root.glob("sys/bus/pci/devices/*")):
        vendor = read_text(path / "vendor")
        if vendor not in _ACCELERATORS or not read_text(path / "class").startswith(_ACCELERATORS[vendor][0]):
            continue
        if vendor == "0x10de" and passed and path.name not in passed:
            continue
        node, near = (
            read_text(path / "numa_node"),
            {homes.get(c) for c in parse_cpus(read_text(path / "local_cpulist"))},
        )
        by_vendor[vendor].append(
            Device(path.name, int(node) if node.isdecimal() else near.pop() if len(near) == 1 else None)
        )
    vendor, devices = max(by_vendor.items(), key=lambda pair: len(pair[1]))
    for variable in _ACCELERATORS[vendor][1]:
        if variable in environment:
            devices = list(_chosen(devices, environment[variable], passed))
    return tuple(devices)


def _chosen(devices: list[Device], choice: str, descriptions: Mapping[str, str]) -> Iterator[Device]:
    """Apply `CUDA_VISIBLE_DEVICES` or its like: indices or UUID prefixes, up to the first invalid entry."""
    for entry in map(str.strip, choice.split(",")):
        if re.fullmatch(r"[0-9]{1,6}", entry):
            found = devices[int(entry) : int(entry) + 1]
        else:
            found = [
                d for d in devices if entry.startswith("GPU-") and entry in descriptions.get(d.address, "")
            ]
        if not found:
            return
        yield found[0]


def _quotas(root: Path) -> Iterator[float]:
    """The limits of this process's cgroup and of those above it."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            if match := re.fullmatch(
                r"([0-9]+) ([1-9][0-9]*)", " ".join(read_text(folder / f) for f in files)
            ):
                yield int(match[1]) / int(match[2])


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
