"""What training can change about a model and its optimizers, besides their values."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .torch_private import persistent_buffers


class Layout(NamedTuple):
    """A model's modules and tensors by name, and its optimizers' groups."""

    modules: dict[str, str]
    """The name of each module's class."""
    modes: dict[str, bool]
    tensors: dict[str, dict[str, Any]]
    requires_grad: dict[str, bool]
    groups: list[list[list[str | int]]]
    """For each optimizer and group, the parameters' names, or their places in `outside`."""
    outside: list[Tensor]
    """What optimizers hold, or have held, that is not the model's: a loss's temperature, say."""

    @classmethod
    def of(cls, model: nn.Module, optimizers: list[Optimizer], outside: list[Tensor]) -> Layout:
        modules = dict(model.named_modules(remove_duplicate=False))
        names: dict[Tensor, Any] = {parameter: name for name, parameter in model.named_parameters()}
        tensors = {
            name: _entry("parameter", parameter) | {"tied_to": names[parameter]}
            for name, parameter in model.named_parameters(remove_duplicate=False)
        }
        for path, module in modules.items():
            for name, buffer in persistent_buffers(module).items():
                tensors[f"{path}.{name}".lstrip(".")] = _entry("buffer", buffer)
        held = [[group["params"] for group in optimizer.param_groups] for optimizer in optimizers]
        others = (p for groups in held for group in groups for p in group if p not in names)
        outside = list(dict.fromkeys([*outside, *others]))
        places = {parameter: place for place, parameter in enumerate(outside)} | names
        return cls(
            {path: (getattr(m, "cls_to_become", None) or type(m)).__name__ for path, m in modules.items()},
            {path: module.training for path, module in modules.items()},
            tensors,
            {name: parameter.requires_grad for parameter, name in names.items()},
            [[[places[parameter] for parameter in group] for group in groups] for groups in held],
            outside,
        )


def _entry(kind: str, tensor: Tensor | None) -> dict[str, Any]:
    if tensor is None or nn.parameter.is_lazy(tensor):
        return {"kind": kind, "shape": None if tensor is None else "lazy"}
    return {"kind": kind, "shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
