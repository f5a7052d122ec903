"""Layer normalization in float32 under the CPU's autocast, which is what CUDA's autocast does by itself.

Given a 16-bit input, the CPU's kernel sums the gradients of the weight and the bias in 16 bits, and after a
few hundred frames they stop growing. The kernels of the other norms sum in float32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

import torch

_registered: WeakValueDictionary[str, torch.library.Library] = WeakValueDictionary()


@contextmanager
def layer_norm_in_float32() -> Iterator[None]:
    """Add an autocast rule for the operator, which `nn.LayerNorm` and `F.layer_norm` both call."""
    library = _registered.get("rule")
    if library is None:
        library = _registered["rule"] = torch.library.Library("aten", "FRAGMENT")
        torch.library.register_autocast("aten::layer_norm", "cpu", torch.float32, lib=library)
    try:
        yield
    finally:
        del library  # torch removes the rule with the last reference
