"""Ranks that reach the coordinator through their node: in simulation, and over real sockets."""

import contextlib
import itertools
import math
import os
import queue
import resource
import socket
import threading
from functools import partial

import pytest

from endospore import RecoveryConfig
from endospore.events import EventLog, EventReader, kinds
from endospore.host.limits import raise_open_files_limit
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.node_messages import AlikeReports, AlikeVotes, decode_vote
from endospore.recovery.protocol.policy import Supervision
from endospore.recovery.protocol.tally import Reports, Tally
from endospore.recovery.protocol.watchdog import Watchdog
from endospore.recovery.rpc.channel import Channel
from endospore.recovery.rpc.event_loop import EventLoop
from endospore.recovery.rpc.relay import HOST, Relay
from endospore.recovery.rpc.server import Server
from tests.recovery.crowd import PER_NODE, TOKEN, Crowd
from tests.recovery.simulation import World
from tests.recovery.test_protocol import SCRIPTS, assert_clean, bad_once, run_to

NODES = {"size": 4, "per_host": 2, "relayed": True}


@contextlib.contextmanager
def serving(size, on_event=lambda event: None):
    server = Server(size, TOKEN, host=HOST, supervision=Supervision(max_restarts=9), on_event=on_event)
    with contextlib.closing(server):
        for rank in range(size):
            server.admit(rank, 1)
        yield server


def test_a_step_costs_the_server_three_messages_a_node_and_few_bytes_a_rank(monkeypatch):
    monkeypatch.setattr(Watchdog, "stall_time", math.inf)  # However slow this machine is.
    size, events = 256, queue.SimpleQueue()
    with serving(size, events.put) as server, contextlib.closing(Crowd(server.port, size)) as crowd:
        server._keepalive_s = math.inf
        crowd.step()
        crowd.counts.clear()
        crowd.step()
        steps = (e for e in iter(partial(events.get, timeout=60), None) if isinstance(e, kinds.StepEvent))
        assert [step.metrics for step in itertools.islice(steps, 2)] == [{"loss": (size - 1) / 2}] * 2
    relays = size // PER_NODE
    assert crowd.counts["messages_in"] == 2 * relays
    assert crowd.counts["messages_out"] == relays
    assert crowd.counts["bytes_in"] < 90 * size and crowd.counts["bytes_out"] < 15 * size


def test_gathered_messages_give_each_rank_its_own_back():
    vote = partial(m.Vote, 1, m.Point(3), "gate")
    votes = {
        9: vote({"loss": 1.0}, 7),
        8: vote({"loss": 2.0}, 5),
        10: vote({"loss": 3.0}, 5, bad=True),
        11: vote({"other": 4.0}, 5),
        13: vote({"other": 5.0}, 6),
    }
    groups = AlikeVotes.merge(votes)
    assert [(group.first, group.end) for group in groups] == [(8, 10), (10, 11), (11, 12), (13, 14)]
    assert {rank: group.of_rank(rank) for group in groups for rank in range(group.first, group.end)} == votes
    (group,) = AlikeVotes.merge({0: vote(snapshot_s=2.0, audit_s=1.0), 1: vote(snapshot_s=1.0, audit_s=3.0)})
    assert (group.snapshot_s, group.audit_s) == (2.0, 3.0)
    reports = {rank: m.Finished(1, 4, {"loss": rank}, rank / 10) for rank in (3, 2)}
    (group,) = AlikeReports.merge(reports)
    assert {rank: group.of_rank(rank) for rank in (2, 3)} == reports


