"""Finding a script's state. Each run of a script has a new `FoundState`, as another process would."""

import textwrap
import time
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

from endospore.pytorch.state.serialization import pack, unpack
from endospore.variables.discovery import FoundState, attribute_state
from endospore.variables.lists import SEALED, ListPacker

PRELUDE = """
import argparse, collections, contextlib, copy, dataclasses, datetime, enum, itertools, random, time
import numpy as np, torch
from torch import nn
"""
# The loop is a library's code, so that its own frame is not taken for the script's.
LIBRARY = {"__name__": "library"}
exec(
    """
def steps(job, count, known):
    job.found = job.state.enter_loop(known)
    at = 0
    while True:
        if job.resume and (job.resume[0] == (job.loop, at) or at == 0) and job.resume[0][0] == job.loop:
            (_, at), record = job.resume
            job.state.apply(record)
            job.resume = None
        job.records[job.loop, at] = job.state.entries(thorough=False)
        if job.rollback and job.rollback[0] == at:
            at, job.rollback = job.rollback[1], None
            job.state.apply({**job.records[job.loop, at], "foreign": b"?"})
        if at == count:
            return
        at += 1
        yield at
""",
    LIBRARY,
)


class Job:
    __slots__ = ("__weakref__", "found", "loop", "records", "resume", "rollback", "state")

    def __init__(self, resume=None, rollback=None, ignore=()):
        self.state, self.records, self.resume, self.rollback, self.loop = (
            FoundState(),
            {},
            resume,
            rollback,
            0,
        )
        self.state.ignore(ignore)

    def steps(self, count, *known):
        return LIBRARY["steps"](self, count, [self, *known])


def run(script, *, in_function=False, **options):
    script = textwrap.dedent(script)
    if in_function:
        script = f"def main():\n    global result\n{textwrap.indent(script, '    ')}\nmain()"
    job = Job(**options)
    names = {"__name__": "__main__", "job": job}
    LIBRARY["execute"](compile(PRELUDE + script, "train.py", "exec"), names)
    return SimpleNamespace(job=job, result=names.get("result"), names=names)


# In a thread, the script's are the only frames on the stack.
exec(
    """
from concurrent.futures import ThreadPoolExecutor
def execute(code, names):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(exec, code, names).result()
""",
    LIBRARY,
)


def recorded(job):
    return {key.split(".", 2)[2] for key in list(job.records.values())[-1] if "#" not in key}


GAMES = """
        class Space:
            __module__ = "library"
            sample = contains = seed = lambda self: int(self.rng.integers(9))
            def __init__(self):
                self.rng, self.dtype = np.random.default_rng(1), np.dtype("int64")
        class Game:
            __module__ = "library"
            def __init__(self):
                self.rng, self.state, self.space = None, None, Space()
            def reset(self, seed):
                self.rng, self.state = np.random.default_rng(seed), (0.0, np.zeros(2))
            def step(self):
                self.state = self.state[0] + self.space.sample(), self.state[1] + self.rng.random(2)
                return self.state
            def close(self):
                pass
        class Wrapper(Game):
            __module__ = "library"
            def __init__(self, env):
                self.env, self.steps, self.reset = env, 0, env.reset
            def step(self):
                self.actions = iter(np.ones(1))
                self.steps += next(self.actions)
                return self.steps, self.env.step()
"""

