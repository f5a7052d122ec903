"""TensorFloat-32 for matrix products. Torch allows it for cuDNN's convolutions and RNNs by default."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def allowing_tf32() -> Iterator[None]:
    # A newer torch has two switches, and refuses to read the older one after only the newer was set.
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    if precision == "tf32" or matmul.allow_tf32:
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        if precision is not None:
            matmul.fp32_precision = precision
