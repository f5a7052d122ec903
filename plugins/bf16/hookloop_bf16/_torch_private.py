"""The private names of torch that this package needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def compile_only_inline(function: Callable[..., Any]) -> None:
    """Let `torch.compile` trace the function as part of a graph, but never make graphs of it alone.

    `torch.compiler.disable` would forbid both.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:  # an older torch
        frames.skip_code(function.__code__)


def function_modes() -> list[Any]:
    """The active function modes. Unlike a thread-local variable, they reach autograd's threads."""
    modes: list[Any] = torch.overrides._get_current_function_mode_stack()
    return modes


def is_transformed(tensor: Tensor) -> bool:
    """Whether the tensor is under a transform of `torch.func`, such as `vmap`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)
