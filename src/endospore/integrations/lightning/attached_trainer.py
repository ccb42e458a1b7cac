"""A subclass of Lightning's `Trainer` that runs under a job with any launcher."""

from __future__ import annotations

from endospore.integrations.lightning import attachment
from endospore.train.checks import needs

with needs("lightning", "the Lightning trainer"):
    import lightning.pytorch


class Trainer(lightning.pytorch.Trainer):
    """Lightning's `Trainer`, whose `fit` runs as a job. It takes the same arguments.

    `endospore run` does this to the stock trainer by itself. Under `torchrun` or `python` no worker is
    replaced, but a bad step is run again, and SIGTERM or a peer's death leaves a `last.ckpt`.
    """

    fit = attachment.around(lightning.pytorch.Trainer.fit, attachment.fit)
    _run = attachment.around(lightning.pytorch.Trainer._run, attachment.run)
