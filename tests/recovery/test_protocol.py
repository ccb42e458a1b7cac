"""The recovery protocol in simulation, with a fault at every point."""

import functools
import itertools
import math
import random
from functools import partial

import pytest

from endospore import RecoveryConfig, UsageError
from endospore.recovery.config import apply_ms_enable_tft
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.actions import EndRun, Evict, RestartAll
from endospore.recovery.protocol.coordinator import Coordinator
from endospore.recovery.protocol.node_messages import AlikeVotes
from endospore.recovery.protocol.policy import Supervision
from endospore.recovery.protocol.tally import Tally
from endospore.recovery.protocol.trends import Trends, snapshot_gap_s
from endospore.recovery.protocol.worker import TRANSITIONS, Event, State
from tests.recovery.model_worker import Script
from tests.recovery.simulation import PLAIN, World

SCRIPTS = {
    "plain": PLAIN,
    "calls": Script(calls=True, late=True),
    "calls in job.run": Script(calls=True, in_run=True),
    "epochs": Script(epochs=True),
    "epochs in job.run": Script(epochs=True, in_run=True),
    "a bare collective": Script(bare=True),
    "a break": Script(breaks=True),
}
every_script = pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
both_layouts = pytest.mark.parametrize("replicated", [True, False], ids=["replicas", "shards"])
UPDATES = (0, (1, 0), (2, 0), (3, 0), (4, 0))


@functools.cache
def clean(script=PLAIN, **settings):
    return World(script, **settings).run()


def every_tick(script=PLAIN, **settings):
    return range(clean(script, **settings).ticks)


def assert_clean(world):
    """A rank that is killed as the job closes leaves no result."""
    expected = clean(world.script, size=len(world.ranks), steps=world.steps, replicated=world.replicated)
    assert world.failure is None
    assert world.results and world.results.items() <= expected.results.items()
    assert world.checkpoint == world.steps
    return world


def run_with_kills(kills, script=PLAIN, **settings):
    world, happenings = World(script, **settings), {}
    for tick, rank in kills:
        happenings.setdefault(tick, []).append(partial(world.kill, rank))
    return assert_clean(world.run(happenings))


def steps(world):
    return [event["step"] for event in world.log["step"]]


def recoveries(world):
    return [(event["source"], event["steps_lost"]) for event in world.log["recovered"]]


def is_before_its_vote(world, rank):
    process = world.workers.get(rank)
    in_step = process and process.worker.state in (State.AT_BOUNDARY, State.PREPARED, State.COMPUTING)
    return bool(in_step and not process.voted)


def run_to(world, number, rank=1):
    """Until a rank has begun a step."""

    def has_begun():
        worker = world.workers[rank].worker
        return worker.state is State.COMPUTING and worker.point.step == number - 1

    return world.run(until=has_begun, beats=True)


@every_script
def test_a_run_with_no_fault_makes_each_update_once(script):
    world = World(script).run(beats=True)
    assert [weights for weights, _ in world.results.values()] == [UPDATES] * 3
    assert (steps(world), world.log["fault"], world.log["warning"]) == ([1, 2, 3, 4], [], [])
    assert [event["step"] for event in world.log["saved"]] == [3, 4]


@every_script
@both_layouts
def test_a_kill_at_any_point_loses_only_the_steps_since_the_newest_snapshot(script, replicated):
    sources = set()
    for tick in every_tick(script, replicated=replicated):
        world = run_with_kills([(tick, tick % 3)], script, replicated=replicated)
        assert len(steps(world)) <= 4 + world.config.snapshot_every
        assert sum(lost for _, lost in recoveries(world)) == len(steps(world)) - 4
        sources |= {source for source, _ in recoveries(world)}
    assert "snapshot" in sources and ("live" in sources) == replicated


@pytest.mark.parametrize("name", ["plain", "calls", "calls in job.run", "epochs in job.run"])
def test_a_death_before_the_update_redoes_no_step_and_restarts_no_survivor(name):
    struck = 0
    for tick in every_tick(SCRIPTS[name]):
        world, rank = World(SCRIPTS[name]), tick % 3
        if is_before_its_vote(world.run(until=lambda w=world, t=tick: w.ticks == t), rank):
            struck += 1
            world.kill(rank)
            assert_clean(world.run())
            assert (steps(world), recoveries(world), world.log["restart"]) == (
                [1, 2, 3, 4],
                [("live", 0)],
                [],
            )
    assert struck > 10


