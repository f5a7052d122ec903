"""The private parts of torch that this package uses."""

from contextlib import AbstractContextManager

import torch


def floats_as_constants() -> AbstractContextManager[None]:
    """Compile floats as constants. The compiler fails on a symbolic one that two checkpoints share."""
    patch: AbstractContextManager[None] = torch._dynamo.config.patch(specialize_float=True)
    return patch
