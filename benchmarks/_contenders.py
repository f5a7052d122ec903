"""The ways to train. Each trains the recipe's model and returns the last epoch's metrics.

The peers run at their fastest: no logger, no progress bar, no checkpoint and no check of the loss.
"""

import dataclasses
import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from hookloop import Engine, Recipe
from hookloop_gradclip import GradClip

from ._plain import Plain
from ._work import Work

Contender = Callable[[Work, Recipe], Mapping[str, float]]


def ours(work: Work, recipe: Recipe) -> Mapping[str, float]:
    """With progress, the check for non-finite values, a line of metrics per step and a checkpoint."""
    plugins: list[Any] = ["progress"]
    if work.noise or work.value or work.norm:
        plugins.append(GradClip(noise=work.noise, value=work.value, norm=work.norm))
    with tempfile.TemporaryDirectory() as run_dir:
        engine = Engine(recipe, plugins=plugins, device=work.device, run_dir=run_dir)
        return engine.train()[-1]


def ours_unchecked(work: Work, recipe: Recipe) -> Mapping[str, float]:
    return ours(work, dataclasses.replace(recipe, on_nonfinite="ignore"))


def ours_bare(work: Work, recipe: Recipe) -> Mapping[str, float]:
    """No more than the others do: no progress, no check and no run directory."""
    plugins = [GradClip(norm=work.norm)] if work.norm else []
    recipe = dataclasses.replace(recipe, on_nonfinite="ignore")
    return Engine(recipe, plugins=plugins, device=work.device).train()[-1]


def hand_written(work: Work, recipe: Recipe, *, tuned: bool = False) -> Mapping[str, float]:
    plain = Plain(work, recipe, tuned=tuned)
    for epoch in range(1, plain.epochs + 1):
        plain.start_epoch(epoch)
        for batch in plain.train_data:
            plain.update(batch)
        if plain.eval_data:
            plain.evaluate(plain.eval_data)
    return plain.metrics()


def hand_tuned(work: Work, recipe: Recipe) -> Mapping[str, float]:
    """With fused AdamW, and noise through `erfinv`."""
    return hand_written(work, recipe, tuned=True)


def ignite(work: Work, recipe: Recipe) -> Mapping[str, float]:
    from ignite import engine  # noqa: PLC0415 (optional)

    plain = Plain(work, recipe)
    trainer = engine.Engine(lambda _, batch: plain.update(batch))
    trainer.add_event_handler(engine.Events.EPOCH_STARTED, lambda: plain.start_epoch(trainer.state.epoch))
    if plain.eval_data:
        trainer.add_event_handler(engine.Events.EPOCH_COMPLETED, lambda: plain.evaluate(plain.eval_data))
    plain.start_epoch(1)
    trainer.run(plain.train_data, max_epochs=plain.epochs)
    return plain.metrics()


def accelerate(work: Work, recipe: Recipe) -> Mapping[str, float]:
    from accelerate import Accelerator  # type: ignore[import-untyped]  # noqa: PLC0415 (optional)

    accelerator = Accelerator(cpu=work.device.type == "cpu", device_placement=False)
    plain = Plain(work, recipe)
    plain.model, optimizer = accelerator.prepare(plain.model, plain.optimizer)
    for epoch in range(1, plain.epochs + 1):
        plain.start_epoch(epoch)
        for batch in plain.train_data:
            optimizer.zero_grad()
            accelerator.backward(plain.loss(plain.move(batch)))
            plain.disturb()
            if work.norm:
                accelerator.clip_grad_norm_(plain.parameters, work.norm)
            optimizer.step()
        if plain.eval_data:
            plain.evaluate(plain.eval_data)
    return plain.metrics()


def lightning(work: Work, recipe: Recipe) -> Mapping[str, float]:
    from lightning import pytorch as pl  # noqa: PLC0415 (optional)

    plain = Plain(work, recipe)

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = plain.model

        def configure_optimizers(self) -> Any:
            return plain.optimizer

        def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
            return plain.move(batch)

        def training_step(self, batch: Any) -> Any:
            return plain.loss(batch)

        def on_before_optimizer_step(self, optimizer: Any) -> None:
            plain.disturb()

        def on_train_epoch_end(self) -> None:
            if plain.eval_data:
                plain.evaluate(plain.eval_data)
            if self.current_epoch + 1 < plain.epochs:
                plain.start_epoch(self.current_epoch + 2)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # its advice on workers and loggers
        trainer = pl.Trainer(
            accelerator=work.device.type,
            devices=[work.device.index or 0] if work.device.type == "cuda" else 1,
            max_epochs=plain.epochs,
            gradient_clip_val=work.norm or None,
            barebones=True,
        )
        trainer.fit(Module(), plain.train_data)
    return plain.metrics()


_PEERS: dict[str, Contender] = {"Ignite": ignite, "Accelerate": accelerate, "Lightning": lightning}


def missing_peers() -> list[str]:
    return [name for name in _PEERS if importlib.util.find_spec(name.lower()) is None]


def everyone() -> dict[str, Contender]:
    """The first is the baseline."""
    missing = missing_peers()
    peers = {name: peer for name, peer in _PEERS.items() if name not in missing}
    return {"hand-written": hand_written, "hookloop": ours, **peers}
