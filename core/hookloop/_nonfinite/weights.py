"""Checking that the weights are finite, before each save and at the end of a run."""

from __future__ import annotations

import logging
import math

import torch
from torch import Tensor, nn

from .._api.run import Run
from .._base.containers import listing
from .._base.errors import EngineError
from .._base.numbers import read
from .._base.ranks import Ranks
from .._base.shards import is_sharded, local_shard
from .._base.torch_private import is_wrapper
from .._optim.gradients import parameters_of

log = logging.getLogger("hookloop")


def can_be_checked(parameter: Tensor) -> bool:
    """Whether it is dense and has floating-point values. Quantized weights only claim to have them."""
    if nn.parameter.is_lazy(parameter) or parameter.layout != torch.strided:
        return False
    if is_wrapper(parameter) and not parameter.requires_grad and not is_sharded(parameter):
        return False
    return (parameter.is_complex() or parameter.is_floating_point()) and parameter.itemsize > 1


class WeightCheck:
    """Finds weights that training has made non-finite."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run, self._ranks = run, ranks
        self._nonfinite_at_start: set[Tensor] | None = None
        """The weights that were not finite from the start, such as a CRF's forbidden transitions."""

    def start(self) -> None:
        if self._nonfinite_at_start is None:
            self._nonfinite_at_start = set(self._nonfinite())

    def passes(self) -> bool:
        """Whether the weights are finite. Raises if not, unless the recipe ignores non-finite values."""
        if self._nonfinite_at_start is None:  # nothing has been trained
            return True
        run = self._run
        names = [name for each, name in self._nonfinite().items() if each not in self._nonfinite_at_start]
        if not (names := list(dict.fromkeys(name for each in self._ranks.gather(names) for name in each))):
            return True
        problem = f"the weights {listing(names, most=5)} are not finite after step {run.global_train_step}"
        if run.recipe.on_nonfinite != "ignore":
            raise EngineError(f"{problem}, and are not kept. Lower the learning rate, or clip the gradients")
        log.warning("%s, so no checkpoint is saved", problem)
        return False

    def _nonfinite(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = dict.fromkeys(parameters_of(self._run.optimizers), "(outside the model)")
        names |= {each: name for name, each in self._run.model.named_parameters()}
        own = {each: local_shard(each.detach())[0] for each in names if can_be_checked(each)}
        sums = read([each.sum().abs() for each in own.values()])  # quick, but a sum may overflow
        suspects = [each for each, total in zip(own, sums, strict=True) if not math.isfinite(total)]
        return {each: names[each] for each in suspects if not own[each].isfinite().all()}
