"""`nn.LSTM` under CPU autocast.

Torch picks oneDNN's kernel by the dtype of the input. Autocast then lowers that dtype,
also to one for which oneDNN has no kernel on this CPU.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn


def crashing_lstms(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[nn.LSTM]:
    if device.type != "cpu" or dtype is torch.float32:
        return []
    lstms = [module for module in model.modules() if isinstance(module, nn.LSTM)]
    return lstms if lstms and _crashes(dtype) else []


def _crashes(dtype: torch.dtype) -> bool:
    """Try it: what oneDNN supports differs between CPUs and between versions of torch."""
    # Built on the meta device, because initializing weights would draw from the global generator.
    lstm = nn.LSTM(2, 2, device="meta", dtype=torch.float32).to_empty(device="cpu")
    for parameter in lstm.parameters():
        nn.init.zeros_(parameter)
    try:
        with torch.enable_grad(), torch.autocast("cpu", dtype):
            lstm(torch.zeros(2, 1, 2, dtype=torch.float32, device="cpu"))[0].sum().backward()
    except RuntimeError:
        return True
    return False


@contextmanager
def without_onednn(lstms: list[nn.LSTM]) -> Iterator[None]:
    """Switch oneDNN off while one of these modules runs; the layers around them keep it.

    The hooks last only as long as the context, so that the model is saved, copied and
    scripted without them.
    """
    enabled = torch._C._get_mkldnn_enabled()

    def restore(*_: object) -> None:
        torch._C._set_mkldnn_enabled(enabled)

    with ExitStack() as stack:
        stack.callback(restore)
        for lstm in lstms:
            stack.enter_context(lstm.register_forward_pre_hook(_switch_off))
            stack.enter_context(lstm.register_forward_hook(restore, always_call=True))
        yield


def _switch_off(*_: object) -> None:
    torch._C._set_mkldnn_enabled(False)