@both_layouts
@pytest.mark.parametrize("name", ["plain", "calls in job.run", "epochs in job.run"])
def test_survivors_stay_for_any_fault_in_a_step_or_inside_run(name, replicated):
    for tick in every_tick(SCRIPTS[name], replicated=replicated):
        world = World(SCRIPTS[name], replicated=replicated)
        world.run(until=lambda w=world, t=tick: w.ticks == t)
        if 1 <= len(steps(world)) < 4:
            world.kill(1)
            assert assert_clean(world.run()).log["restart"] == []


@pytest.mark.parametrize(("in_run", "restarts"), [(False, 1), (True, 0)])
def test_a_death_in_a_call_restarts_all_unless_run_can_unwind(in_run, restarts):
    world = World(Script(calls=True, in_run=in_run), snapshot_every=1)
    world.run(until=lambda: world.workers[1].notes[-1:] == (("after", 2),))
    world.kill(1)
    assert len(assert_clean(world.run()).log["restart"]) == restarts
    assert [(event["source"], event["step"]) for event in world.log["recovered"]] == [("snapshot", 1)]


@both_layouts
def test_a_second_kill_at_any_point_of_a_recovery_costs_one_step_at_most(replicated):
    for tick, delay in itertools.product(every_tick(), range(0, 36, 6)):
        kills = [(tick, 0), (tick + delay + tick % 6, delay // 6 % 2)]
        world = run_with_kills(kills, replicated=replicated, snapshot_every=1)
        assert all(lost <= 1 for _, lost in recoveries(world))


@every_script
@both_layouts
def test_storms_of_kills_end_in_the_clean_result(script, replicated):
    for seed in range(15):
        dice = random.Random(seed)
        kills = [(dice.randrange(400), dice.randrange(3)) for _ in range(dice.randrange(4, 25))]
        run_with_kills(kills, script, seed=seed, replicated=replicated, per_host=2 + seed % 2)


def test_restarts_that_gain_no_step_are_bounded_and_explained():
    coordinator, last = Coordinator(1, Supervision(max_restarts=100), 0), []
    for _ in range(3):
        coordinator.receive(0, m.Hello(0, 0, 1, None, None, RecoveryConfig(max_retries=2), 0), 0)
        last += coordinator.receive(0, m.Halt(coordinator.generation, needs="restart", detail="why"), 0)[-1:]
    assert last == [RestartAll(), RestartAll(), EndRun("fresh workers do not get to step 1 either: why.")]


def test_a_node_lost_at_any_point_costs_one_restart_of_the_budget():
    for tick in every_tick(size=4):
        world = World(size=4, per_host=2, max_restarts=1)
        assert_clean(world.run({tick: [partial(world.lose_node, [2, 3])]}))
        assert len(world.results) == 4


@pytest.mark.parametrize("delay", [0, 2, 5, 1000])
def test_regrouping_at_any_point_is_free_and_survives_a_kill(delay):
    for tick in every_tick():
        world = World(max_restarts=int(delay < 1000))
        assert_clean(world.run({tick: [world.regroup], tick + delay + 1: [partial(world.kill, 1)]}))
        assert delay < 1000 or steps(world) == [1, 2, 3, 4]


@both_layouts
@pytest.mark.parametrize("max_restarts", [0, None], ids=["a spent budget", "no launcher"])
def test_a_job_that_cannot_go_on_ends_in_a_last_breath(max_restarts, replicated):
    for tick, rank in zip(every_tick(replicated=replicated), itertools.cycle((0, 1))):
        world = World(max_restarts=max_restarts, replicated=replicated, save_every=None)
        world.run(until=lambda w=world, t=tick: w.ticks == t)
        has_replica = replicated and is_before_its_vote(world, rank)
        world.kill(rank)
        if world.run().is_over:
            continue
        assert f"rank {rank} was lost" in world.failure
        assert ("--max-restarts" in world.failure) == world.supervised
        assert world.checkpoint >= (len(steps(world)) if has_replica else min(world.floor, len(steps(world))))
        assert all(weights[1:] == UPDATES[1 : world.checkpoint + 1] for _, weights in world.saved.values())


@both_layouts
@pytest.mark.parametrize("name", ["plain", "epochs"])
def test_a_stop_at_any_point_saves_one_boundary_on_all_ranks_despite_a_kill(name, replicated):
    for tick, delay in zip(every_tick(SCRIPTS[name]), itertools.cycle((0, 7, 14, 1000))):
        world = World(SCRIPTS[name], replicated=replicated)
        world.run({tick: [partial(world.command, "stop")], tick + delay + 1: [partial(world.kill, 0)]})
        assert world.failure is None and world.results
        for rank, (weights, notes) in world.results.items():
            assert len(weights) == 1 or (weights, notes) == (world.saved[rank][1], world.saved[rank][0].notes)


def test_a_paused_job_saves_on_request_survives_a_kill_and_goes_on():
    world = World(steps=6, save_every=None, hang_timeout_s=5)
    world.run(until=lambda: world.log["step"])
    world.command("pause")
    world.run(until=lambda: world.coordinator.state == "paused")
    held = steps(world)
    world.command("save")
    world.kill(0)
    world.run(until=lambda: world.now > 100, beats=True)
    assert (world.coordinator.state, steps(world), world.checkpoint) == ("paused", held, held[-1])
    world.command("resume")
    assert steps(assert_clean(world.run())) == [1, 2, 3, 4, 5, 6]
    assert [fault["kind"] for fault in world.log["fault"]] == ["death"]
    assert world.log["recovered"][0]["noticing_s"] == 0


@pytest.mark.parametrize("how", ["frozen", "stuck"])
@pytest.mark.parametrize("timeout_s", [5, None])
def test_the_rank_that_hangs_is_named_and_the_recovery_counts_from_the_hang(how, timeout_s):
    world = World(steps=8, hang_timeout_s=timeout_s)
    run_to(world, 5).run(until=lambda: not world.workers[1].outbox).beat()
    world.workers[1].stuck, began = True, world.now
    setattr(world.workers[1], how, True)
    noticed = world.run(until=lambda: world.log["fault"], beats=True).now
    assert (timeout_s or 30) - 1 < noticed - began < (timeout_s or 30) + 3
    (event,) = world.run(until=lambda: world.log["recovered"], beats=True).log["recovered"]
    assert event["duration_s"] == pytest.approx(world.now - began, abs=1)
    assert event["noticing_s"] == pytest.approx(noticed - began, abs=1)
    assert event["duration_s"] == pytest.approx(event["noticing_s"] + event["setup_s"] + event["transfer_s"])
    assert_clean(world.run(beats=True))
    assert [(fault["kind"], fault["ranks"]) for fault in world.log["fault"]] == [("hang", [1])]


@pytest.mark.parametrize("name", ["plain", "a bare collective", "epochs in job.run"])
@pytest.mark.parametrize(
    ("on_bad_step", "responses"),
    [("skip", ["recover", "skip"]), ("rollback", ["recover", "rollback", "skip"])],
)
def test_a_batch_that_is_always_bad_is_skipped_on_every_rank(name, on_bad_step, responses):
    for seed in range(10):
        world = World(SCRIPTS[name], on_bad_step=on_bad_step, save_every=None, seed=seed)
        world.is_bad = lambda rank, update: rank == 2 and update == (4, 0)
        assert [fault["response"] for fault in world.run().log["fault"]] == responses
        assert [weights for weights, _ in world.results.values()] == [(*UPDATES[:4], (4, 1))] * 3
        assert not world.log["restart"]


def bad_once(world, number):
    left = [(2, (number, 0))]
    world.is_bad = lambda *where: where in left and not left.clear()
    return world


@pytest.mark.parametrize("in_flight", [False, True])
def test_a_kill_at_any_point_around_a_bad_step_ends_in_the_clean_result(in_flight):
    script = SCRIPTS["a bare collective"]
    undisturbed = assert_clean(bad_once(World(script, in_flight=in_flight), 2).run())
    assert ((State.HALTED, Event.RECONNECT) in undisturbed.transitions) == in_flight
    assert (
        undisturbed.coordinator.generation > assert_clean(World().run()).coordinator.generation
    ) == in_flight
    for tick, rank in itertools.product(range(undisturbed.ticks), (0, 2)):
        world = bad_once(World(script, in_flight=in_flight), 2)
        assert_clean(world.run({tick: [partial(world.kill, rank)]}))


def test_retries_are_bounded_and_end_in_a_last_breath():
    world = World(max_retries=5, save_every=None)
    world.is_bad = lambda rank, update: update[0] == 4
    assert "step 4 failed 6 times" in world.run().failure
    assert [weights for _, weights in world.saved.values()] == [UPDATES[:4]] * 3


@pytest.mark.parametrize(("place", "saved"), [("prepared", 3), ("backward", 3), ("after", 2)])
def test_an_error_of_the_scripts_own_ends_the_job_with_the_newest_whole_state_saved(place, saved):
    world = World(save_every=None)
    world.raises = lambda *where: where == (1, place, 4)
    assert world.run(beats=True).failure == "rank 1 raised PlannedError."
    assert (world.checkpoint, world.log["restart"], world.results) == (saved, [], {})


def test_an_error_on_every_rank_leaves_the_script_free_to_catch_it():
    world = World(size=1, save_every=None)
    world.raises = lambda *where: where == (0, "backward", 4)
    assert (world.run(beats=True).failure, world.checkpoint, world.coordinator.job_is_open) == (
        None,
        3,
        False,
    )


@pytest.mark.parametrize("more", [-1, 1])
def test_ranks_with_uneven_batches_are_told_so(more):
    world = World(save_every=None)
    world.uneven = {1: more}
    assert "same number of batches" in world.run(beats=True).failure
    assert world.checkpoint == min(4, 4 + more)


def parting(world, number):
    """From this step on, ranks 0 and 1 are one pair of replicas, and ranks 2 and 3 another."""
    world.update = lambda process, update: (*update, process.rank // 2 * (update[0] >= number))
    return world


@pytest.mark.parametrize("number", [1, 3])
def test_replicas_that_part_never_stand_in_for_each_other(number):
    undisturbed = parting(World(size=4), number).run()
    warnings = [event["message"] for event in undisturbed.log["warning"]]
    assert ["from step 3 on, ranks 0 and 2 differ" in text for text in warnings] == [True] * (number == 3)
    for tick, delay in zip(range(undisturbed.ticks), itertools.cycle((25, 40, 1000))):
        world = parting(World(size=4), number)
        world.run({tick: [partial(world.kill, 3)], tick + delay: [partial(world.kill, 2)]})
        assert world.failure is None and world.results.items() <= undisturbed.results.items()
        assert not any("not exact" in event["message"] for event in world.log["warning"])


@pytest.mark.parametrize("snapshot_every", [1, 2], ids=["from that step", "from an earlier one"])
def test_state_that_does_not_come_back_is_noticed_one_step_after_the_recovery(snapshot_every):
    world = World(steps=6, save_every=None, snapshot_every=snapshot_every)
    world.update = lambda process, update: update if process.warm or update[0] == 1 else "cold"
    run_to(world, 4).kill(1)
    assert [fault["kind"] for fault in world.run().log["fault"]] == ["death", "corruption"]
    assert len(world.log["restart"]) == 1 and len({weights for weights, _ in world.results.values()}) == 1
    assert ["the run is not exact" in event["message"] for event in world.log["warning"]] == [True]


def test_replicas_that_part_after_a_resume_though_their_gradients_are_averaged_end_the_run():
    first = World(steps=2).run()
    world = parting(World(size=3), 3)
    world.checkpoint, world.saved, world.synced = first.checkpoint, first.saved, True
    assert "after step 3, though they were equal before it. Protect" in world.run().failure


def test_the_simulation_takes_every_transition_of_the_table():
    taken, errors = set(), [("set-up", 0), ("prepared", 4), ("backward", 4)]
    for script, seed in itertools.product([*SCRIPTS.values(), Script(bare=True, in_run=True)], range(10)):
        world, dice = bad_once(World(script, seed=seed, in_flight=seed % 2 == 0), 2), random.Random(seed)
        world.raises = lambda rank, *where, seed=seed: [where] == errors[seed : seed + 1]
        kills = {dice.randrange(300): [partial(world.kill, dice.randrange(3))] for _ in range(seed)}
        taken |= world.run(kills, beats=True).transitions
    world = World(SCRIPTS["epochs"])
    world.run(until=lambda: len(steps(world)) == 3).regroup()
    world.run(until=lambda: any(p.worker.state is State.CATCHING_UP for p in world.workers.values()))
    world.kill(next(rank for rank, p in world.workers.items() if p.worker.state is State.HALTED))
    taken |= assert_clean(world.run()).transitions
    table = {(state, event) for state, events in TRANSITIONS.items() for event in events}
    assert {(state, event) for state, event in taken if event is not Event.EXIT} == table


@pytest.mark.parametrize(
    ("answer", "restarts", "warnings"), [("restart", 1, 0), ("nonsense", 0, 1), (None, 0, 1)]
)
def test_a_policy_hears_of_faults_and_chooses(answer, restarts, warnings):
    heard = []

    class Manager:
        def respond(self, fault, default):
            heard.append((fault.kind, fault.ranks, default))
            return answer or 1 / 0

    world = run_to(World(policy=Manager()), 2, rank=2)
    world.kill(2)
    assert_clean(world.run())
    assert heard == [("death", (2,), "recover")]
    assert (len(world.log["restart"]), len(world.log["warning"])) == (restarts, warnings)


def test_messages_grow_no_faster_than_the_ranks():
    def count(size):
        world = World(size=size, steps=2)
        world.run(until=lambda: world.coordinator.state == "training", pace=1)
        at_start = world.messages
        world.kill(size // 2)
        world.run(until=lambda: world.log["recovered"], pace=1)
        recovered = world.messages
        world.run(until=lambda: world.log["step"], pace=1)
        return (recovered - at_start) / size, (world.messages - recovered) / size

    for size in (100, 1000):
        per_recovery, per_step = count(size)
        assert per_recovery <= 5.1
        assert per_step == 3


def test_snapshots_come_more_often_once_rollbacks_have_lost_steps():
    world, taken = World(steps=60, replicated=False, snapshot_every=None, save_every=None), set()
    world.snapshot_s = 0.5

    def has_done(number):
        taken.update(point.step for point in world.snapshots[0])
        return len(steps(world)) == number

    world.run(until=partial(has_done, 20))
    assert len(taken) <= 2
    world.kill(1)
    world.run(until=lambda: world.log["recovered"])
    taken.clear()
    between_s, step_s = world.now, world.log["step"][-1]["duration_s"]
    world.run(until=partial(has_done, 40))
    first, second, third = sorted(taken)[:3]
    youngs = math.sqrt(2 * world.snapshot_s * between_s) / step_s
    assert youngs / 2 < second - first <= third - second < 2 * youngs


def losses(*values):
    tally = Tally(len(values))
    for rank, value in enumerate(values):
        tally.add(vote := m.Vote(1, m.Point(1), "gate", {"loss": value}), AlikeVotes.of(rank, vote))
    return tally


def test_trends_show_spikes_stragglers_and_an_affordable_interval():
    trends = Trends()
    for _ in range(8):
        assert trends.spike(losses(50.0), 5) is None
        trends.note_step({"loss": 2.0}, 0.1)
    assert trends.spike(losses(2.0, 9.0), 5) is None
    assert trends.spike(losses(2.0, 30.0), 5)[0] == 1
    reports = [trends.new_stragglers([0.1, 0.3, 0.1]) for _ in range(30)]
    assert [report for report in reports if report] == [{1: pytest.approx(3)}]
    assert [trends.steps_in(seconds, 1.0) for seconds in (0.0, 0.025, 0.975)] == [1, 1, 10]


def test_the_time_between_snapshots_follows_their_cost():
    alone = partial(snapshot_gap_s, replicated=False)
    assert [alone(cost_s) for cost_s in (0.0, 0.002, 0.01, 0.1)] == pytest.approx([0, 0.2, 0.5, 4])
    assert snapshot_gap_s(0.1, replicated=True) == pytest.approx(20)
    assert [alone(2.0, between_rollbacks_s=s) for s in (100, 10_000)] == pytest.approx([20, 80])


def test_ms_enable_tft_sets_the_rollback_policy():
    config = apply_ms_enable_tft(
        RecoveryConfig(), "{TTP:1, ARF:1,TRE:2,TRE_SNAPSHOT_STEPS:10}", supervised=True
    )
    assert (config.on_bad_step, config.snapshot_every) == ("rollback", 10)


@pytest.mark.parametrize(
    "text", ["TRE:10", "TPP:1", "{TTP:1", "TTP", "TTP:0", "UCE:1,UCE:1", "TRE_SNAPSHOT_STEPS:5", "ARF:1"]
)
def test_ms_enable_tft_is_parsed_strictly(text):
    with pytest.raises(UsageError, match="MS_ENABLE_TFT"):
        apply_ms_enable_tft(RecoveryConfig(), text, supervised=False)


@pytest.mark.parametrize("attached", [True, False])
@pytest.mark.parametrize("purpose", [None, "call", "close"])
def test_outside_steps_an_attached_rank_is_hung_only_if_another_waits_for_it(attached, purpose):
    coordinator, config, actions = (
        Coordinator(2, Supervision(max_restarts=1), 0),
        RecoveryConfig(timeout_s=20),
        [],
    )
    for rank in range(2):
        coordinator.receive(rank, m.Hello(rank, 0, rank, None, None, config, attached=attached), 0)
    if purpose:
        coordinator.receive(1, m.Vote(1, m.Point(0), purpose), 0)
    for now in range(60):
        for rank in range(2):
            coordinator.receive(rank, m.Heartbeat(1, allowed_s=20), now)
        actions += coordinator.tick(now)
    assert any(isinstance(action, Evict) for action in actions) == (not attached or purpose == "call")
