"""Swapping the global generators' state between training and the program that calls it."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._api.run import Run
from .._base import rng


class RngState:
    """This rank's RNG state in training, which is set aside while the caller's code runs."""

    def __init__(self, run: Run, before_ranks_differ: Callable[[], None]) -> None:
        self._run, self._before_ranks_differ = run, before_ranks_differ
        self._set_aside: dict[str, Any] | None = None
        """Training's state. It is None before the first start, and while training runs."""
        self._callers: dict[str, Any] | None = None
        self._has_paused = False
        self._shared = run.world_size > 1
        """Whether the other ranks still have the same state."""

    def resume(self) -> None:
        """Give the generators to training. At its first start it goes on from where the caller has got to."""
        run, self._callers = self._run, None
        if self._set_aside is not None:
            self._callers = rng.capture(run.device)
            rng.restore(self._set_aside, run.device)
        if self._shared:  # dropout has to differ between ranks
            self._before_ranks_differ()
            drawn = torch.randint(2**62, (), device="cpu").item()
            torch.manual_seed(rng.derive_seed(drawn, run.rank, run.global_train_step))
        self._set_aside, self._shared = None, False

    def suspend(self, *, done: bool = False) -> None:
        """Give the generators back to the caller, who gets neither its own past numbers nor training's next.

        A run that is done in one go leaves them as they are, as a hand-written loop would.
        """
        if self._set_aside is not None:
            return
        self._set_aside = rng.capture(self._run.device)
        if self._callers and (self._has_paused or not done):
            rng.restore(self._callers, self._run.device)
        elif not done:  # each generator is seeded from itself, so what the ranks shared stays shared
            step = self._run.global_train_step
            random.seed(rng.derive_seed(random.random(), step))
            np.random.seed(rng.derive_seed(np.random.rand(), step) % 2**32)
            torch.manual_seed(rng.derive_seed(torch.randint(2**62, (), device="cpu").item(), step))
        self._has_paused = True

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._set_aside or rng.capture(self._run.device), "shared_streams": self._shared}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_aside, self._shared = state["random"], state["shared_streams"]