def test_groups_are_counted_by_rank_in_whatever_order_they_come():
    votes, reports, vote = Tally(5), Reports(5), partial(m.Vote, 1, m.Point(3), "gate")
    for ranks in ([3, 4], [0], [0], [1, 2]):  # A vote that comes twice counts once.
        assert votes.missing
        own = {r: vote({"loss": r % 3.5}, -r << 40, audit_s=r, host=r // 2) for r in ranks}
        for group in AlikeVotes.merge(own):
            votes.add(decode_vote(group.common), group)
    assert (votes.missing, votes.audit_s, votes.fingerprints) == (0, 4, [-r << 40 for r in range(5)])
    assert [votes[rank].host for rank in range(5)] == [0, 0, 1, 1, 2]
    assert (votes.mean_metrics(), votes.rank_of_highest("loss")) == ({"loss": 1.3}, 3)
    for ranks in ([3, 4], [0, 1, 2]):
        for group in AlikeReports.merge({r: m.Finished(1, 4, {"x": r} if r else {}, r / 8) for r in ranks}):
            reports.add(group)
    assert (reports.missing, reports.mean_metrics()) == (0, {"x": 2.5})
    assert reports.work_s == [rank / 8 for rank in range(5)]


def test_the_timeout_follows_the_slowest_of_the_last_thousand_steps():
    watchdog, timeouts_s = Watchdog(0), []
    for duration_s in [9, 7, *[1] * 1000]:
        watchdog.note_step(duration_s)
        timeouts_s.append(watchdog.timeout_s)
    assert timeouts_s[-3:] == [90, 70, 30]


def test_a_socket_that_gets_a_closed_ones_number_does_not_get_its_turn():
    def replace_the_other(at):
        loop.ignore(other := pairs[1 - at][0])
        pairs.append(socket.socketpair())
        os.dup2(pairs[-1][0].fileno(), other.fileno())
        loop.watch(other, partial(pytest.fail, "it has no input"))

    with contextlib.closing(EventLoop(60)) as loop:
        pairs = [socket.socketpair(), socket.socketpair()]
        for at, (near, far) in enumerate(pairs):
            far.send(b"!")
            loop.watch(near, partial(replace_the_other, at))
        loop.run(partial(loop.finish, 0))
    assert len(pairs) == 3
    for end in itertools.chain(*pairs):
        end.close()


@pytest.mark.parametrize(
    "name", [name if name == "plain" else pytest.param(name, marks=pytest.mark.thorough) for name in SCRIPTS]
)
@pytest.mark.parametrize("replicated", [True, False], ids=["replicas", "shards"])
def test_a_kill_behind_a_relay_at_any_point_ends_in_the_clean_result(name, replicated):
    def world():
        return bad_once(World(SCRIPTS[name], replicated=replicated, **NODES), 2)

    for tick in range(assert_clean(world().run(beats=True)).ticks):
        struck = world()
        assert_clean(struck.run({tick: [partial(struck.kill, 1 + tick % 3)]}, beats=True))


@pytest.mark.parametrize("how", ["frozen", "stuck"])
@pytest.mark.parametrize("timeout_s", [5, None])
def test_a_hang_behind_a_relay_is_found_as_soon_and_blamed_on_its_rank(how, timeout_s):
    world = World(steps=8, hang_timeout_s=timeout_s, **NODES)
    world.run(until=lambda: len(world.log["step"]) == 4, beats=True)
    run_to(world, 5, rank=3).run(until=lambda: not world.workers[3].outbox).beat()
    world.workers[3].stuck, began = True, world.now
    setattr(world.workers[3], how, True)
    noticed = world.run(until=lambda: world.log["fault"], beats=True).now
    assert (timeout_s or 30) - 1 < noticed - began < (timeout_s or 30) + 3
    assert_clean(world.run(beats=True))
    assert [(fault["kind"], fault["ranks"]) for fault in world.log["fault"]] == [("hang", [3])]


def test_heartbeats_kept_back_for_longer_than_the_timeout_make_no_rank_look_silent():
    world = World(steps=80, hang_timeout_s=8, **NODES)
    world.run(until=lambda: len(world.log["step"]) == 75, beats=True)
    assert world.now - world.coordinator.watchdog._pulses[3].heard > 8
    world.command("pause")
    until = world.now + 20
    world.run(until=lambda: world.now > until, beats=True).command("resume")
    assert not assert_clean(world.run(beats=True)).log["fault"]


@pytest.mark.parametrize("more", [-1, 1])
def test_uneven_batches_behind_a_relay_are_told(more):
    world = World(save_every=None, **NODES)
    world.uneven = {3: more}
    assert "same number of batches" in world.run(beats=True).failure


def test_a_relay_keeps_a_dead_worker_apart_from_its_replacement_and_closes_with_the_server():
    def join(rank, incarnation):
        channel = Channel.dial((HOST, relay.port), TOKEN, m.FromCoordinator | m.Heartbeat, timeout_s=60)
        stack.callback(channel.socket.close)
        channel.send(m.Hello(rank, 0, 100 * incarnation + rank, None, None, RecoveryConfig(), incarnation))
        return channel

    def answer(channel):
        return next(message for message in iter(channel.take, None) if not isinstance(message, m.Heartbeat))

    events = []
    with serving(2, events.append) as server, contextlib.ExitStack() as stack:
        relay = stack.enter_context(contextlib.closing(Relay((HOST, server.port), TOKEN, 2, silence_s=60)))
        survivor, dead = join(0, 1), join(1, 1)
        assert answer(survivor) == answer(dead) == m.Welcome(1, False)
        for channel in (survivor, dead):
            channel.send(m.Halt(1, fresh=True))
        assert answer(survivor) == answer(dead) == m.RankPlan(1, "setup")
        server.died([1], "killed")
        server.admit(1, 2)
        replacement = join(1, 2)
        assert answer(replacement) == m.Welcome(1, True)
        assert answer(survivor) == m.Interrupt(1, lost=(1,))
        dead.send(m.SaveDone(m.Point(7), 0.0))
        relay.flush()
        for channel in (survivor, replacement):
            channel.send(m.Halt(1, fresh=True))
        assert answer(survivor) == answer(replacement) == m.RankPlan(2, "setup")
        assert [type(event) for event in events] == [kinds.FaultEvent]
        server.close()
        with pytest.raises(ConnectionError):
            answer(survivor)


def test_storage_that_stalls_holds_up_no_vote_and_the_log_is_whole_and_in_order(tmp_path, monkeypatch):
    stalled, released, append = threading.Event(), threading.Event(), EventLog.append

    def slowly(log, event):
        stalled.set()
        assert released.wait(60)
        append(log, event)

    monkeypatch.setattr(EventLog, "append", slowly)
    answers = []
    with contextlib.closing(Server(1, b"", host=None)) as server:
        send = server.attach(answers.append)
        send(m.Hello(0, 0, 1, str(tmp_path), None, RecoveryConfig()))
        send(m.Opened(str(tmp_path)))
        assert stalled.wait(60)
        send(m.Halt(1, fresh=True))
        send(m.Vote(1, m.Point(0), "ready"))
        for step in range(20):
            send(m.Vote(1, m.Point(step), "gate"))
            send(m.Finished(1, step + 1))
        assert len(answers) == 23 and not EventReader(tmp_path).read()
        released.set()
    assert [event.get("step") for event in EventReader(tmp_path).read()] == [None, *range(1, 21)]


def test_the_limit_on_open_files_is_raised():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(1000, before[1] - 1), before[1]))
        raise_open_files_limit()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (min(before[1], 1 << 20), before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
