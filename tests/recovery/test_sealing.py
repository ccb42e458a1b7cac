"""A large snapshot gets its checksum and its copy on the buddy node beside the steps that follow."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

import endospore as es
from endospore.checkpoint.shard_writer import write_shard
from endospore.pytorch.state.capture import capture
from endospore.recovery.hostmem.mirror import MirroredSlots
from endospore.recovery.hostmem.placement import NodeSlot, Placement, SharedPlacement
from endospore.recovery.hostmem.slot_server import SlotClient, SlotServer
from endospore.recovery.hostmem.slots import MemorySlots, new_memory
from endospore.recovery.protocol.messages import Heartbeat
from endospore.recovery.protocol.watchdog import Watchdog
from endospore.recovery.runtime import checkpointer
from endospore.recovery.runtime.checkpointer import _Interruptible
from endospore.storage.locate import locate
from tests.recovery.simulation import World
from tests.recovery.test_protocol import SCRIPTS, assert_clean


def test_steps_go_on_during_a_seal_and_the_snapshot_is_kept_only_after_it(monkeypatch):
    sealed, released, seal = [], threading.Event(), MemorySlots.seal

    def slowly(slots, slot, content):
        assert not sealed or released.wait(60)
        seal(slots, slot, content)
        sealed.append(slot)

    monkeypatch.setattr(checkpointer, "_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(MemorySlots, "seal", slowly)
    model, kept = nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with es.Job(None, recovery=es.RecoveryConfig(snapshot_every=2)) as job:
        for step in job.steps(range(7)):
            if step.number == 7:
                assert len(sealed) == 1
                released.set()
                job._checkpointer.wait_staged()
            with step:
                model(torch.ones(2)).sum().backward()
                optimizer.step()
            kept.append(job._session.worker.kept.step)
    assert kept == [0, 0, 0, 0, 0, 0, 2]


@pytest.mark.parametrize(
    "name", [name if name == "plain" else pytest.param(name, marks=pytest.mark.thorough) for name in SCRIPTS]
)
def test_a_kill_at_any_point_among_slow_seals_ends_in_the_clean_result(name):
    world = partial(World, SCRIPTS[name], steps=8, replicated=False, save_every=8, slow_seals=0.4)
    for tick in range(assert_clean(world().run()).ticks):
        struck = world(seed=tick)
        assert_clean(struck.run({tick: [partial(struck.kill, tick % 3)]}))


def test_a_record_does_not_wait_behind_a_snapshot_and_a_seal_ends_only_when_the_buddy_has_it(monkeypatch):
    entered, released, fill = threading.Event(), threading.Event(), SlotClient.fill

    def slowly(client, slot, header, chunks):
        if slot == 7:
            entered.set()
            assert released.wait(60)
        fill(client, slot, header, chunks)

    with contextlib.ExitStack() as stack:
        own, shared = new_memory(), new_memory()
        for descriptor in (own, shared):
            stack.callback(os.close, descriptor)
        buddy = SlotServer("b", "127.0.0.1", b"t", [], timeout_s=60, on_handover=pytest.fail)
        stack.callback(buddy.close)
        address = "127.0.0.1", buddy.port
        placement = Placement(1, (NodeSlot("a", address, 0, 1), NodeSlot("b", address, 1, 1)))
        buddy.follow(placement)
        SharedPlacement(shared).post(placement)
        slots = MirroredSlots(own, 0, SharedPlacement(shared), b"t", timeout_s=60)
        stack.callback(slots.close)
        copy = stack.enter_context(contextlib.closing(SlotClient(address, b"t", 0, timeout_s=60)))
        slots.put(0, b"first")
        monkeypatch.setattr(SlotClient, "fill", slowly)
        (content := slots.reserve(7, 8))[:] = b"snapshot"
        sealing = stack.enter_context(ThreadPoolExecutor(1)).submit(slots.seal, 7, content)
        assert entered.wait(60)
        slots.put(1, b"second")
        assert [b"".join(copy.read(slot)[1]) for slot in (0, 1, 7)] == [b"first", b"second", b""]
        assert not sealing.done()
        released.set()
        sealing.result(60)
        assert b"".join(copy.read(7)[1]) == b"snapshot"


def test_a_share_stops_being_written_once_its_save_is_doomed(tmp_path):
    checks = itertools.count(1)

    def check():
        if next(checks) > 2:
            raise es.RecoveryError("a fault")

    source = capture({"weights": torch.zeros(64 << 20, dtype=torch.uint8)}).source
    with pytest.raises(es.RecoveryError, match="a fault"):
        write_shard(_Interruptible(source, check), locate(tmp_path / "shard"), None)
    assert next(checks) < 12 and not list(tmp_path.iterdir())


def test_ranks_that_waited_for_excused_work_get_time_to_show_that_they_went_on():
    watchdog = Watchdog(0.0)
    watchdog.start(1.0, 1000.0, 0.0)
    for now in (0.0, 50.0):
        watchdog.hear(0, Heartbeat(1, allowed_s=1000.0), now)
        watchdog.hear(1, Heartbeat(1, waiting=True), now)
        assert not watchdog.culprits({0, 1}, set(), now)
    assert not watchdog.culprits({0, 1}, {0}, 50.1)
    watchdog.hear(1, Heartbeat(1, waiting=True), 52.0)
    assert list(watchdog.culprits({0, 1}, {0}, 52.0)) == [1]
