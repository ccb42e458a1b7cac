"""A job's communicators, with the stand-in's switches playing the peers."""

import contextlib
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import endospore as es
from endospore.pytorch.comm.group import syncing_weights
from tests.nccl import gpu
from tests.nccl.cpu_kernels import CpuKernels
from tests.nccl.harness import on_gpu
from tests.recovery.runs import wait_for

REMOTE_ERROR = 6


@contextlib.contextmanager
def collectives_as_in_a_step(backend="nccl"):
    """Gives the job's manager and a tensor. No coordinator hears of what the test does to the former."""
    job = es.Job(None, backend=backend)
    manager = dist.group.WORLD.manager
    manager.route = manager.start
    yield manager, torch.ones(2).cuda()
    job._resources.close()
    os._exit(0)


def next_generation(manager):
    manager.fail(manager.generation)
    manager.connect(manager.generation + 1)


def in_background(function, *args, **kwargs):
    thread = threading.Thread(target=function, args=args, kwargs=kwargs, daemon=True)
    thread.start()
    return thread


def ends(thread, timeout_s=20):
    thread.join(timeout_s)
    return not thread.is_alive()


@on_gpu
def test_a_barrier_waits_for_the_device():
    with collectives_as_in_a_step() as (_, x):
        for options in ({"device_ids": [0]}, {}):
            gpu.switch("stalled", 1)
            dist.all_reduce(x)
            barrier = in_background(dist.barrier, **options)
            assert not ends(barrier, 0.5)
            gpu.switch("stalled", 0)
            assert ends(barrier)