HABITS = {
    "an environment under many wrappers, seeded in the loop": GAMES
    + """
        env, result = Game(), []
        for _ in range(8):
            env = Wrapper(env)
        for n in job.steps(5):
            if n in (1, 4):
                env.reset(n)
            result.append(env.step())
    """,
    "many environments": GAMES
    + """
        envs, result = [Game() for _ in range(65)], []
        for seed, env in enumerate(envs):
            env.reset(seed)
        for n in job.steps(5):
            result.append(envs[-1].step())
    """,
    "a library's replay buffer, with a column that is blank at first": GAMES
    + """
        buffer, result = type("Buffer", (), {"__module__": "library"})(), []
        buffer.space = type("Box", (), {"__module__": "library"})()
        buffer.at, buffer.dones = 0, np.zeros(20_000)
        buffer.space.dtype = np.dtype("float32")
        for n in job.steps(5):
            buffer.at += 1
            result.append((buffer.at, float(buffer.dones.sum())))
            buffer.dones[777 + n] = n > 3
    """,
    "a library's helper that holds more than values": """
        import logging, threading
        helper = type("Ramp", (), {"__module__": "library", "__iter__": None})()
        helper.at, helper.curve, helper.lock, helper.log = 0, abs, threading.Lock(), logging.getLogger("a")
        result = []
        for n in job.steps(5):
            helper.at -= n
            result.append(helper.curve(helper.at))
    """,
    "generators that the loop makes": """
        made, result = None, []
        for n in job.steps(5):
            if n in (1, 4):
                made = random.Random(n), np.random.RandomState(n), torch.Generator().manual_seed(n)
            result.append((made[0].random(), made[1].randn(), torch.rand(1, generator=made[2]).item()))
    """,
    "counters": """
        it, best, big = 0, None, 1
        for n in job.steps(5):
            it, big = it + 1, big << 40
            if n % 2:
                best = (n, np.float32(n) / 3)
            loss = torch.ones(2, requires_grad=True).sum() * n
        result = it, best, big, loss.item()
    """,
    "meters": """
        class Meter:
            def __init__(self):
                self.total, self.window = 0.0, collections.deque(maxlen=2)
        meters, history = {"loss": Meter()}, collections.defaultdict(list)
        update = meters["loss"].window.append
        for n in job.steps(5):
            meters["loss"].total += n / 7
            update(n)
            history[5 - n // 2].append({"n": n, "seen": {n}})
        result = vars(meters["loss"]), history
    """,
    "keys come and go": """
        stats, many = {"a": 1, "b": 2}, {}
        for n in job.steps(5):
            stats[f"x.{n}"] = stats.pop(next(iter(stats))) + 1
            many.update({(n * 100 + i): i for i in range(30)})
        result = stats, many
    """,
    "a batch ahead is a view of the data": """
        data = torch.arange(12.0).reshape(6, 2)
        rows = [{"x": row} for row in data]
        ahead, first, total = rows[0], data[0], 0
        for n in job.steps(5):
            total += ahead["x"].sum().item() * first[0].item()
            ahead, first = rows[n], data[n]
        result = total, data, rows
    """,
    "aliases": """
        a = z = torch.zeros(2, dtype=torch.bfloat16)
        left, right = [], [0]
        current = left
        for n in job.steps(5):
            a = a + z + 1
            current.append(n)
            current = right if n % 2 else left
        result = a, z, left, right, current is right
    """,
    "writes that no version counts": """
        small, large, counts = torch.zeros(3), torch.zeros(50_000), np.zeros(50_000)
        view = large.numpy()
        for n in job.steps(5):
            small.data += n
            large.data[n] += n
            counts[n * 7] += 1
        result = small, view[:9].tolist(), counts.nonzero()
    """,
    "a large NumPy array with data in it, first changed late": """
        weights, result = np.arange(50_000.0), []
        for n in job.steps(5):
            result.append(float(weights.sum()))
            weights[777] += n > 3
    """,
    "closures": """
        def make():
            calls = 0
            def count():
                nonlocal calls
                calls += 1
                return calls
            return count
        count, seen = make(), []
        def note():
            seen.append(count())
        for n in job.steps(5):
            note()
        result = seen
    """,
    "objects made in the loop": """
        @dataclasses.dataclass(frozen=True, slots=True)
        class Best:
            step: int
            weights: dict
        Pair, Phase = collections.namedtuple("Pair", "a b"), enum.Enum("Phase", "A B")
        best, phase = None, Phase.A
        for n in job.steps(5):
            if n in (2, 4):
                best, phase = Best(n, {"w": Pair(torch.full((600,), n), torch.float16)}), Phase.B
        result = best.step, best.weights["w"].a.sum(), best.weights["w"].b, phase
    """,
    "handlers": """
        failures = 0
        for n in job.steps(5):
            try:
                1 / (n % 2)
            except ZeroDivisionError:
                failures += 1
                last = failures
        result = last
    """,
    "a meter for each class": """
        classes, order, hidden = [[0] for _ in range(100)], list(range(40)), torch.ones(2)
        for n in job.steps(5):
            classes[n][0] += n
            order.append(n)
            order[0] += 1
            hidden = None if n == 2 else torch.full((2,), n)
        result = classes, order, hidden
    """,
    "long lists": """
        history, ring, layers = [], list(range(3000)), [[0], [1]]
        for n in job.steps(5):
            history += [n / 3] * 900
            ring[n] = -n
            layers[0].append(n)
            if n == 3:
                layers.append([n])
        result = history, ring, layers
    """,
}


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("habit", HABITS)
def test_a_resume_or_a_rollback_at_any_boundary_changes_nothing(habit, in_function):
    clean = run(HABITS[habit], in_function=in_function)
    assert clean.job.state.lost() == []
    for (loop, at), record in clean.job.records.items():
        resumed = run(HABITS[habit], in_function=in_function, resume=((loop, at), record))
        assert repr(resumed.result) == repr(clean.result), f"resumed at {at}"
        again = run(HABITS[habit], in_function=in_function, resume=((0, 5), resumed.job.records[0, 5]))
        assert repr(again.result) == repr(clean.result), f"resumed at {at} and at the end"
        for later in range(at, 6):
            back = run(HABITS[habit], in_function=in_function, rollback=(later, at))
            assert repr(back.result) == repr(clean.result), f"from {later} back to {at}"
            assert back.job.rollback is None and back.job.state.lost() == []


