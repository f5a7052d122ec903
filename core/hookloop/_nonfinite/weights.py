"""Keeping non-finite weights out of checkpoints, and from passing as a finished run."""

from __future__ import annotations

import logging
import math

import torch
from torch import Tensor, nn

from .._api.run import Run
from .._base.containers import listing
from .._base.errors import EngineError
from .._base.numbers import read
from .._optim.gradients import parameters_of

log = logging.getLogger("hookloop")


class WeightCheck:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._meant = self._nonfinite().keys()  # such as a CRF's forbidden transitions

    def passes(self) -> bool:
        """Raises where it would be False, unless the recipe ignores non-finite values."""
        run = self._run
        names = [name for each, name in self._nonfinite().items() if each not in self._meant]
        if not (names := list(dict.fromkeys(name for each in run._ranks.gather(names) for name in each))):
            return True
        problem = f"the weights {listing(names, most=5)} are not finite after step {run.global_train_step}"
        if run.recipe.on_nonfinite != "ignore":
            raise EngineError(f"{problem}, and are not kept. Lower the learning rate, or clip the gradients")
        log.warning("%s, so no checkpoint is saved", problem)
        return False

    def _nonfinite(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = dict.fromkeys(parameters_of(self._run.optimizers), "(outside the model)")
        names |= {each: name for name, each in self._run.model.named_parameters()}
        dense = [p for p in names if not nn.parameter.is_lazy(p) and p.layout == torch.strided]
        dense = [p for p in dense if (p.is_complex() or p.is_floating_point()) and p.itemsize > 1]
        sums = read([self._own(each).sum().abs() for each in dense])  # quick, but a sum may overflow
        suspects = [each for each, total in zip(dense, sums, strict=True) if not math.isfinite(total)]
        return {each: names[each] for each in suspects if not self._own(each).isfinite().all()}

    def _own(self, parameter: Tensor) -> Tensor:
        if not self._run._ranks.sharding:
            return parameter.detach()
        from .._base.shards import local_shard

        return local_shard(parameter.detach())[0]
