"""A script for the stock Hugging Face trainer, which does not know of endospore.

stock_hf.py FOLDER [--kind=KIND] [--fault=RANK:PLACE:STEP:ACTION]... [--set=NAME=VALUE]...
"""

import argparse
import ast
import json
import os
import signal
import time
from pathlib import Path

import torch
import transformers
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--kind", default="trainer")
parser.add_argument("--fault", action="append", default=[])
parser.add_argument("--set", action="append", default=[])
flags = parser.parse_args()
phase = "first"  # A fault's place may begin with another, as in `second-forward`.
rank = int(os.environ.get("RANK", 0))


def strike(place, step):
    for named in flags.fault:
        fault = named.replace(f":{phase}-", ":")
        marker = flags.folder / f"struck-{named}"
        if fault.startswith(f"{rank}:{place}:{step}:") and not marker.exists():
            marker.touch()
            action = fault.rpartition(":")[2]
            if action == "raise":
                raise ZeroDivisionError
            if action == "hang":
                time.sleep(600)
            while action == "await-spare" and len((flags.folder / f"set-up-{rank}").read_text().split()) < 2:
                time.sleep(0.1)
            if action == "nan":
                next(p for p in model.parameters() if p.grad is not None).grad.fill_(torch.nan)
            else:
                os.kill(os.getpid(), signal.Signals.__members__.get(action, signal.SIGKILL))


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        with (flags.folder / f"steps-{rank}").open("a") as file:
            print(state.global_step + 1, os.getpid(), file=file)

    def on_pre_optimizer_step(self, args, state, control, **_):
        strike("backward", state.global_step + 1)

    def on_optimizer_step(self, args, state, control, **_):
        strike("update", state.global_step + 1)

    def on_prediction_step(self, args, state, control, **_):
        strike("evaluation", state.global_step)


class Counts(transformers.TrainerCallback):
    def __init__(self):
        self.steps, self.epochs = 0, []

    def on_step_end(self, args, state, control, **_):
        self.steps += 1

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs.append(state.global_step)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (rows[index] for index in torch.randperm(len(rows)))


def collate(rows):
    labels = torch.tensor([row["input_ids"] for row in rows])
    return {"input_ids": labels.masked_fill(torch.rand(labels.shape) < 0.2, 0), "labels": labels}


def note_samples(module, _, inputs):
    with (flags.folder / "samples").open("a") as file:
        for labels in inputs["labels"].tolist() if module.training else ():
            print(trainer.state.global_step, labels, file=file, flush=True)


def save_and_strike(value, path, *args, save=torch.save, **kwargs):
    save(value, path, *args, **kwargs)
    if "rng_state" in str(path):
        strike("save", trainer.state.global_step)


torch.save = save_and_strike
flags.folder.mkdir(exist_ok=True)
transformers.set_seed(0)
transformers.logging.disable_progress_bar()
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, attention_dropout=0.1, **sizes))
rows = [{"input_ids": row} for row in torch.randint(3, 16, (44, 6)).tolist()]
settings = {
    "output_dir": str(flags.folder / "out"),
    "num_train_epochs": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "save_steps": 4,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "report_to": [],
    **{name: ast.literal_eval(value) for name, value in (text.split("=", 1) for text in flags.set)},
}
if flags.kind == "sharded":  # By `from_pretrained`, for which the library has no resume.
    settings |= {"save_only_model": True, "load_best_model_at_end": False, "eval_strategy": "no"}
counts = Counts()
callbacks = [Faults(), counts, *[transformers.EarlyStoppingCallback(3)] * settings["load_best_model_at_end"]]
if flags.kind == "explicit":
    from endospore.integrations.transformers import Trainer
if flags.kind == "fsdp":  # Accelerate shards only on accelerators, but its code for that runs on a CPU too.
    import accelerate

    def set_up_sharding(state, *args, set_up=accelerate.state.AcceleratorState.__init__, **kwargs):
        set_up(state, *args, **kwargs)
        if kwargs.get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, kwargs["fsdp_plugin"]

    accelerate.state.AcceleratorState.__init__ = set_up_sharding
    settings = {
        "fsdp": True,
        "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        **settings,
    }
if flags.kind == "sharded":
    model.save_pretrained(pretrained := flags.folder / f"pretrained-{os.getpid()}")
    sharding = transformers.distributed.DistributedConfig(fsdp_size=2)
    model = transformers.LlamaForCausalLM.from_pretrained(pretrained, distributed_config=sharding)
if flags.kind == "sft":
    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(16)}, "0"))
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(**settings),
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[:6]),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2"),
        peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
        callbacks=callbacks,
    )
else:
    arguments = transformers.Seq2SeqTrainingArguments(**settings)
    data, kind = (Stream(), transformers.Seq2SeqTrainer) if flags.kind == "stream" else (rows, Trainer)
    trainer = kind(model, arguments, collate, data, rows[:6], callbacks=callbacks)
model.model.norm.register_forward_pre_hook(
    lambda module, _: strike("forward", trainer.state.global_step + 1) if module.training else None
)
model.register_forward_pre_hook(note_samples, with_kwargs=True)
with (flags.folder / f"set-up-{rank}").open("a") as file:
    print(os.getpid(), file=file)
output = settings["output_dir"]
result = trainer.train(resume_from_checkpoint=get_last_checkpoint(output) if Path(output).is_dir() else None)
if flags.kind.startswith("twice"):
    if flags.kind == "twice-saving":
        trainer.save_model()
    phase = "second"
    result = trainer.train()
phase = "final"
if settings["eval_strategy"] != "no":
    trainer.evaluate()
weights = {
    name: (value.full_tensor() if hasattr(value, "full_tensor") else value).flatten().tolist()
    for name, value in trainer.model.state_dict().items()
}
logs = [
    {name: value for name, value in entry.items() if not name.endswith(("time", "_per_second"))}
    for entry in trainer.state.log_history
]
outcome = {
    "weights": weights,
    "logs": logs,
    "loss": result.training_loss,
    "best": Path(trainer.state.best_model_checkpoint or "").name,
    "counts": vars(counts),
    "files": sorted(str(path.relative_to(output)) for path in Path(output).glob("checkpoint-*/*")),
}
if rank == 0:
    (flags.folder / "outcome.json").write_text(json.dumps(outcome))
