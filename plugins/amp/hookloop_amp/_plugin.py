"""The plugin `amp`: its options and hooks."""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from hookloop import EngineError, Event, Run, Stage, Step, hookimpl

from ._attention import has_fast_path, without_fast_path
from ._dtype import choose, dtype_name, slow_on_this_cpu
from ._layer_norm import layer_norm_in_float32
from ._master_weights import has_narrow_weights, widen_weights
from ._recurrent import WithoutAutocast, unsafe_layers
from ._scale import LossScale
from ._tf32 import allowing_tf32

log = logging.getLogger("hookloop.amp")


@dataclass(kw_only=True, eq=False)
class Amp:
    """Mixed precision: float32 weights, autocast in training and evaluation, and loss scaling for float16."""

    name: ClassVar[str] = "amp"

    dtype: str | torch.dtype = field(
        default="auto",
        metadata={
            "help": "bfloat16, float16, or float32 for a scaler alone; "
            "auto is bfloat16, or float16 on a GPU that lacks it"
        },
    )
    scaler: bool | Literal["auto"] = field(
        default="auto", metadata={"help": "whether to scale the loss; auto does for float16"}
    )
    init_scale: float = field(default=65536.0, metadata={"help": "the loss scale of a new run"})
    growth_interval: int = field(
        default=2000, metadata={"help": "updates in a row without an overflow before the scale grows"}
    )
    growth_factor: float = field(default=2.0, metadata={"help": "what the scale grows by"})
    backoff_factor: float = field(default=0.5, metadata={"help": "what an overflow multiplies the scale by"})
    tf32: bool = field(
        default=False,
        metadata={"help": "let float32 matrix products use TensorFloat-32 on a GPU that has it"},
    )

    def __post_init__(self) -> None:
        self.dtype = dtype_name(self.dtype)
        if not isinstance(self.scaler, bool) and self.scaler != "auto":
            raise ValueError(f"amp: scaler must be true, false or 'auto', not {self.scaler!r}")
        if not isinstance(self.tf32, bool):
            raise TypeError(f"amp: tf32 must be true or false, not {self.tf32!r}")
        float32 = torch.finfo(torch.float32)
        _require_between("init_scale", self.init_scale, float32.tiny, float32.max)
        _require_between("growth_factor", self.growth_factor, 1, math.inf)
        _require_between("backoff_factor", self.backoff_factor, 0, 1)
        _require_between("growth_interval", self.growth_interval, 0, 2**31)
        if self.growth_interval % 1:
            raise ValueError(f"amp: growth_interval must be a whole number, not {self.growth_interval!r}")
        self._scales = False

    @hookimpl
    def setup(self, run: Run) -> None:
        self._dtype = choose(dtype_name(self.dtype), run.device)
        self._scales = self._dtype is torch.float16 if self.scaler == "auto" else self.scaler
        self._warned = run.rank > 0
        # The plugin bf16 keeps the weights in 16 bits on purpose, and compensates for the rounding.
        if widens := "bf16.dtype" not in run.settings:
            self._widen(run)
        if not (widens and has_narrow_weights(run.model)):
            run.decline(self.widen_at_start)
            run.decline(self.widen_thawed)
        self._contexts: list[Callable[[], AbstractContextManager[None]]] = []
        if recurrent := unsafe_layers(run.model, run.device, self._dtype):
            self._contexts.append(WithoutAutocast(recurrent, run.device).installed)
        if self._dtype is not torch.float32 and has_fast_path(run.model, run.device):
            self._contexts.append(without_fast_path)
        if self._dtype is not torch.float32 and run.device.type == "cpu":
            self._contexts.append(layer_norm_in_float32)
        if self.tf32:
            self._contexts.append(allowing_tf32)
        if self._scales:
            self._scale = LossScale(
                run.device, self.init_scale, self.growth_interval, self.growth_factor, self.backoff_factor
            )
        else:
            run.decline(self.backward)
            run.decline(self.report)
        if self._dtype is torch.float32 and not self._contexts:
            run.decline(self.run_ctx)
        if not self._contexts:
            run.decline(self.around_backward)
        if run.rank == 0:
            self._announce(run.device)

    def _widen(self, run: Run) -> None:
        widened = widen_weights(run, frozen_too=self._dtype is torch.float32)
        if widened and run.rank == 0:
            log.info("amp: %d trained parameters were in 16 bits, and are now float32", widened)

    # Other plugins may thaw frozen 16-bit weights in these two hooks.

    @hookimpl(specname="pre_train", wrapper=True)
    def widen_at_start(self, run: Run) -> Generator[None, object, object]:
        result = yield
        self._widen(run)
        return result

    @hookimpl(specname="report", wrapper=True)
    def widen_thawed(self, run: Run) -> Generator[None, object, object]:
        result = yield
        self._widen(run)
        return result

    def _announce(self, device: torch.device) -> None:
        name = dtype_name(self._dtype)
        casting = "float32 without autocast" if name == "float32" else f"{name} autocast on {device.type}"
        casting += ", TF32 allowed" * self.tf32
        if self._scales:
            log.info("amp: %s, with a loss scaler", casting)
        else:
            reason = " (bfloat16 needs none)" if name == "bfloat16" else ""
            log.info("amp: %s, no loss scaler%s", casting, reason)
        if device.type == "cpu" and slow_on_this_cpu(self._dtype):
            log.warning("amp: this CPU has no native %s, so training will be slower than in float32", name)

    @hookimpl
    def run_ctx(self, run: Run) -> AbstractContextManager[object]:
        if self._dtype is torch.float32:
            return self._entered()
        autocast = torch.autocast(run.device.type, self._dtype)
        return self._entered(autocast) if self._contexts else autocast

    @contextmanager
    def _entered(self, *more: AbstractContextManager[object]) -> Iterator[None]:
        with ExitStack() as stack:
            for context in (*[make() for make in self._contexts], *more):
                stack.enter_context(context)
            yield

    @hookimpl(specname="backward", wrapper=True)
    def around_backward(self) -> Generator[None, object, object]:
        # Activation checkpointing runs the model again here, under the forward pass's autocast.
        with self._entered():
            return (yield)

    @hookimpl
    def backward(self, loss: Tensor) -> None:
        torch.autograd.backward(loss * self._scale.value)

    @hookimpl
    def grad_transforms(self, run: Run) -> list[tuple[Stage, Callable[[Step, list[nn.Parameter]], None]]]:
        if not self._scales:
            return []
        # Checked here, not in `setup`, because another plugin's `setup` may cast the model.
        trained = {p for each in run.optimizers for group in each.param_groups for p in group["params"]}
        for name, parameter in run.model.named_parameters():
            if parameter.dtype is torch.float16 and parameter.requires_grad and parameter in trained:
                raise EngineError(
                    f"amp cannot scale the loss for float16 parameters such as {name!r}: unscaled, their "
                    "gradients would underflow again; use float32 or bfloat16 ones, or set amp.scaler=false"
                )
        return [(Stage.UNSCALE, partial(self._unscale, run))]

    def _unscale(self, run: Run, step: Step, parameters: list[nn.Parameter]) -> None:
        overflow = self._scale.unscale(parameters, run)
        step.skip("gradient overflow", when=overflow)
        step.log("loss_scale", self._scale.value)

    @hookimpl
    def report(self, event: Event) -> None:
        # The scale falls only at a skip, and deciding that has read the metrics already.
        if not event.skipped or self._warned:
            return
        if any(value < 1 for key, value in event.metrics.items() if key.rpartition("/")[2] == "loss_scale"):
            self._warned = True
            log.warning(
                "amp: the loss scale has fallen below 1, so small gradients may vanish; "
                "look for batches with a non-finite loss, or use bfloat16"
            )

    def state_dict(self) -> dict[str, Any]:
        return self._scale.state_dict() if self._scales else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._scales and state:
            self._scale.load_state_dict(state)


def _require_between(option: str, value: float, low: float, high: float) -> None:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"amp: {option} must be a number, not {value!r}")
    if not low < value < high:
        raise ValueError(f"amp: {option} must be above {low:g} and below {high:g}, not {value!r}")
