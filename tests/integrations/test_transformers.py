"""Hugging Face's trainer with our checkpoints ends as the stock one does, however it is interrupted."""

import gc

import datasets
import peft
import pytest
import torch
import transformers

import endospore as es
from endospore.integrations.hf import attachment
from endospore.integrations.transformers import Trainer
from tests.integrations.tune import at_step, before_step, stacked, trainer_of
from tests.train.helpers import FIXTURE, assert_same

QUIET = {"save_strategy": "no"}
BEST = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Each `train` collects garbage several times, which takes long among all that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def trained(folder, *callbacks, resume=True, **options):
    trainer = trainer_of(folder, *callbacks, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model


def stock(folder, **options):
    return trained(folder / "stock", resume=None, kind=transformers.Trainer, **options)


def interrupt(folder, step, **options):
    with pytest.raises(ZeroDivisionError):
        trained(folder, at_step(step, lambda: 1 / 0), **options)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "_endospore")


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ((2, 4, 6, 7, 10), {"save_steps": 1}),
        ((3, 4, 5), {"save_steps": 1, "gradient_accumulation_steps": 2}),
        ((6, 8), {"save_steps": 1, "eval_strategy": "epoch"}),
        ((5, 7), {"save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}),
        ((8,), {**BEST, "greater_is_better": True, "save_total_limit": 1}),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_stock_one(tmp_path, steps, options):
    options = {"save_total_limit": 2, **options}
    expected = stock(tmp_path, **options)
    for step in steps:
        interrupt(tmp_path / "ours", step, **options)
    assert_same(trained(tmp_path / "ours", **options), expected)
    assert names(tmp_path / "ours") == names(tmp_path / "stock")


def test_from_pretrained_loads_a_checkpoint_that_has_no_pickled_state(tmp_path):
    model = trained(tmp_path, save_steps=100)
    folder = tmp_path / "checkpoint-15"
    loaded, report = transformers.AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert_same(loaded, model)
    assert not any(report.values()) and not [*folder.glob("*.pt"), *folder.glob("*.pth")]
    es.verify(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "training.safetensors", "trainer_state.json"])
def test_a_damaged_checkpoint_is_passed_over(tmp_path, name, caplog):
    expected = trained(tmp_path, save_steps=12)
    for step in (15, 12):
        data = bytearray((path := tmp_path / f"checkpoint-{step}" / name).read_bytes())
        data[-2] ^= 0x40
        path.write_bytes(data)
        if step == 15:
            assert_same(trained(tmp_path, save_steps=100, save_strategy="no"), expected)
            assert "skipping checkpoint-15" in caplog.text
    with pytest.raises(es.CorruptCheckpointError, match="no intact"):
        trained(tmp_path)


def test_saving_a_damaged_step_again_keeps_what_was_there(tmp_path):
    trained(tmp_path, save_steps=12)
    (tmp_path / "checkpoint-15/trainer_state.json").write_text("damaged")
    trained(tmp_path, save_steps=12)
    es.verify(tmp_path / "checkpoint-15")
    assert [path.read_text() for path in tmp_path.glob("damaged-*/trainer_state.json")] == ["damaged"]


def test_a_checkpoint_of_the_stock_trainer_resumes(tmp_path):
    expected = stock(tmp_path, save_steps=5)
    assert_same(trained(tmp_path / "ours", resume=tmp_path / "stock" / "checkpoint-10"), expected)


@pytest.mark.parametrize(
    "name", ["trainer-1/checkpoint-12", "trainer-2/checkpoint-12", "trainer-2/checkpoint-7"]
)
def test_a_checkpoint_of_each_version_resumes_on_the_unbroken_runs_batches(tmp_path, name):
    trainer = trainer_of(tmp_path, save_strategy="no")
    trainer.train(FIXTURE.parent / name)
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {15}
    # Another processor may round otherwise. Other batches or masks would differ by the learning rate.
    torch.testing.assert_close(trainer.model.state_dict(), stock(tmp_path).state_dict(), atol=2e-4, rtol=0)


def attached(trainer, resume=None):
    """What the launcher makes of a stock trainer's `train`."""
    return attachment.train(trainer, trainer.train, resume, is_search=False)


@pytest.mark.parametrize("adapter", [False, True])
def test_the_stock_trainer_resumes_a_last_breath(tmp_path, adapter):
    def trainer(name, *callbacks):
        made = trainer_of(tmp_path / name, *callbacks, kind=transformers.Trainer, adapter=adapter, **QUIET)
        made.data_collator = lambda rows: dict.fromkeys(("input_ids", "labels"), stacked(rows))
        return made

    (expected := trainer("stock")).train()
    with pytest.raises(ZeroDivisionError):
        attached(trainer("ours", before_step(8, lambda: 1 / 0)))
    assert names(tmp_path / "ours") == ["checkpoint-7"]
    assert (tmp_path / "ours/checkpoint-7/adapter_config.json").exists() == adapter
    (resumed := trainer("ours")).train(resume_from_checkpoint=True)
    assert_same(resumed.model, expected.model)


def test_attached_it_resumes_a_stock_checkpoint_as_the_stock_trainer_does(tmp_path):
    stock(tmp_path, save_steps=7, save_total_limit=None)
    theirs = trainer_of(tmp_path / "b", kind=transformers.Trainer, **QUIET)
    theirs.train(checkpoint := str(tmp_path / "stock/checkpoint-7"))
    ours = trainer_of(tmp_path / "a", kind=transformers.Trainer, **QUIET)
    attached(ours, checkpoint)
    assert_same(ours.model, theirs.model)


def test_a_checkpoint_whose_writing_did_not_finish_is_passed_over(tmp_path, caplog):
    stock(tmp_path, save_steps=7)
    (tmp_path / "stock/checkpoint-15/trainer_state.json").unlink()
    attached(trainer := trainer_of(tmp_path / "stock", kind=transformers.Trainer, **QUIET), True)
    assert trainer._initial_global_step == 14 and "checkpoint-15, whose writing" in caplog.text


def test_what_cannot_be_attached_to_runs_as_it_is_and_is_told_why(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("endospore.integrations.hf.process_group.TESTED", ("4.0",))
    attached(trainer := trainer_of(tmp_path, kind=transformers.Trainer, max_steps=2, **QUIET))
    assert trainer.state.global_step == 2 and not any(tmp_path.iterdir()) and "is untested" in caplog.text


@pytest.mark.parametrize("damage", [None, "optimizer.pt"])
def test_it_falls_back_among_the_stock_trainers_checkpoints(tmp_path, damage):
    stock(tmp_path, max_steps=4, save_steps=2, save_only_model=not damage)
    if damage:
        (file := tmp_path / "stock/checkpoint-4" / damage).write_bytes(file.read_bytes()[:200])
    (trainer := trainer_of(tmp_path / "stock", max_steps=5, **QUIET)).train(True)
    assert trainer._initial_global_step == (2 if damage else 4)


def test_an_adapter_resumes_with_its_buffers_and_a_shuffled_stream_with_its_order(tmp_path):
    class Net(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": (super().forward(x) - 1).square().mean()}

    def train(name, resume):
        torch.manual_seed(0)
        net = Net(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))
        net = peft.get_peft_model(net, peft.LoraConfig(r=1, target_modules=["0"], modules_to_save=["1"]))
        rows = datasets.Dataset.from_dict({"x": [[n / 10] for n in range(24)]})
        stream = rows.to_iterable_dataset(4).shuffle(seed=1, buffer_size=8)
        options = {"max_steps": 12, "save_steps": 8, "per_device_train_batch_size": 4, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path / name, **options, remove_unused_columns=False)
        Trainer(net, arguments, train_dataset=stream).train(resume)
        return net

    assert_same(train("whole", None), train("again", tmp_path / "whole/checkpoint-8"))
