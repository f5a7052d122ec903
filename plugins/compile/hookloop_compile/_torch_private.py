"""The private names of torch that this package needs. Importing them takes seconds, so it is put off."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config, cpp_builder, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.nn.parallel import DistributedDataParallel

from hookloop import EngineError

# All that dynamo asks of DDP. The size is DDP's default, which the engine's buckets have.
_DDP: Any = SimpleNamespace(bucket_bytes_cap=25 * 2**20)


def allowing_graphs(count: int) -> AbstractContextManager[object]:
    """Raise the number of graphs for one function beyond which torch stops compiling it."""
    patch: AbstractContextManager[object] = dynamo_config.patch(
        cache_size_limit=max(dynamo_config.cache_size_limit, count)
    )
    return patch


@contextmanager
def splitting_at_buckets() -> Iterator[None]:
    """Have dynamo cut a graph at DDP's buckets, as it does inside DDP's `forward`, where no step runs.

    The backward of a whole graph gives all its gradients at its end, when nothing is left to overlap with.
    """
    outer = DistributedDataParallel._active_ddp_module
    DistributedDataParallel._active_ddp_module = _DDP
    try:
        with dynamo_config.patch(specialize_float=True):  # a symbolic float cannot cross a cut
            yield
    finally:
        DistributedDataParallel._active_ddp_module = outer


def is_backend_failure(error: Exception) -> bool:
    return isinstance(error, BackendCompilerFailed)


def uses_cuda_graphs(backend: object, mode: str | None) -> bool:
    of_mode = list_mode_options().get(mode or "default", {})
    return backend == "cudagraphs" or bool(of_mode.get("triton.cudagraphs", config.triton.cudagraphs))


def require_cpp_compiler() -> None:
    """Refuse to start without one, which would else show in the first step, after a long traceback."""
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
