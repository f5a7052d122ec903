"""What a person writes in plain torch, whichever trainer then runs it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hookloop import Recipe

from ._work import Work


class Plain:
    """The recipe's parts without hookloop.

    A step that returns a bare loss is neither read nor checked. One that returns means has them
    summed on the device, and read once an epoch.
    """

    def __init__(self, work: Work, recipe: Recipe, *, tuned: bool = False) -> None:
        self.work, self.recipe, self._tuned = work, recipe, tuned
        self.model = recipe.model.to(work.device)
        self.parameters = list(self.model.parameters())
        make: Any = recipe.optimizer or (lambda _: torch.optim.AdamW(self.parameters, fused=tuned or None))
        self.optimizer: Optimizer = make(self.model)
        self.train_data: Any = recipe.train_data
        self.eval_data: Any = recipe.eval_data
        self.epochs = recipe.epochs or 1
        self._peak = self.optimizer.param_groups[0]["lr"]
        self.start_epoch(1)

    def start_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._totals: dict[str, Any] = defaultdict(int)
        self._counts: dict[str, Any] = defaultdict(int)
        if hasattr(self.train_data, "set_epoch"):
            self.train_data.set_epoch(epoch)

    def move(self, batch: Any) -> Any:
        device = self.work.device
        if device.type == "cpu":
            return batch
        if isinstance(batch, dict):
            return {
                key: part.to(device, non_blocking=True)
                if isinstance(part, Tensor) and key != "seq_idx"
                else part
                for key, part in batch.items()
            }
        return [part.to(device, non_blocking=True) for part in batch]

    def loss(self, batch: Any) -> Tensor:
        """Of a training batch, whose learning rate it also sets."""
        if self.recipe.schedule:
            done = self._epoch - 1 + int(batch["seq_idx"].min()) / batch["num_seqs"]
            rate = self.recipe.schedule(learning_rate=self._peak, epoch_continuous=done)
            self.optimizer.param_groups[0]["lr"] = rate
        result = self.recipe.step(self.model, batch)
        if isinstance(result, Tensor):
            return result
        self._add("train", result)
        loss: Tensor = result["loss"].total / result["loss"].count
        return loss

    def score(self, batch: Any) -> None:
        self._add("dev", self.recipe.step(self.model, batch))

    def evaluate(self, batches: Iterable[Any]) -> None:
        self.model.eval()
        with torch.no_grad():
            for batch in batches:
                self.score(self.move(batch))
        self.model.train()

    def _add(self, prefix: str, means: dict[str, Any]) -> None:
        for key, mean in means.items():
            self._totals[f"{prefix}/{key}"] += (
                mean.total.detach() if isinstance(mean.total, Tensor) else mean.total
            )
            self._counts[f"{prefix}/{key}"] += mean.count

    def metrics(self) -> dict[str, float]:
        return {key: float(total / self._counts[key]) for key, total in self._totals.items()}

    def disturb(self) -> None:
        """Noise and clipping by value, which come before the clipping that each trainer has built in."""
        if deviation := self.work.noise:
            edge = math.erf(math.sqrt(2))
            for gradient in [p.grad for p in self.parameters if p.grad is not None]:
                noise = torch.empty_like(gradient)
                if self._tuned:
                    gradient.add_(noise.uniform_(-edge, edge).erfinv_(), alpha=deviation * math.sqrt(2))
                else:
                    gradient.add_(nn.init.trunc_normal_(noise, 0, deviation, -2 * deviation, 2 * deviation))
        if self.work.value:
            nn.utils.clip_grad_value_(self.parameters, self.work.value)

    def update(self, batch: Any) -> None:
        self.optimizer.zero_grad()
        self.loss(self.move(batch)).backward()
        self.disturb()
        if self.work.norm:
            nn.utils.clip_grad_norm_(self.parameters, self.work.norm)
        self.optimizer.step()
