"""Four ranks in two rows and two columns, with three faults that each find the groups in another state.

Step 2: rank 3 dies when all collectives have finished.
Step 4: rank 3 dies while rank 0 waits in the first row, whose collective rank 1 then mutes.
Step 6: rank 1 gives up the step while the others wait in the first row and in both columns.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import endospore as es

folder = Path(sys.argv[1])
job = es.Job(folder / "run", recovery=es.RecoveryConfig(snapshot_every=1, doctor_s=None))
rank, manager = job.rank, dist.group.WORLD.manager
rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
groups = {"row": rows[rank // 2], "column": columns[rank % 2], "world": dist.group.WORLD}


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def strikes(who, number, *marks):
    """True once, when the others have left these marks in this step."""
    if (rank, step.number) != (who, number) or (folder / f"struck-{number}").exists():
        return False
    wait_until(lambda: all((folder / f"{number}-{mark}").exists() for mark in marks))
    (folder / f"struck-{number}").touch()
    return True


def summed(value, name):
    work = dist.all_reduce(value := value.to(job.device), group=groups[name], async_op=True)
    (folder / f"{step.number}-{name}-{rank}").touch()
    work.wait()
    return value.cpu()


weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], lr=0.125)
for step in job.steps(range(7)):
    with step:
        if strikes(3, 4, "row-0", "row-2", "late-1"):
            os.kill(os.getpid(), signal.SIGKILL)
        if (rank, step.number) == (1, 4) and not (folder / "4-late-1").exists():
            (folder / "4-late-1").touch()
            wait_until(lambda: manager.failed)
        if strikes(1, 6, "row-0", "column-2", "column-3"):
            raise es.BadStepError
        weight.grad = summed(summed(weight.detach() + step.number * (rank + 1), "row"), "column")
        (folder / f"{step.number}-done-{rank}").touch()
        if strikes(3, 2, "done-0", "done-1", "done-2"):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
    if step.committed:
        made = [manager._pool.get(group.spec.name) for group in groups.values()]
        entry = {"what": "commit", "rank": rank, "step": step.number, "weight": weight.item()}
        entry["since"] = [communicator.generation for communicator in made]
        entry["meshes"] = sum(not communicator.lacks_mesh for communicator in made)
        with (folder / "trace.jsonl").open("a") as file:
            file.write(json.dumps(entry) + "\n")
job.close()
