"""The demo's training script: `train FOLDER STEPS KILL_STEP`, with the text in `FOLDER/text.txt`."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from endospore.demo.gpt import CONTEXT, GPT
from endospore.recovery.job import Job

_VOCABULARY = 256


def train(folder: Path, steps: int, kill_step: int) -> None:
    text = (folder / "text.txt").read_text(encoding="utf-8")
    alphabet = [character for character, _ in Counter(text).most_common(_VOCABULARY)]
    codes = {character: code for code, character in enumerate(alphabet)}
    tokens = torch.tensor([codes[character] for character in text if character in codes])
    windows = TensorDataset(tokens.unfold(0, CONTEXT + 1, 7))

    job = Job(folder / "run", save_every=200, backend="gloo")
    torch.manual_seed(job.rank)
    gpt = GPT(len(alphabet))
    model = DistributedDataParallel(gpt)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95), fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    loader = DataLoader(windows, batch_size=20, sampler=DistributedSampler(windows))
    job.protect(model=model, optimizer=optimizer, scheduler=scheduler)

    for step in job.steps(loader, total=steps):
        with step:
            (window,) = step.batch
            optimizer.zero_grad()
            loss = cross_entropy(model(window[:, :-1]).flatten(0, 1), window[:, 1:].flatten())
            step.report(loss=loss)
            if step.number == kill_step and job.rank == 1:
                _wait_to_be_killed(folder / "victim")
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()

    if job.rank == 0:
        sample = gpt.eval().write(tokens[:4].tolist(), 300)
        (folder / "sample.txt").write_text("".join(alphabet[code] for code in sample), encoding="utf-8")


def _wait_to_be_killed(note: Path) -> None:
    """Tell the demo whom to kill, and wait, so that the kill lands in mid-step however short the run is."""
    if not note.exists():
        note.write_text(f"{os.getpid()}\n")
        time.sleep(60)


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
