"""Float32 weights for a model that arrives in 16 bits, where most updates would be rounded away."""

import torch
from torch import Tensor, nn

from hookloop import Run, local_shard

_NARROW = (torch.bfloat16, torch.float16)


def widen_weights(run: Run, *, frozen_too: bool) -> int:
    """Cast the trained 16-bit parameters to float32 in place, and return how many there were.

    Their optimizer state and their modules' buffers follow. Frozen parameters keep their dtype and their
    memory, unless there is no autocast to mix the two dtypes.
    """
    held = [p for optimizer in run.optimizers for group in optimizer.param_groups for p in group["params"]]
    chosen = {p for p in held if p.requires_grad and p.dtype in _NARROW}
    if not chosen:
        return 0
    if frozen_too:
        chosen.update(p for p in run.model.parameters() if p.dtype in _NARROW)
    for parameter in chosen:
        parameter.grad = None
        if local_shard(parameter)[0] is parameter:
            parameter.data = parameter.data.float()
        else:  # assigning `.data` would not reach the shard
            wide = nn.Parameter(parameter.data.float(), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, wide)
    for optimizer in run.optimizers:
        for parameter in chosen.intersection(optimizer.state):  # Adagrad has state before its first step
            state = optimizer.state[parameter]
            state.update({key: value.float() for key, value in state.items() if _is_narrow(value)})
    for module in run.model.modules():
        if not chosen.isdisjoint(module.parameters(recurse=False)):
            for name, buffer in module.named_buffers(recurse=False):
                if _is_narrow(buffer):
                    setattr(module, name, buffer.float())
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
    return len(chosen)


def has_narrow_weights(model: nn.Module) -> bool:
    return any(map(_is_narrow, model.parameters()))


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _NARROW
