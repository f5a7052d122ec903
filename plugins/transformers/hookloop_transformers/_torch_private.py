"""The private parts of torch that this package uses."""

import torch


def innermost_function_mode() -> object:
    """The `TorchFunctionMode` that was entered last, or None."""
    return torch.overrides._get_current_function_mode()


def is_under_no_grad() -> bool:
    """Whether gradients are off for good, and not just for the first pass of a reentrant checkpoint."""
    if torch.is_grad_enabled():
        return False
    return torch.is_inference_mode_enabled() or torch._C._is_fwd_grad_enabled()
