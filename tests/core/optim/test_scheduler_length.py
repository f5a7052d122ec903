"""Schedulers that come from a loop which steps them once an epoch."""

import pytest
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, MultiStepLR, PolynomialLR, StepLR

from hookloop import EngineError
from kit import descent

SCHEDULERS = {
    "step": lambda optimizer, epoch: StepLR(optimizer, epoch, 0.7),
    "exponential": lambda optimizer, epoch: ExponentialLR(optimizer, 0.7 ** (1 / epoch)),
    "milestones": lambda optimizer, epoch: MultiStepLR(optimizer, [epoch, 2 * epoch]),
    "cosine": lambda optimizer, epoch: CosineAnnealingLR(optimizer, 2 * epoch),
    "polynomial": lambda optimizer, epoch: PolynomialLR(optimizer, 2 * epoch),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_in_epochs_is_refused_and_the_same_in_updates_trains(make):
    engine = descent([1] * 100, epochs=2, lr_scheduler=lambda optimizer: make(optimizer, 1))
    with pytest.raises(EngineError, match=r"sized in epochs, .* an epoch has 100\."):
        engine.train()
    assert engine.run.model.weight.item() == 0

    engine = descent([1] * 100, epochs=2, lr_scheduler=lambda optimizer: make(optimizer, 100))
    engine.train()
    assert engine.run.updates == 200