SETTINGS = """
    args, log, it = argparse.Namespace(lr=0.1, step=0), open("/dev/null", "w"), 0
    for n in job.steps(3):
        with contextlib.nullcontext():
            x = torch.ones(2) * args.lr
        print(x, file=log)
        args.step += 1
        it += 1
    log.close()
    result = args.lr, args.step, it
"""


def test_only_live_variables_that_changed_are_recorded_so_an_edit_takes_effect():
    job = run(SETTINGS).job
    assert recorded(job) == {"args.step", "it"} and job.state.summary() == ["args", "it"]
    edited = SETTINGS.replace("0.1", "0.5").replace(" it", " count")
    assert run(edited, resume=((0, 2), job.records[0, 2])).result == (0.5, 3, 1)
    assert recorded(run(SETTINGS, ignore=["args.step"]).job) == {"it"}


def test_a_librarys_meter_is_followed_and_its_client_is_not():
    script = """
        import threading
        meter, client = (type(name, (), {"__module__": "library"})() for name in ("Meter", "Client"))
        meter.count, client.sent, client.lock = 0, 0, threading.Lock()
        for n in job.steps(2):
            meter.count += 1
            client.sent += 1
    """
    assert recorded(run(script).job) == {"meter.count"}


def test_what_changes_out_of_reach_is_named_and_what_is_only_read_or_written_to_is_not():
    moved = {
        "itertools.cycle([1, 2])": "next({})",
        "itertools.chain(range(2), range(9))": "next({})",
        "itertools.islice(itertools.count(), 9)": "next({})",
        "itertools.product(range(3), range(3))": "next({})",
        "map(abs, range(9))": "next({})",
        "iter(random.random, 2)": "next({})",
        "np.random.SeedSequence(0)": "{}.spawn(1)",
        "bytearray()": "{}.append(n)",
        "[Native(0)]": "{}[0].at += 1",
        "None": "{0} = {0} or Native(1)",
    }
    quiet = {
        "itertools.cycle(range(2))": "{}",
        "Native(2)": "{}.at",
        "tqdm.tqdm(file=io.StringIO())": "{}.update()",
        "logging.getLogger('a')": "{}.info('')",
        "argparse.ArgumentParser()": "{}.parse_args([])",
        "type('Tokenizer', (Native,), {'__module__': 'library', '__slots__': ()})(0)": "{}.at += 1",
    }
    uses = list((moved | quiet).items())
    script = f"""
        import io, logging, tqdm
        class Native:
            __module__, __slots__ = "library", ("at",)
            def __init__(self, at):
                self.at = at
            def __reduce__(self):
                return tuple, ([self.at],)
        {"; ".join(f"v{index} = {made}" for index, (made, _) in enumerate(uses))}
        for n in job.steps(2):
            {"; ".join(use.format(f"v{index}") for index, (_, use) in enumerate(uses))}
    """
    named = {line.partition(":")[0].partition(".")[0] for line in run(script).job.state.lost()}
    assert named == {f"v{index}" for index in range(len(moved))}


