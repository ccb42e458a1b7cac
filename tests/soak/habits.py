"""The habits of training loops that `scripts.py` combines, each as the lines that it adds."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Habit:
    """In the lines, `$name` is one of the `variables`: a plain one, or a key of a protected dict."""

    needs: tuple[str, ...] = ()  # Each must be among the script's traits: its layout, shape and so on.
    group: str | None = None  # A script has at most one habit of a group.
    variables: dict[str, str] = field(default_factory=dict)
    objects: tuple[str, ...] = ()  # Made in the set-up, and fit for `protect`.
    held: tuple[str, ...] = ()  # Made in the set-up, and never protected.
    layer: str = ""
    unwrapped: str = ""  # In the set-up, before DDP or FSDP2 has the model.
    setup: str = ""
    head: str = ""  # Of an epoch.
    before: str = ""  # The forward pass.
    forward: str = ""  # After it, ahead of the backward pass.
    updated: str = ""  # In the block, after the update.
    after: str = ""  # The block, whether or not it committed.
    committed: str = ""
    tail: str = ""  # Of an epoch.
    end: str = ""  # After the loops.


METER = """
class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0
    def update(self, value):
        self.total += value
        self.count += 1
meter = Meter()
"""
VALIDATE = """
@torch.no_grad()
def validate():
    model.eval()
    error = mse_loss(model(inputs[job.rank::2]), targets[job.rank::2])
    dist.all_reduce(error)
    model.train()
    return error.item()
