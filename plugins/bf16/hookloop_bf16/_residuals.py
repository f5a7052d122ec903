"""Residuals: for each trained weight, the part of its float32 value that 16 bits cannot hold."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hookloop import local_shard

from ._optimizers import parameters
from ._rounding import NARROW, remainder, residual_dtype
from ._segments import cut


class Residuals:
    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._trained = {parameter for parameter in parameters(optimizers) if parameter.requires_grad}
        self._residuals: dict[Tensor, Tensor] = {}
        for module in model.modules():
            takes_hooks = not isinstance(module, torch.jit.ScriptModule)
            if takes_hooks and next(module.parameters(recurse=False), None) is not None:
                module.register_load_state_dict_pre_hook(_OnLoad(self))

    def __getitem__(self, parameter: Tensor) -> Tensor:
        if (residual := self._residuals.get(parameter)) is None:
            residual = torch.zeros_like(parameter, dtype=residual_dtype(parameter))
            self._residuals[parameter] = residual
        return residual

    def restart(self, parameter: Tensor, exact: Tensor) -> None:
        """Replace the residual of a parameter that has just been set to `exact`, rounded."""
        self._residuals.pop(parameter, None)
        if parameter not in self._trained or parameter.dtype not in NARROW or nn.parameter.is_lazy(parameter):
            return
        if exact.shape == parameter.shape and exact.dtype != parameter.dtype and not exact.is_meta:
            residual, exact = local_shard(self[parameter])[0], local_shard(exact.detach())[0]
            for index in cut(residual.shape, 1 << 20):
                part = exact[index].to(parameter.device)
                residual[index] = remainder(part, part.to(parameter.dtype))

    def state_dict(self) -> dict[int, Tensor]:
        """The residuals, by their parameters' positions in the optimizers."""
        numbered = enumerate(parameters(self._optimizers))
        return {number: self._residuals[each] for number, each in numbered if each in self._residuals}

    def load_state_dict(self, state: Mapping[int, Tensor]) -> None:
        self._residuals.clear()
        for number, parameter in enumerate(parameters(self._optimizers)):
            if number in state and state[number].shape == parameter.shape and parameter.dtype in NARROW:
                self[parameter].copy_(state[number])


class _OnLoad:
    """Restarts a module's residuals when other weights are loaded into it."""

    def __init__(self, residuals: Residuals | None = None) -> None:
        self._residuals = residuals and weakref.ref(residuals)  # the model may outlive its engine

    def __reduce__(self) -> tuple[Any, ...]:
        return _OnLoad, ()  # a copy of the model has no residuals

    def __call__(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
        if self._residuals and (residuals := self._residuals()):
            for name, parameter in module.named_parameters(recurse=False):
                if isinstance(loaded := state.get(prefix + name), Tensor):
                    residuals.restart(parameter, loaded)