def test_native_state_inside_a_value_that_comes_back_is_named_if_it_differs():
    script = """
        import fractions
        pair = 0, 0
        for n in job.steps(2):
            pair = n + pair[0], fractions.Fraction(n, 3)
    """
    record = run(script).job.records[0, 2]
    assert run(script, resume=((0, 2), record)).job.state.lost() == ["pair.Fraction: it cannot be put back"]


def test_what_the_record_lacks_returns_to_its_first_value():
    done = run(SETTINGS)
    assert done.names["it"] == 3
    done.job.state.apply({})
    assert (done.names["it"], done.names["args"].step) == (0, 0)


def test_unchanged_values_keep_their_bytes():
    script = """
        queue, table = torch.zeros(9000), {}
        for n in job.steps(3):
            if n == 1:
                queue += 1
                table["a"] = list(range(5000))
    """
    records = run(script).job.records
    assert len(records[0, 1]) >= 3 and all(records[0, 3][key] is data for key, data in records[0, 1].items())


def test_objects_with_a_state_are_found_and_named():
    script = """
        class Average:
            def __init__(self, model):
                self.model, self.shadow = model, copy.deepcopy(model)
        class Touchy:
            def state_dict(self): raise SystemExit
            def load_state_dict(self, state): pass
        model, known, dead = nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2), nn.Linear(2, 2)
        a_wrapper, head, around = nn.DataParallel(model), model[0], nn.Sequential(known)
        scale, criterion, touchy = nn.Parameter(torch.ones(1)), nn.MSELoss(), Touchy()
        schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([scale], lr=1), 1)
        group, ema, noise = schedule.optimizer.param_groups[0], Average(model), [np.random.default_rng(0)]
        loader, shared = torch.utils.data.DataLoader(range(3)), torch.default_generator
        def helper():
            return noise
        def train(net):
            for n in job.steps(1, known):
                group["lr"] = 0.5
                net, a_wrapper, head, around, scale, criterion, touchy, schedule, ema, loader, shared
                helper()
        train(model)
    """
    job = run(script).job
    expected = {"net", "scale", "touchy", "schedule", "schedule_optimizer", "ema_shadow", "noise_0"}
    assert set(job.found) == expected and recorded(job) == set()
    assert set(run(script, ignore=["ema", "noise_0"]).job.found) == expected - {"ema_shadow", "noise_0"}


def test_a_later_alias_does_not_rename_an_object():
    script = """
        model, best = nn.Linear(2, 2), None
        for epoch in range(2):
            for n in job.steps(1):
                model
            best = best or model
    """
    assert list(run(script).job.found) == ["model"]


@pytest.mark.parametrize(
    "clock", ["time.time", "time.monotonic", "time.perf_counter", "datetime.datetime.now"]
)
def test_clock_readings_do_not_come_back(clock):
    script = f"""
        begin = tick = {clock}()
        for n in job.steps(2):
            tick = tock = {clock}()
        result = begin <= tick <= {clock}() and begin <= tock <= {clock}()
    """
    record = run(script).job.records[0, 2]
    time.sleep(0.001)
    assert run(script, resume=((0, 2), record)).result


def test_what_cannot_be_recorded_is_named():
    script = """
        def forever():
            for i in itertools.count():
                yield i
        huge, data = torch.empty(17 << 20), torch.empty(17 << 20)
        numbers, stream, idle, teacher = iter(range(9)), forever(), iter(range(9)), None
        for i, n in enumerate(job.steps(2)):
            huge[:1] = i + next(numbers) + next(stream)
            teacher = teacher or nn.Linear(1, 1)
            data, idle
    """
    lost = run(script, ignore=["stream"]).job.state.lost()
    assert {line.partition(":")[0] for line in lost} == {"huge", "i", "numbers", "teacher"}
    assert any(line.startswith("stream:") for line in run(script).job.state.lost())


