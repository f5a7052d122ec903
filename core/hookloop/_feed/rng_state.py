"""This rank's RNG state, which is the process's own while it trains and is set aside while it does not."""

from __future__ import annotations

from typing import Any

import torch

from .._api.run import Run
from .._base import rng


class RngState:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._set_aside: dict[str, Any] | None = None
        self._shared = run.world_size > 1  # whether the other ranks have the same

    def resume(self) -> None:
        run = self._run
        if self._set_aside is not None:
            rng.restore(self._set_aside, run.device)
        if self._shared:  # dropout has to differ between ranks
            drawn = torch.randint(2**62, (), device="cpu").item()
            torch.manual_seed(rng.derive_seed(drawn, run.rank, run.global_train_step))
        self._set_aside, self._shared = None, False

    def suspend(self) -> None:
        self._set_aside = rng.capture(self._run.device)

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._set_aside or rng.capture(self._run.device), "shared_streams": self._shared}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_aside, self._shared = state["random"], state["shared_streams"]
