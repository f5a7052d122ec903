"""The parameters that are trained, and arithmetic on all their gradients."""

from __future__ import annotations

import logging
import math
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._api.run import Run
from .._base.containers import listing
from .._base.numbers import Number, read

log = logging.getLogger("hookloop")

_FULL = {torch.float32, torch.float64, torch.complex64, torch.complex128}
_CHUNK = 1 << 18
_DTYPE = attrgetter("dtype")


def parameters_of(optimizers: list[Optimizer]) -> list[nn.Parameter]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


class Gradients:
    """The gradients of the trained parameters. It follows a model and optimizers that change in mid-run."""

    def __init__(self, run: Run) -> None:
        self._model, self._optimizers, self._names = run.model, run.optimizers, run.optimizer_names
        self._owned: list[nn.Parameter] = []
        self._known: set[nn.Parameter] | None = None
        self._cleared_here: list[nn.Parameter] = []
        self._self_clearing: list[Optimizer] = []
        self._without_gradient: dict[str | None, int] = {}
        self._selections: dict[str | None, list[nn.Parameter]] = {}
        self._selected: str | None = None
        self.trained: list[nn.Parameter] = []
        """The parameters of the optimizer whose turn it is, or else of all optimizers."""
        self.scans = 0
        """How often the model has been walked for a sign of change."""

    def clear(self) -> None:
        """Set every gradient to None, and select all optimizers again."""
        # A parameter that the model has lost shows by getting no gradient.
        without = [parameter.grad is None for parameter in self._cleared_here].count(True)
        selected, self._selected = self._selected, None
        self.trained = self._selections.get(None, [])
        if without != self._without_gradient.get(selected):
            self._without_gradient[selected] = without
            self.scan()
        else:
            self.refresh()
        for parameter in self._cleared_here:
            parameter.grad = None
        for optimizer in self._self_clearing:
            optimizer.zero_grad()

    def select(self, name: str) -> None:
        """Until the next `clear`, only the parameters of the optimizer of this name count."""
        self._selected, self.trained = name, self.of_turn(name)

    def of_turn(self, name: str | None) -> list[nn.Parameter]:
        """The parameters of the optimizer of this name, or with None of all optimizers."""
        if name is not None and name not in self._selections:
            own = set(parameters_of([self._optimizers[self._names.index(name)]]))
            self._selections[name] = [parameter for parameter in self._selections[None] if parameter in own]
        return self._selections[name]

    @property
    def optimizers(self) -> list[Optimizer]:
        """The selected optimizer, or else all of them."""
        name = self._selected
        return self._optimizers if name is None else [self._optimizers[self._names.index(name)]]

    def drop_other_optimizers(self) -> None:
        """Free the gradients that a turn's backward pass has left on the other optimizers' parameters."""
        if self._selected is not None:
            for parameter in parameters_of(
                [each for each in self._optimizers if each not in self.optimizers]
            ):
                parameter.grad = None

    def refresh(self) -> None:
        """Notice parameters that an optimizer has gained or lost, as when a layer is unfrozen."""
        owned = parameters_of(self._optimizers)
        if len(owned) != len(self._owned) or not all(map(is_, owned, self._owned)):
            self.scan()

    def scan(self) -> None:
        """Walk the model and the optimizers for their present parameters."""
        self.scans += 1
        self._owned = parameters_of(self._optimizers)
        owned, names = set(self._owned), {p: name for name, p in self._model.named_parameters()}
        # In the model's order, so that the norm rounds as that of `model.parameters()` does.
        every = list(dict.fromkeys([*names, *self._owned]))
        self.trained = [parameter for parameter in every if parameter in owned]
        self._selections = {None: self.trained}
        if self._selected is not None:
            self.select(self._selected)
        # Some optimizers keep more than `.grad`, as Opacus's does. Torch's own `zero_grad` is only slower.
        self._self_clearing = [
            each
            for each in self._optimizers
            if getattr(each.zero_grad, "__func__", None) is not Optimizer.zero_grad
        ]
        theirs = set(parameters_of(self._self_clearing))
        self._cleared_here = [parameter for parameter in every if parameter not in theirs]
        known, self._known = self._known, set(every)
        new = [] if known is None else [p for p in names if p.requires_grad and p not in known]
        if untrained := [names[parameter] for parameter in new if parameter not in owned]:
            log.warning(
                "the model has new parameters that no optimizer holds, so they are not trained: %s. "
                "Put them into a group of run.optimizers, or set requires_grad to False",
                listing(untrained, most=5),
            )

    def present(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.trained if parameter.grad is not None]

    def _values(self) -> list[Tensor]:
        """Dense tensors that share memory with the gradients."""
        values = []
        for parameter in self.trained:
            if (grad := parameter.grad) is None:
                continue
            if grad.is_sparse:  # repeated rows have to be added up before they are measured
                parameter.grad = grad = grad.coalesce()
                grad = grad.values()
            values.append(grad)
        return values

    def _measured(self) -> list[Tensor]:
        """The tensors that this rank adds to the norm."""
        return self._values()

    def divide(self, divisor: Number) -> None:
        if (isinstance(divisor, Tensor) or divisor != 1) and (values := self._values()):
            torch._foreach_div_(values, divisor)

    def norm(self) -> Number:
        """The global L2 norm. In float32 it equals `clip_grad_norm_`'s bit for bit."""
        if not (values := self._measured()):
            return 0.0
        norms: Any
        if _FULL.issuperset(map(_DTYPE, values)):
            norms = torch._foreach_norm(values)
        else:
            low = [chunk for value in values if value.dtype not in _FULL for chunk in _chunks(value)]
            full = [value for value in values if value.dtype in _FULL]
            norms = [
                *torch._foreach_norm(low, 2, torch.float32),
                *(torch._foreach_norm(full) if full else ()),
            ]
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return norm

    def norm_if_sharded(self) -> Number | None:
        """The norm if it has to be measured as soon as the gradients change, and None if it can wait.

        Sharded ranks measure it together, and a plugin may ask for it on one of them alone.
        """
        return None

    def huge_norm(self) -> float:
        """The norm when its squares overflow. Infinite only if a gradient itself is not finite."""
        values = [value for value in self._measured() if value.numel()]
        peaks = read([value.abs().max() for value in values])
        if not all(map(math.isfinite, peaks)):
            return math.inf
        norms = read(
            [(value.float() / max(peak, 1)).norm() for value, peak in zip(values, peaks, strict=True)]
        )
        return math.hypot(*(norm * max(peak, 1) for norm, peak in zip(norms, peaks, strict=True)))


def _chunks(value: Tensor) -> tuple[Tensor, ...]:
    """A 16-bit tensor in chunks, since the CPU measures each through a float32 copy."""
    return value.reshape(-1).split(_CHUNK) if value.is_cpu and value.numel() > _CHUNK else (value,)
