"""What inductor needs from the machine and from us. Importing this takes seconds, so it is put off."""

from typing import Any

import torch
from torch._inductor import config, cpp_builder, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass

from hookloop import EngineError


def require_cpp_compiler() -> None:
    """Otherwise its absence shows in the first step, at the end of a long traceback."""
    try:
        cpp_builder.get_cpp_compiler()
    except RuntimeError:
        raise EngineError(
            "compile: on a CPU, inductor needs a C++ compiler; install g++ or clang++, or name yours in CXX"
        ) from None


def options(mode: str | None, *, dynamic: bool) -> dict[str, Any]:
    modes = list_mode_options()
    if mode is not None and mode not in modes:
        raise EngineError(f"compile: unknown mode {mode!r}; choose from {', '.join(modes)}")
    chosen: dict[str, Any] = dict(modes[mode or "default"])
    if dynamic:
        chosen["post_grad_custom_post_pass"] = _StockConvolutionGradients(config.post_grad_custom_post_pass)
    return chosen


class _StockConvolutionGradients(CustomGraphPass):
    """Leaves a convolution's backward pass to torch's own kernel, as older versions of inductor did.

    The lowering in torch 2.13 fixes the input's strides, and with them its length: each new
    length is compiled anew, until torch gives up and stops compiling.
    """

    def __init__(self, users_pass: Any) -> None:
        self._users_pass = users_pass

    def __call__(self, graph: torch.fx.Graph) -> None:
        if self._users_pass:
            self._users_pass(graph)
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution_backward.default):
            node.meta["should_fallback"] = True

    def uuid(self) -> str | None:
        """Part of the key of inductor's cache. None switches the cache off."""
        return None if self._users_pass else "hookloop: stock convolution gradients"
