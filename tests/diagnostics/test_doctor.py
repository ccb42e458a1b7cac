import ctypes
import json
import mmap
import os
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from endospore import UsageError
from endospore.cli import main
from endospore.diagnostics import stress_detect
from endospore.diagnostics.doctor import links
from endospore.diagnostics.doctor.counters import check_counters
from endospore.diagnostics.doctor.health import Faulty
from endospore.diagnostics.doctor.memtest import check_memory
from endospore.pytorch.intercept import intercept
from endospore.pytorch.state import generators
from tests.diagnostics.faults import flip

CPUS = sorted(os.sched_getaffinity(0))
aten = torch.ops.aten


def test_a_sound_host_is_healthy_and_training_is_left_as_it_was():
    def state():
        return generators.capture(), torch.get_num_threads(), os.sched_getaffinity(0)

    random.random(), np.random.rand(), torch.rand(1)
    before = state()
    with torch.autocast("cpu"):
        health = stress_detect(seconds=0.1)
    assert (health.status, health.code) == ("healthy", 0) and state() == before
    assert [check.target for check in health.checks if check.name == "compute"][: len(CPUS)] == [
        f"cpu:{cpu}" for cpu in CPUS
    ]


@pytest.mark.parametrize(
    ("check", "operator", "turn"),
    [("compute", aten.mm.default, 1), ("compute", aten.tanh.default, 1), ("memory", aten.equal.default, 0)],
)
def test_one_cpu_that_flips_a_lowest_bit_once_is_singled_out(check, operator, turn):
    turns = iter(range(10**9))

    def damage(operator, run, args, kwargs):
        strikes = os.sched_getaffinity(0) == {CPUS[-1]} and next(turns) == turn
        if strikes and check == "memory":  # Between the writing and the reading.
            flip(args[0], 77, 0)
        result = run(*args, **kwargs)
        if strikes and check == "compute":
            flip(result, 77, 0)
        return result

    with intercept([operator], damage):
        health = stress_detect(check, seconds=0.01, devices=[f"cpu:{cpu}" for cpu in CPUS[-2:]])
    assert (health.status, health.code) == ("faulty", 2)
    assert [one.target for one in health.checks if one.status != "healthy"] == [f"cpu:{CPUS[-1]}"]


def test_two_addresses_that_reach_the_same_memory_are_found():
    page, libc = mmap.PAGESIZE, ctypes.CDLL(None)
    with os.fdopen(os.memfd_create("memory"), "r+b") as file:
        file.truncate(8 * page)
        words = torch.frombuffer(mmap.mmap(file.fileno(), 8 * page), dtype=torch.int64)
        assert "5 patterns" in check_memory(words, 0)
        fixed = mmap.MAP_SHARED | 0x10
        place, access = ctypes.c_void_p(words.data_ptr() + 6 * page), mmap.PROT_READ | mmap.PROT_WRITE
        libc.mmap(place, ctypes.c_size_t(page), access, fixed, file.fileno(), ctypes.c_long(2 * page))
    with pytest.raises(Faulty, match=f"byte {2 * page:,} reads"):
        check_memory(words, 0)


def test_a_disk_that_changes_a_byte_is_faulty_and_one_that_cannot_be_used_is_not(tmp_path, monkeypatch):
    assert stress_detect("disk", folder=tmp_path / "absent").code == 1
    sync = os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (os.pwrite(descriptor, b"rot", 5000), sync(descriptor))
    )
    health = stress_detect("disk", "shared-memory", folder=tmp_path)
    assert {check.status for check in health.checks} == {"faulty"} and "byte 5,000" in str(health)
    assert list(tmp_path.iterdir()) == []


def test_a_device_that_is_not_there_could_not_run_and_nonsense_is_refused():
    for device in ("cuda:99", "cpu:99999"):
        assert stress_detect("aic", devices=[device], seconds=0.01).status == "could-not-run"
    assert stress_detect("hccs").code == 1
    for arguments, options in ((["cores"], {}), ([], {"seconds": 0}), ([], {"devices": ["npu"]})):
        with pytest.raises(UsageError):
            stress_detect(*arguments, **options)


@pytest.mark.parametrize(
    ("answers", "status", "detail"),
    [
        ({}, "healthy", "3 corrected memory errors"),
        ({"TotalEccErrors": lambda _, kind, __: 2}, "faulty", "2 uncorrected"),
        ({"RemappedRows": lambda _: (0, 1, 0, 1)}, "faulty", "could not be remapped"),
        ({"PcieReplayCounter": "GPU_IS_LOST"}, "faulty", "lost"),
    ],
)
def test_the_drivers_counters_are_judged(monkeypatch, answers, status, detail):
    nvml = pytest.importorskip("pynvml")

    def refusal(name):
        def refuse(*_):
            raise nvml.NVMLError(getattr(nvml, f"NVML_ERROR_{name}"))

        return refuse

    queries = dict.fromkeys(
        ("RemappedRows", "RetiredPagesPendingStatus", "PcieReplayCounter"), "NOT_SUPPORTED"
    )
    queries |= {"HandleByUUID": str, "TotalEccErrors": lambda _, kind, __: 0 if kind else 3, **answers}
    driver = {f"nvmlDeviceGet{name}": refusal(q) if isinstance(q, str) else q for name, q in queries.items()}
    assert driver.keys() <= vars(nvml).keys()
    stand_in = SimpleNamespace(**vars(nvml) | driver | {"nvmlInit": bool, "nvmlShutdown": bool})
    monkeypatch.setitem(sys.modules, "pynvml", stand_in)
    check = check_counters("cuda:0", "GPU-0")
    assert check.status == status and detail in check.detail


def test_a_large_job_tests_each_rank_within_and_across_hosts_of_any_size():
    hosts = [f"host{host}" for host in range(40) for _ in range(1 + host % 8)]
    pairs = links.choose_pairs(hosts)
    assert sorted(links.in_rounds(pairs)) == pairs and len(pairs) < 12 * len(hosts)
    across = [pair for pair in pairs if hosts[pair[0]] != hosts[pair[1]]]
    assert all(sum(rank in pair for pair in across) >= 3 for rank in range(len(hosts)))
    assert len(pairs) - len(across) == 5 * sum(size * (size - 1) // 2 for size in range(1, 9))


def test_a_slow_network_is_no_fault_but_one_slow_rank_in_it_is_named():
    hosts = ["a", "a", "b", "b", "c", "c"]
    trials = [
        links._LinkMeasurement(pair, 9e10 if hosts[pair[0]] == hosts[pair[1]] else 1e8 if 3 in pair else 1e9)
        for pair in links.choose_pairs(hosts)
    ]
    faulty = [check for check in links._judge(trials, hosts) if check.status == "faulty"]
    assert len(faulty) == 5 and (faulty[-1].target, faulty[-1].detail) == (
        "rank 3 (b)",
        "it is in all 4 faulty pairs",
    )


def test_the_command_starts_its_own_ranks_and_reports_by_its_status(capsys, tmp_path):
    assert main(["doctor", "--seconds", "0.1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    healthy = {check["name"] for check in report["checks"] if check["status"] == "healthy"}
    assert report["status"] == "healthy" and healthy >= {
        "compute",
        "memory",
        "disk",
        "shared-memory",
        "links",
    }
    assert main(["doctor", "disk", "--folder", str(tmp_path / "absent")]) == 1
    assert "could not run: disk" in capsys.readouterr().out and main(["doctor", "cores"]) == 2
