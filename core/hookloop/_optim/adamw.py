"""AdamW with the usual parameter groups."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import AdamW

from .._base.device import has_fused_adamw
from .._base.errors import EngineError


def adamw(lr: float, weight_decay: float = 0.01, **options: Any) -> Callable[[nn.Module], AdamW]:
    """An `optimizer` for a recipe: AdamW, fused where torch can, with no decay on biases and norms.

    The `options` go to `torch.optim.AdamW`. Frozen parameters are included, so they train once thawed.
    """

    def build(model: nn.Module) -> AdamW:
        decayed: list[nn.Parameter] = []
        spared: list[nn.Parameter] = []
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point() or parameter.is_complex():  # not quantized
                (spared if _is_bias_or_norm(model, name, parameter) else decayed).append(parameter)
        if not decayed and not spared:
            raise EngineError("adamw: the model has no parameters to train")
        fused = options.keys().isdisjoint({"fused", "foreach", "differentiable"}) and all(
            parameter.is_floating_point() and has_fused_adamw(parameter.device)
            for parameter in decayed + spared
        )
        groups: list[dict[str, Any]] = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
        groups = [group for group in groups if group["params"]]
        return AdamW(groups, lr, weight_decay=weight_decay, **{"fused": fused or None, **options})

    return build


def _is_bias_or_norm(model: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    """Most are vectors. The names catch the others, such as the gain of a LayerNorm over several axes."""
    path, _, own = name.rpartition(".")
    is_norm = type(model.get_submodule(path)).__name__.endswith("Norm")
    return is_norm or "bias" in own.split("_") or (not is_lazy(parameter) and parameter.ndim < 2)
