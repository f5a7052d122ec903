"""A GAN: turns, against a hand-written loop and Lightning's manual optimization."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from hookloop import Recipe

from ._compare import compare
from ._contenders import Contender, missing_peers, ours, ours_bare
from ._work import Stopwatch, Work

NOISE, SIDE = 32, 32


def critic_loss(model: Any, real: Tensor, fake: Tensor) -> Tensor:
    return softplus(-model.d(real)).mean() + softplus(model.d(fake.detach())).mean()


def generator_loss(model: Any, fake: Tensor) -> Tensor:
    return softplus(-model.d(fake)).mean()


def step(model: Any, batch: Any) -> Iterator[tuple[str, Tensor]]:
    real, noise = batch
    fake = model.g(noise)
    yield "d", critic_loss(model, real, fake)
    yield "g", generator_loss(model, fake)


def optimizers(model: Any) -> dict[str, torch.optim.Optimizer]:
    return {name: torch.optim.Adam(model[name].parameters(), 2e-4, (0.5, 0.999)) for name in "dg"}


def hand_written(work: Work, recipe: Recipe) -> Mapping[str, float]:
    model: Any = recipe.model.to(work.device)
    critic, generator = optimizers(model).values()
    for batch in recipe.train_data or ():
        real, noise = [each.to(work.device, non_blocking=True) for each in batch]
        fake = model.g(noise)
        critic.zero_grad()
        critic_loss(model, real, fake).backward()
        critic.step()
        generator.zero_grad()
        generator_loss(model, fake).backward()
        generator.step()
    return {}


def lightning(work: Work, recipe: Recipe) -> Mapping[str, float]:
    from lightning import pytorch as pl  # noqa: PLC0415 (optional)

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model: Any = recipe.model
            self.automatic_optimization = False

        def configure_optimizers(self) -> Any:
            return list(optimizers(self.model).values())

        def training_step(self, batch: Any) -> None:
            both: Any = self.optimizers()
            (critic, generator), (real, noise) = both, batch
            fake = self.model.g(noise)
            critic.zero_grad()
            self.manual_backward(critic_loss(self.model, real, fake))
            critic.step()
            generator.zero_grad()
            self.manual_backward(generator_loss(self.model, fake))
            generator.step()

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        devices = [work.device.index or 0] if work.device.type == "cuda" else 1
        trainer = pl.Trainer(accelerator=work.device.type, devices=devices, max_epochs=1, barebones=True)
        trainer.fit(Module(), recipe.train_data)
    return {}


def dcgan(width: int = 32) -> nn.ModuleDict:
    def up(inputs: int, outputs: int, stride: int = 1, padding: int = 0) -> list[nn.Module]:
        return [nn.ConvTranspose2d(inputs, outputs, 4, stride, padding), nn.BatchNorm2d(outputs), nn.ReLU()]

    def down(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)]

    generator = [*up(NOISE, 4 * width), *up(4 * width, 2 * width, 2, 1), *up(2 * width, width, 2, 1)]
    critic = [*down(1, width), *down(width, 2 * width), *down(2 * width, 4 * width)]
    return nn.ModuleDict(
        {
            "g": nn.Sequential(*generator, nn.ConvTranspose2d(width, 1, 4, 2, 1), nn.Tanh()),
            "d": nn.Sequential(*critic, nn.Conv2d(4 * width, 1, 4)),
        }
    )


def perceptrons(width: int = 32) -> nn.ModuleDict:
    def layers(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))

    return nn.ModuleDict({"g": layers(NOISE, SIDE), "d": layers(SIDE, 1)})


def work(device: torch.device, steps: int, build: Callable[[], nn.Module], *shape: int) -> Work:
    def recipe() -> Recipe:
        batches = [(torch.randn(16, *shape).tanh(), torch.randn(16, NOISE, 1, 1)) for _ in range(16)]
        data = Stopwatch(batches, steps, device)
        return Recipe(model=build(), step=step, optimizer=optimizers, train_data=data)

    return Work(recipe, device)


def main(device: torch.device, rounds: int = 9, steps: int = 20) -> None:
    contenders: dict[str, Contender] = {"hand-written": hand_written, "hookloop": ours}
    if "Lightning" not in missing_peers():
        contenders["Lightning"] = lightning
    title = f"A DCGAN of width 32 on 32 by 32 pixels, batches of 16, Adam; {steps} steps"
    compare(title, work(device, steps, dcgan, 1, SIDE, SIDE), contenders, rounds)
    title = f"Two perceptrons of width 32, batches of 16, Adam; {10 * steps} steps"
    tiny = work(device, 10 * steps, perceptrons, SIDE)
    compare(title, tiny, contenders | {"hookloop, bare": ours_bare}, rounds)