"""
SCHEDULER = {
    "group": "scheduler",
    "objects": ("scheduler",),
    "setup": "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)",
}
VALIDATION = {"group": "validation", "variables": {"best": "float('inf')"}, "setup": VALIDATE}
DECAY = "for p in model.parameters(): p.data.mul_(0.99)"


def _loader(call):
    return Habit(group="loader", setup=f"from tests.soak import data as loaders\nloader = loaders.{call}")


HABITS = {
    # Variables.
    "counter_before": Habit(variables={"it": "0"}, before="$it += 1\nx = x * min(1, $it / 8)"),
    "counter_after_block": Habit(variables={"done": "0"}, after="$done += 1", before="x = x + $done / 50"),
    "counter_on_rank_0": Habit(variables={"logged": "0"}, committed="if job.rank == 0: $logged += 1"),
    "sum_on_last_rank": Habit(
        variables={"total": "0.0"}, updated="if job.rank == job.world_size - 1: $total += loss.item()"
    ),
    "lowest_loss": Habit(variables={"lowest": "1e9"}, committed="$lowest = min($lowest, loss.item())"),
    "meter": Habit(held=("meter",), setup=METER, updated="meter.update(loss.item())"),
    "history": Habit(variables={"history": "[]"}, committed="$history.append((step.number, loss.item()))"),
    "samples_list": Habit(variables={"seen": "[]"}, before="$seen.extend(step.batch[-1].tolist())"),
    "keys_added": Habit(
        variables={"sums": "{}"}, updated="$sums[step.epoch] = $sums.get(step.epoch, 0) + loss.item()"
    ),
    "hidden_state": Habit(
        variables={"hidden": "torch.zeros(4, 8)"},
        before="x = x + $hidden",
        updated="$hidden = output.detach().tanh()",
    ),
    "last_loss": Habit(variables={"last": "None"}),
    # Schedulers.
    "scheduler_in_block": Habit(**SCHEDULER, updated="scheduler.step()"),
    "scheduler_after_block": Habit(**SCHEDULER, after="scheduler.step()"),
    "scheduler_if_committed": Habit(**SCHEDULER, committed="scheduler.step()"),
    "scheduler_by_last_epoch": Habit(
        **SCHEDULER,
        variables={"last_epoch": "0"},
        before="if step.epoch != $last_epoch:\n    scheduler.step()\n    $last_epoch = step.epoch",
    ),
    "scheduler_by_ends_epoch": Habit(**SCHEDULER, committed="if step.ends_epoch: scheduler.step()"),
    "scheduler_in_tail": Habit(**SCHEDULER, needs=("epochs",), tail="scheduler.step()"),
    # Generators.
    "global_draws": Habit(before="x = x + torch.randn(8) * random.random() * np.random.rand()"),
    "draw_on_rank_0": Habit(committed="if job.rank == 0 and step.number % 5 == 0: torch.rand(3)"),
    "draw_after_block": Habit(after="torch.rand(1 + random.randrange(3))"),
    "draw_in_head": Habit(
        needs=("epochs",),
        variables={"shift": "0.0"},
        head="$shift += torch.rand(()).item()",
        before="x = x + $shift",
    ),
    "own_torch_generator": Habit(
        objects=("noise",),
        setup="noise = torch.Generator().manual_seed(job.rank)",
        before="x = x + torch.randn(8, generator=noise) / 10",
    ),
    "own_other_generators": Habit(
        objects=("rng", "dice"),
        setup="rng, dice = np.random.default_rng(job.rank), random.Random(7)",
        before="x = x * float(rng.uniform(0.9, 1.1)) + dice.random() / 10",
    ),
    "librarys_helper": Habit(
        held=("sobol",), setup="sobol = torch.quasirandom.SobolEngine(8)", before="x = x + sobol.draw(1) / 10"
    ),
    # Models.
    "dropout": Habit(layer="nn.Dropout(0.2)"),
    "module_attributes": Habit(
        unwrapped="net.calls, net[0].trace = 0, torch.zeros(8)",
        before="net.calls += 1\nx = x * min(1, net.calls / 8) + net[0].trace",
        updated="net[0].trace.lerp_(output.detach().mean(0), 0.1)",
    ),
    "added_attributes": Habit(
        setup="Scale = type('Scale', (), {'value': 1.0})",
        before="optimizer.n = getattr(optimizer, 'n', 0) + 1\nx = x * Scale.value + optimizer.n / 100",
        updated="Scale.value *= 0.99",
        committed="net.seen = getattr(net, 'seen', 0) + 1\nScale.value += net.seen / 1000",
    ),
    "batch_norm": Habit(needs=("small",), group="norm", layer="nn.BatchNorm1d(width)"),
    "wide_batch_norm": Habit(needs=("small",), group="norm", layer="nn.BatchNorm1d(width)"),
    "teacher": Habit(
        objects=("teacher",),
        unwrapped="teacher = copy.deepcopy(net).requires_grad_(False)",
        before="for t, p in zip(teacher.parameters(), model.parameters()): t.data.lerp_(p.data, 0.1)",
        forward="loss = loss + mse_loss(output, teacher(x))",
    ),
    "averaged_model": Habit(
        needs=("unsharded",),
        objects=("ema",),
        unwrapped="ema = swa_utils.AveragedModel(net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))",
        committed="ema.update_parameters(net)",
    ),
    "averaged_tensors": Habit(
        objects=("shadow",),
        setup="shadow = [p.detach().clone() for p in model.parameters()]",
        updated="for s, p in zip(shadow, model.parameters()): s.lerp_(p.detach(), 0.1)",
    ),
    # A few elements of a large buffer, from a late step on, in ways that its version counter misses.
    "late_writes_through_aliases": Habit(
        objects=("bank",),
        setup="bank = nn.Module()\nbank.register_buffer('table', torch.zeros(300_000))",
        before="if step.number > 4:\n"
        "    (bank.table.numpy() if step.number % 2 else bank.table.data)[1000 + step.number] += 1",
    ),
    "decay_after_block": Habit(group="decay", after=DECAY),
    "decay_if_committed": Habit(group="decay", committed=DECAY),
    # Updates. Those without lines change the ones that every script has.
    "local_sgd": Habit(
        needs=("ddp",),
        group="update",
        updated="if step.number % 4 == 0:\n"
        "    for p in model.parameters(): dist.all_reduce(p.data.div_(job.world_size))",
    ),
    "accumulation": Habit(group="update"),
    "two_optimizers": Habit(
        objects=("second",), setup="second = torch.optim.SGD([net[0].weight], lr=0.02, momentum=0.9)"
    ),
    "unfreezing": Habit(
        setup="net[0].bias.requires_grad_(False)",
        before="if step.number == 5: net[0].bias.requires_grad_(True)",
    ),
    "added_group": Habit(
        committed="if step.number == 4: optimizer.add_param_group({'params': [net[-1].bias], 'lr': 0.003})"
    ),
    # Collectives and validation.
    "collective_after_update": Habit(
        variables={"mean": "0.0"},
        updated="dist.all_reduce(summed := loss.detach().clone())\n$mean += summed.item()",
    ),
    "collective_between_steps": Habit(
        variables={"between": "0.0"},
        committed="dist.all_reduce(shared := loss.detach().clone())\n$between += shared.item()",
    ),
    "barrier_after_block": Habit(after="dist.barrier()"),
    "collective_in_head": Habit(
        needs=("epochs",),
        head="dist.all_reduce(scale := torch.tensor(1 + (epoch + job.rank) / 10))",
        before="x = x * scale / job.world_size",
    ),
    "call_between_steps": Habit(
        **VALIDATION, committed="if step.number % 3 == 0: $best = min($best, job.call(validate))"
    ),
    "validation_between_steps": Habit(
        **VALIDATION, committed="if step.number % 3 == 0: $best = min($best, validate())"
    ),
    "call_in_tail": Habit(**VALIDATION, needs=("epochs",), tail="$best = min($best, job.call(validate))"),
    "validation_in_tail": Habit(**VALIDATION, needs=("epochs",), tail="$best = min($best, validate())"),
    "validation_at_end": Habit(**VALIDATION, end="$best = validate()"),
    # Such a loader draws a seed from the global generator in its first pass only, in each process.
    "persistent_validation_loader": Habit(
        variables={"checked": "0"},
        setup="held_out = DataLoader(data, batch_size=16, num_workers=1, persistent_workers=True)",
        committed="if step.number % 3 == 0: $checked += len(list(held_out))",
    ),
    # Loaders.
    "augmenting_loader": _loader("augmented(data)"),
    "persistent_loader": _loader("augmented(data, num_workers=1, persistent_workers=True)"),
    "stream_with_global_draws": _loader("stream(data)"),
    "persistent_stream": _loader("stream(data, num_workers=1, persistent_workers=True)"),
    "sampler_in_place": _loader("shuffled_in_place(data)"),
    "loader_with_collective": _loader("agreeing(data)"),
    # Early ends. They come last, so that no other line follows the `break`.
    "break_from_steps": Habit(needs=("one_loop",), committed="if step.number == 10: break"),
    "short_epochs": Habit(needs=("epochs",), committed="if step.number % 3 == 0: break"),
    "break_from_epochs": Habit(needs=("epochs",), tail="if epoch == 1: break"),
}
