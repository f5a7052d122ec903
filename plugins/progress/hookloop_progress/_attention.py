"""How much of a step is attention, read from the shapes in its autograd graph.

Timings of short sequences cannot tell, since attention is too small a part of them. No saved tensor is
unpacked here: that would rerun a checkpointed layer.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

# Unfused attention also passes over its scores, to scale, mask, normalise and drop them out.
_UNFUSED = 2.5


def attention_ratio(loss: Tensor) -> float | None:
    """Attention's multiplications over those of the layers with weights, if the graph shows both."""
    layers = attention = 0.0
    for node in _nodes(loss):
        if isinstance(node, BackwardCFunction):  # compiled or custom code, which may hide either
            return None
        kind = node.name()
        if kind.startswith(("MmBackward", "AddmmBackward")):
            layers += prod(_result(node)) * node._saved_mat2_sym_sizes[0]
        elif kind.startswith("ConvolutionBackward") and (weight := _operands(node)[1]):
            layers += prod(_result(node)) * prod(weight[1:])
        elif "Rnn" in kind:
            layers += prod(_result(node)[:-1]) * sum(prod(w) for w in _operands(node)[1:] if len(w) == 2)
        elif kind.startswith("ScaledDotProduct") and (keys := _operands(node)[1] or _operands(node)[2]):
            attention += 2 * prod(_result(node)) * keys[-2]
        elif kind.startswith(("BmmBackward", "BaddbmmBackward")):
            left, right = _operands(node)[-2:]
            work = prod(_result(node)) * (left[-1] if left else right[-2] if right else 0)
            layers += work
            if _weighs_by_softmax(node):  # so the product that gave the scores, as large, was no layer either
                layers -= 2 * work
                attention += 2 * work * _UNFUSED
    return attention / layers if attention and layers > 0 else None


def _nodes(loss: Tensor) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield node


def _weighs_by_softmax(product: Any) -> bool:
    """Whether the left factor is a softmax, but for views, casts, masks and dropout."""
    node, size = product, prod(_operands(product)[0])
    for _ in range(8):
        node, index = node.next_functions[0]
        if node is None or not node.next_functions or prod(_result(node, index)) != size:
            return False
        if "Softmax" in node.name():
            return True
    return False


def _result(node: Any, index: int = 0) -> list[int]:
    return list(node._input_metadata[index].shape)  # backward's inputs are shaped as forward's results


def _operands(node: Any) -> list[list[int]]:
    """Their shapes. One that needs no gradient is not in the graph, and gets an empty one."""
    return [[] if source is None else _result(source, index) for source, index in node.next_functions]
