"""Casting the model.

The hooks that stay on it are plain functions without state, so it can still be copied and pickled.
"""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from hookloop import EngineError, local_shard, map_tensors

from ._mode import enter_float32, leave_float32
from ._residuals import Residuals


def cast_model(
    model: nn.Module, dtype: torch.dtype, keep: Sequence[str], residuals: Residuals | None
) -> None:
    kept_modules, kept_parameters = _select(model, keep)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.grad = None
            before = parameter.data
            # The optimizers hold the parameter itself, so only its contents may be replaced.
            _replace_data(parameter, before.to(torch.float32 if parameter in kept_parameters else dtype))
            if residuals is not None:
                residuals.restart(parameter, before)
    for module in model.modules():
        if module in kept_modules:
            module.register_forward_pre_hook(enter_float32, with_kwargs=True, prepend=True)
            module.register_forward_hook(leave_float32, always_call=True)
        elif dtype is torch.float64:  # no kernel takes double inputs beside single statistics
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point():
                    setattr(module, name, buffer.double())
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
            module.register_forward_pre_hook(_match_rnn_inputs, with_kwargs=True)


def _replace_data(parameter: nn.Parameter, data: torch.Tensor) -> None:
    if local_shard(parameter)[0] is parameter:
        parameter.data = data
    elif data.dtype != parameter.dtype:  # assigning `.data` would not reach the shard
        torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))


def _select(model: nn.Module, patterns: Sequence[str]) -> tuple[set[nn.Module], set[nn.Parameter]]:
    """The modules that the patterns name, with all that they hold, and the parameters that they name."""
    everything = [
        *model.named_modules(remove_duplicate=False),
        *model.named_parameters(remove_duplicate=False),
    ]
    parts = {name.replace("_orig_mod.", ""): part for name, part in everything}
    modules: set[nn.Module] = set()
    parameters: set[nn.Parameter] = set()
    for pattern in patterns:
        if not (matches := [part for name, part in parts.items() if fnmatchcase(name, pattern)]):
            nearest = [name for name in parts if name.endswith(f".{pattern}")]
            nearest += difflib.get_close_matches(pattern, parts, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else "names are those of model.named_modules()"
            raise EngineError(f"bf16: keep_modules pattern {pattern!r} matches nothing in the model; {hint}")
        for part in matches:
            if isinstance(part, nn.Module):
                modules.update(part.modules())
                parameters.update(part.parameters())
            else:
                parameters.add(part)
    return modules, parameters


def _match_rnn_inputs(rnn: nn.Module, args: Any, kwargs: Any) -> Any:
    """An RNN compares its input's dtype with its own before it calls anything that a mode could see."""
    dtype = next(rnn.parameters()).dtype
    return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