@on_gpu(env={"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
def test_an_error_or_a_timeout_fails_the_generation_and_never_the_process():
    with collectives_as_in_a_step() as (manager, x):
        dist.all_reduce(x)
        manager._pool._open_store().set(
            "exception_dump", (1).to_bytes(4, "little")
        )  # As a peer's torch does.
        time.sleep(4)

        gpu.switch("stalled", 1)
        dist.all_reduce(x)
        gpu.switch("nccl_error", REMOTE_ERROR)
        assert ends(in_background(manager.drain))
        assert manager.failed and "failed or timed out" in manager.error

        gpu.switch("nccl_error", 0)
        next_generation(manager)
        dist.all_reduce(x, group=dist.new_group([0], timeout=timedelta(seconds=0.5)))
        assert ends(in_background(manager.drain))
        assert manager.failed and "group 1 failed or timed out" in manager.error


@on_gpu
def test_two_groups_with_waiting_kernels_are_aborted_together():
    with collectives_as_in_a_step() as (manager, x):
        gpu.switch("stalled", 1)
        for group in (None, dist.new_group([0])):
            dist.all_reduce(x, group=group, async_op=True)
            with torch.cuda.stream(torch.cuda.Stream()):
                dist.all_reduce(x, group=group)
        manager.fail(manager.generation)
        assert ends(in_background(manager.settle))
        assert gpu.count("aborts") == 2


@on_gpu
def test_an_idle_communicator_outlasts_the_abort_of_a_busy_one():
    with collectives_as_in_a_step() as (manager, x):
        idle, unwanted = dist.new_group([0]), dist.new_group([0])
        for group in (idle, unwanted):
            dist.all_reduce(x, group=group)
        manager.drain()
        gpu.switch("stalled", 1)
        dist.all_reduce(x)
        manager.fail(manager.generation)
        reported = {traffic.name: traffic.collectives for traffic in manager.idle_groups()}
        assert reported == {idle.spec.name: 1, unwanted.spec.name: 1} and gpu.count("aborts") == 1
        gpu.switch("stalled", 0)
        manager.connect(manager.generation + 1, keep=[idle.spec.name])
        for group in (idle, unwanted, None):
            dist.all_reduce(x, group=group)
        manager.drain()
        assert (gpu.count("aborts"), gpu.count("inits")) == (2, 5) and not manager.failed


@on_gpu
def test_a_fault_frees_a_collective_that_waits_for_nccl_to_connect():
    with collectives_as_in_a_step() as (manager, x):
        gpu.switch("connecting", 1)
        issuer = in_background(dist.all_reduce, x)
        wait_for(lambda: gpu.count("inits") and manager.waiting and manager.is_starting_nccl)
        manager.fail(manager.generation)
        assert ends(issuer) and manager.muted == 1
        gpu.switch("connecting", 0)
        wait_for(lambda: gpu.count("aborts") == 1)  # The communicator that came too late.

        next_generation(manager)
        wait_for(lambda: gpu.count("inits") == 2)  # Ahead of any collective.
        dist.all_reduce(x)
        manager.drain()
        assert gpu.count("collectives") == 1 and not manager.failed


@pytest.mark.parametrize("at_first", [False, True])
@on_gpu
def test_the_mode_at_the_first_collective_decides_the_algorithms_for_good(at_first):
    with collectives_as_in_a_step() as (manager, x):
        torch.use_deterministic_algorithms(at_first)
        for _ in range(2):
            dist.all_reduce(x)
            os.environ.pop("NCCL_ALGO", None)  # As in a replacement.
            torch.use_deterministic_algorithms(not at_first)
            next_generation(manager)
        dist.all_reduce(x)
        assert gpu.count("inits_without_nvls") == (gpu.count("inits") if at_first else 0)
        assert gpu.count("inits") >= 3


@on_gpu
def test_no_garbage_of_an_aborted_kernel_reaches_indices_or_a_modules_tensors():
    with collectives_as_in_a_step() as (manager, _):
        counts, gathered, received, buffer, floats = (
            torch.tensor(values).cuda() for values in ([3, 4], [9, 9], [5], [0.5], [0.5])
        )
        dist.all_reduce(floats)
        with CpuKernels(), gpu.counting() as counted:
            dist.all_reduce(counts)
        assert counts.tolist() == [3, 4] and counted["syncs"] == 0

        mine = torch.tensor([1, 2]).cuda()
        gpu.switch("stalled", 1)
        with CpuKernels():
            works = [
                dist.all_reduce(counts, async_op=True),
                dist.all_gather_single(gathered, mine, async_op=True),
                dist.broadcast(received, 0, async_op=True),
                dist.broadcast(floats, 0, async_op=True),
            ]
            with syncing_weights():
                last = dist.broadcast(buffer, 0, async_op=True)
            threading.Timer(0.3, manager.fail, [manager.generation]).start()
            last.get_future().wait()
            for work in works:
                work.wait()
        assert floats.item() > 1e38
        assert [t.tolist() for t in (counts, gathered, received, buffer)] == [[3, 4], [1, 2], [0], [0.5]]


@on_gpu
def test_a_collective_in_a_graph_is_refused():
    with collectives_as_in_a_step() as (_, x):
        gpu.switch("capturing", 1)
        with pytest.raises(es.UsageError, match=r"\(allreduce\) in a CUDA graph"):
            dist.all_reduce(x)
        gpu.switch("capturing", 0)
        assert gpu.count("collectives") == 0


@on_gpu
def test_a_failed_send_or_batch_is_a_fault_and_leaves_no_nccl_group_open():
    def batch():
        world._start_coalescing(x.device)
        world.send([x], 0, 0)
        world.recv([x], 0, 0)
        world._end_coalescing(x.device).wait()

    with collectives_as_in_a_step() as (manager, x):
        world = dist.group.WORLD
        uneven = [torch.ones(2).cuda(), torch.ones(2).cuda(), [2], [2]]
        for operation in (lambda: world.send([x], 0, 0), batch, lambda: dist.all_to_all_single(*uneven)):
            gpu.switch("nccl_error", REMOTE_ERROR)
            operation()
            assert manager.failed and "remote process" in manager.error, manager.error
            assert gpu.group_depth() == 0
            gpu.switch("nccl_error", 0)
            next_generation(manager)

        world._start_coalescing(x.device)
        world.send([x], 0, 0)
        world.recv([torch.ones(4, 4).cuda()[:, 0]], 0, 0)
        with pytest.raises(ValueError, match="dense"):
            world._end_coalescing(x.device)
        assert gpu.group_depth() == 0 and not manager.failed


@on_gpu
def test_a_batch_that_a_discarded_step_left_open_is_forgotten():
    x, raised = torch.ones(2).cuda(), []
    with es.Job(None) as job:
        job.ignore("raised", "x")
        for step in job.steps(range(3)):
            with step:
                if not raised:
                    raised.append(step.number)
                    with c10d._coalescing_manager(device=x.device):
                        dist.all_reduce(x)
                        raise es.BadStepError("inside a batch")
                dist.all_reduce(x)
    assert raised == [1] and gpu.count("collectives") >= 2


@on_gpu
def test_a_rank_waits_only_once_its_device_has_come_to_the_collective():
    with collectives_as_in_a_step() as (manager, x):
        for follow in (lambda work: work.wait(), lambda work: work.get_future().wait()):
            dist.all_reduce(x)
            manager.drain()
            wait_for(lambda: not manager.waiting)
            gpu.switch("stalled", 1)
            gpu.occupy(2)
            gpu_is_working = torch.cuda.Event()
            gpu_is_working.record()
            follow(dist.all_reduce(x, async_op=True))
            while not gpu_is_working.query():
                assert not manager.waiting or gpu_is_working.query()
                time.sleep(0.02)
            wait_for(lambda: manager.waiting)
            gpu.switch("stalled", 0)

        gpu.switch("stalled", 1)
        dist.all_reduce(x)
        gpu.switch("queries_block", 1)
        time.sleep(0.3)
        assert ends(in_background(lambda: (manager.waiting, manager.fail(manager.generation))))
        gpu.switch("queries_block", 0)


@on_gpu
def test_gloo_orders_the_callers_stream_after_its_copy_to_the_device():
    with collectives_as_in_a_step("gloo") as (_, x):
        pool = [torch.cuda.Stream(priority=-9) for _ in range(32)]  # gloo copies on one of these.
        with torch.cuda.stream(torch.cuda.Stream()):
            gpu.occupy(1)
            work = dist.all_reduce(x, async_op=True)
            time.sleep(0.5)  # gloo now waits for its input, and copies the result behind what follows.
            for stream in pool:
                with torch.cuda.stream(stream):
                    gpu.occupy(1.5)
            work.wait()
            assert x.tolist() == [1, 1]
            assert any(stream.query() for stream in pool)


@on_gpu
def test_a_group_connects_only_the_backends_that_it_uses():
    def gloo_threads():
        return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

    with collectives_as_in_a_step() as (manager, x):
        used, *_ = dist.new_group([0]), dist.new_group([0]), dist.new_group([0], backend="gloo")
        for generation in (1, 2):
            dist.all_reduce(x, group=used)
            assert gpu.count("inits") == generation
            assert not gloo_threads()
            next_generation(manager)
        dist.barrier(used)
        wait_for(gloo_threads)
        dist.all_reduce(x, group=used)
        dist.destroy_process_group(used)
        wait_for(lambda: gpu.count("destroys") == 1)


@on_gpu(env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_RUNTIME_CONNECT": "1"})
def test_the_variables_are_the_jobs_only_while_it_is_open():
    from torch._inductor import config

    before = dict(os.environ)
    with es.Job(None):
        assert (os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"], os.environ["NCCL_RUNTIME_CONNECT"]) == (
            "0",
            "1",
        )
        assert not config.use_static_cuda_launcher
    assert {name: value for name, value in os.environ.items() if "NCCL" in name}.items() <= before.items()
