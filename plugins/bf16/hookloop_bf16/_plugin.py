"""The plugin `bf16`: its options and hooks."""

import logging
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch.optim import Optimizer

from hookloop import Run, Step, hookimpl

from . import _optimizers
from ._accumulation import LONG_WINDOW, Carries
from ._inputs import Inputs
from ._mode import Precision
from ._model import cast_model
from ._residuals import Residuals
from ._rounding import NARROW
from ._update import compensated_step

log = logging.getLogger("hookloop.bf16")

_DTYPES = {
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "half"], "float16"),
    **dict.fromkeys(["float32", "fp32", "float"], "float32"),
    **dict.fromkeys(["float64", "fp64", "double"], "float64"),
}


@dataclass(kw_only=True, eq=False)
class Bf16:
    """Holds parameters, gradients and optimizer state in bfloat16, and keeps small updates all the same."""

    name: ClassVar[str] = "bf16"
    trains_in_16_bits: ClassVar[bool] = True
    """Tells the engine not to refuse trained parameters in 16 bits."""

    dtype: str | torch.dtype = field(
        default="bfloat16",
        metadata={"help": "of parameters and floating inputs: bfloat16, float16, float32 or float64"},
    )
    update: Literal["compensated", "nearest"] = field(
        default="compensated",
        metadata={"help": "compensated keeps what rounding takes from each weight; nearest loses it"},
    )
    keep_inputs: Sequence[str] = field(
        default=(), metadata={"help": "batch keys, or positions in a tuple, that are not cast"}
    )
    keep_modules: Sequence[str] = field(
        default=(), metadata={"help": "modules or parameters that stay float32, as patterns like *.norm"}
    )
    set_default_dtype: bool = field(
        default=True, metadata={"help": "make the dtype torch's default while the recipe's code runs"}
    )

    def __post_init__(self) -> None:
        if (dtype := _DTYPES.get(str(self.dtype).lower().removeprefix("torch."))) is None:
            raise ValueError(f"bf16: dtype must be bfloat16, float16, float32 or float64, not {self.dtype!r}")
        self.dtype = dtype
        if self.update not in ("compensated", "nearest"):
            raise ValueError(f"bf16: update must be 'compensated' or 'nearest', not {self.update!r}")
        self.keep_inputs = _names("keep_inputs", self.keep_inputs)
        self.keep_modules = _names("keep_modules", self.keep_modules)
        if not isinstance(self.set_default_dtype, bool):
            raise TypeError(f"bf16: set_default_dtype must be true or false, not {self.set_default_dtype!r}")
        self._residuals: Residuals | None = None

    @hookimpl
    def setup(self, run: Run) -> None:
        dtype: torch.dtype = getattr(torch, str(self.dtype))
        compensates = self.update == "compensated" and dtype in NARROW
        for optimizer in run.optimizers:
            if compensates:
                _optimizers.check(optimizer, quiet=run.rank > 0)
            elif dtype in NARROW:
                _optimizers.check_nearest(optimizer, run.device)
        if not compensates:
            run.decline(self.optimizer_step)
        self._residuals = Residuals(run.model, run.optimizers) if compensates else None
        cast_model(run.model, dtype, self.keep_modules, self._residuals)
        for optimizer in run.optimizers:
            _optimizers.manage_state(optimizer, compensates)
        self._inputs = Inputs(dtype, self.keep_inputs, quiet=run.rank > 0)
        self._precision = Precision(dtype, self.set_default_dtype)
        self._carries = Carries()
        if run.rank == 0:
            log.info("bf16: %s parameters%s", self.dtype, ", compensated updates" if compensates else "")

    @hookimpl
    def pre_step(self, step: Step) -> None:
        step.batch = self._inputs.cast(step.batch)

    @hookimpl
    def run_ctx(self) -> AbstractContextManager[object]:
        return self._precision.applied()

    @hookimpl(wrapper=True)
    def backward(self, run: Run) -> Generator[None, object, object]:
        long = run.recipe.accumulate > LONG_WINDOW  # it may depend on the epoch
        summing = self._carries.summing(_optimizers.parameters(run.optimizers)) if long else nullcontext()
        with self._precision.applied(), summing:  # activation checkpointing runs the model again here
            return (yield)

    @hookimpl
    def optimizer_step(self, run: Run, optimizer: Optimizer) -> None:
        assert self._residuals is not None
        self._carries.clear()
        compensated_step(optimizer, self._residuals, run.generator(f"bf16 {run.optimizers.index(optimizer)}"))

    @hookimpl
    def report(self) -> None:
        self._carries.clear()

    def state_dict(self) -> dict[str, Any]:
        if self._residuals is None:
            return {}
        return {"dtype": self.dtype, "residuals": self._residuals.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A residual means nothing beside a weight of another dtype.
        if self._residuals is not None and state.get("dtype") == self.dtype:
            self._residuals.load_state_dict(state["residuals"])


def _names(option: str, given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence | set | frozenset) or any(
        type(name) not in (str, int) for name in names
    ):
        raise TypeError(f"bf16: {option} must be a list of names, not {given!r}")
    return tuple(map(str, names))
