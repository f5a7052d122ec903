"""How much of a step is attention, read from the shapes in its autograd graph.

Timings of short sequences cannot tell, since attention is too small a part of them. No saved tensor is
unpacked here: that would rerun a checkpointed layer.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

# Unfused attention also passes over its scores, to scale, mask, normalise and drop them out.
_UNFUSED = 2.5


def attention_ratio(loss: Tensor, model: nn.Module) -> float | None:
    """Attention's multiplications over those of the layers with weights, if the graph shows both."""
    layers = attention = weights = 0.0
    for node in _nodes(loss):
        if isinstance(node, BackwardCFunction):  # compiled or custom code, which may hide either
            return None
        kind = node.name().partition("Backward")[0]
        if kind.startswith("ScaledDotProduct") and (keys := _operands(node)[1]):
            attention += 2 * prod(_result(node)) * keys[-2]
        elif kind == "Bmm" and _weighs_by_softmax(node):
            work = prod(_result(node)) * _operands(node)[0][-1]
            attention += 2 * work * _UNFUSED
            layers -= work  # the product that gave the scores is as large, and is taken for a layer below
        else:
            work, size = _layer(kind, node)
            layers, weights = layers + work, weights + size
    if not attention or layers <= 0 or weights < _matrices(model) / 2:  # a frozen front leaves no graph
        return None
    return attention / layers


def _layer(kind: str, node: Any) -> tuple[int, int]:
    """A node's multiplications, and the number of its weights."""
    if kind in ("Mm", "Addmm"):
        size = prod(node._saved_mat2_sym_sizes)
        return _result(node)[0] * size, size
    if kind in ("Bmm", "Baddbmm", "GroupedMm"):
        left, right = _operands(node)[-2:]
        inner, result = left[-1] if left else right[-2] if right else 0, _result(node)
        return prod(result) * inner, prod(right or [inner, result[-1]])
    if kind == "Convolution" and (kernel := _operands(node)[1]):
        return prod(_result(node)) * prod(kernel[1:]), prod(kernel)
    if "Rnn" in kind:
        size = sum(prod(each) for each in _operands(node)[1:] if len(each) == 2)
        return prod(_result(node)[:-1]) * size, size
    return 0, 0


def _matrices(model: nn.Module) -> int:
    """The number of weights that are multiplied, not looked up."""
    modules = (each for each in model.modules() if not isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return sum(p.numel() for each in modules for p in each.parameters(recurse=False) if p.ndim > 1)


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
