"""CUDA graphs, whose replays write over the outputs and the gradients of earlier ones."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from hookloop import Run, map_tensors


def copied(outputs: Any) -> Any:
    """Copies of a graph's outputs, which the engine or the step may keep beyond the next replay."""
    return map_tensors(Tensor.clone, outputs)


class StepMarks:
    """Tells torch when a graph's memory may be used again."""

    def __init__(self) -> None:
        self._copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def begin_step(self, run: Run) -> None:
        # A parameter's first gradient is the graph's own output, and later ones are added to it in place.
        for optimizer in run.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None and self._copies.get(id(parameter)) is not parameter.grad:
                        parameter.grad = self._copies[id(parameter)] = parameter.grad.clone()
        torch.compiler.cudagraph_mark_step_begin()
