"""Making FSDP's all-gathers and reduce-scatters: for FSDP itself, and for the sake of other ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hookloop import EngineError

from ._forecast import Request
from ._model import ShardedModel

# Torch 2.13 deprecates the older names.
_ALL_GATHER: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Collectives:
    """Makes the model's collectives, and calls `before` ahead of each that this rank's own work needs."""

    def __init__(self, model: ShardedModel, before: Callable[[Request], None]) -> None:
        self._model, self._before = model, before
        self._following = self._muted = False
        self._buffers: dict[Request, tuple[int, int, torch.dtype]] = {}
        """For each request so far, the sizes of its output and its input, and their dtype."""
        for number, unit in enumerate(model.units):
            unit.module.set_custom_all_gather(_Custom(partial(self._all_gather, number)))
            unit.module.set_custom_reduce_scatter(_Custom(partial(self._reduce_scatter, number)))

    def follow(self, request: Request) -> None:
        """Join a collective that other ranks need, with this rank's shard or with zeros for gradients.

        This calls FSDP, so it cannot be done in the middle of a pass.
        """
        unit = self._model.units[request.unit]
        self._following = True
        try:
            with _fatal():
                if request.gradients:
                    with self.muted():
                        unit.module.unshard()
                        unit.add_placeholders(request.gradients)
                        self._model.end_backward()
                    return
                keep = unit.is_gathered  # for a backward pass that is still to come
                unit.module.reshard()
                unit.module.unshard()
                if not keep:
                    unit.module.reshard()
        finally:
            self._following = False

    def fake(self, request: Request) -> None:
        """Join a collective that was made before with zeros, and drop its result. FSDP sees nothing of it."""
        *sizes, dtype = self._buffers[request]
        with _fatal():
            output, given = (torch.zeros(size, dtype=dtype, device=self._model.device) for size in sizes)
        self._make(request, output, given, group=self._model.mesh.get_group())

    @contextmanager
    def muted(self) -> Iterator[None]:
        """A context in which a gather involves no other rank, and gives parameters with arbitrary values."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    def _all_gather(self, unit: int, output: Tensor, given: Tensor, **options: Any) -> Any:
        return None if self._muted else self._for_fsdp(Request(unit), output, given, **options)

    def _reduce_scatter(self, unit: int, output: Tensor, given: Tensor, **options: Any) -> Any:
        return self._for_fsdp(Request(unit, self._model.units[unit].take_pending()), output, given, **options)

    def _for_fsdp(self, request: Request, output: Tensor, given: Tensor, **options: Any) -> Any:
        if not self._following:
            self._before(request)
        self._buffers[request] = output.numel(), given.numel(), output.dtype
        return self._make(request, output, given, **options)

    def _make(self, request: Request, output: Tensor, given: Tensor, **options: Any) -> Any:
        with _fatal():
            return (_REDUCE_SCATTER if request.gradients else _ALL_GATHER)(output, given, **options)


@contextmanager
def _fatal() -> Iterator[None]:
    """End the run on any failure, even a lack of memory, since the other ranks are in this collective."""
    try:
        yield
    except RuntimeError as error:
        raise EngineError(
            f"shard: a collective failed on rank {dist.get_rank()}; if another rank has died, see that "
            f"rank's error\n{error}"
        ) from error


@dataclass
class _Custom:
    """A function in the form that FSDP takes for a custom all-gather or reduce-scatter."""

    function: Callable[..., Any]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        return self.function(output_tensor, input_tensor, **options)