@pytest.mark.parametrize(
    "part",
    [
        "multiprocessing.Process()",
        "type('Simulator', (), {'__module__': 'library', '__slots__': ()})()",
    ],
)
def test_an_environment_that_cannot_be_read_is_named(part):
    script = f"""{GAMES}
        import multiprocessing
        env = Wrapper(Game())
        env.env.parts = [{part}]
        for n in job.steps(2):
            env.reset(n)
    """
    (line,) = run(script).job.state.lost()
    assert line.startswith("env: the environment has state that cannot be read") and "env.env.parts.0" in line
    assert run(script, ignore=["env.env.parts"]).job.state.lost() == []


def test_a_numpy_buffer_that_is_too_large_to_record_is_named():
    script = """
        frames, data = np.zeros((9000, 1000)), np.zeros((9000, 1000))
        for n in job.steps(2):
            frames[n - 1] = data[n] + 1
    """
    assert [line.partition(":")[0] for line in run(script).job.state.lost()] == ["frames"]


def test_a_step_comes_back_with_its_numbers():
    script = """
        Step = type("Step", (), {"__module__": "endospore.recovery.step"})
        for n in job.steps(2):
            step = Step()
            step.number, step.epoch, step._committed, step.replayed, step.batches = n, 0, True, False, [n]
        result = step.number, vars(step).get("committed")
    """
    assert run(script, resume=((0, 2), run(script).job.records[0, 2])).result == (2, True)


def test_looking_at_a_frame_keeps_no_tensor_alive():
    script = """
        import weakref
        result = []
        for n in job.steps(3):
            if n > 1:
                x = loss = None
                result.append([reference() for reference in references])
            x, loss = torch.ones(1), torch.ones(9000)
            references = weakref.ref(x), weakref.ref(loss)
        loss
    """
    assert run(script, in_function=True).result == [[None, None]] * 2


def test_odd_objects_and_damaged_entries_raise_nothing():
    script = """
        class Odd:
            def __getattr__(self, name): raise KeyError(name)
            def __eq__(self, other): raise KeyError
        odd, ring, it, sparse = Odd(), [], 0, torch.eye(2).to_sparse()
        for n in job.steps(2):
            ring.append(ring)
            odd.text, it, sparse = "\\ud800", it + 1, sparse * 2
    """
    done = run(script)
    assert {line.partition(":")[0] for line in done.job.state.lost()} >= {"ring", "odd.text"}
    done.job.state.apply(dict.fromkeys(done.job.records[0, 2], b"\xc1"))
    assert done.names["it"] == 2


def test_a_growing_list_keeps_its_sealed_entry_until_that_changes():
    packer, items = ListPacker(), [{"n": n} for n in range(5000)]
    first = packer.pack("h", items, thorough=False)
    items.append(torch.ones(1))
    assert packer.pack("h", items, thorough=False)["h" + SEALED] is first["h" + SEALED]
    assert packer.pack("h", items, thorough=True)["h" + SEALED] is first["h" + SEALED]
    items[3] = None
    assert ListPacker.unpack("h", packer.pack("h", items, thorough=False)) == items
    items[4]["n"] = -1
    assert ListPacker.unpack("h", packer.pack("h", items, thorough=True)) == items
    del items[10:]
    assert ListPacker.unpack("h", packer.pack("h", items, thorough=False)) == items


def test_the_state_of_a_ddp_hook_comes_back():
    used, fresh = PowerSGDState(None), PowerSGDState(None)
    used.iter, used.error_dict[0] = 7, torch.ones(3)
    used.rng.rand()
    unpack(pack(attribute_state(used)), attribute_state(fresh))
    assert (fresh.iter, fresh.error_dict[0].tolist(), fresh.rng.rand()) == (7, [1, 1, 1], used.rng.rand())


def test_a_later_epoch_resumes_inside_a_function():
    script = """
        def train(epoch, losses):
            seen, data, rows = 0, torch.empty(17 << 20), iter([1])
            for n in job.steps(3):
                seen += n + epoch
                losses.append(seen)
                data, rows
            return seen
        result = []
        for epoch in range(FIRST, 3):
            job.loop, losses = epoch, []
            result.append((train(epoch, losses), losses))
    """
    clean = run(script.replace("FIRST", "0"))
    resumed = run(script.replace("FIRST", "2"), resume=((2, 2), clean.job.records[2, 2]))
    assert resumed.result == clean.result and clean.job.state.lost() == []
