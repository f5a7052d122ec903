"""Cutting a batch into pieces: as a plugin plans them, or into halves when memory runs out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._api.failures import is_out_of_memory
from .._api.hooks import Piece
from .._api.recipe import Mean
from .._api.run import Run, Step
from .._api.step_log import StepLog
from .._base import buffers, rng
from .._base.containers import leaves, map_tensors, named_parts, rebuild
from .._base.errors import EngineError
from .._base.torch_private import version
from .._plugins.manager import Hooks
from .call import StepCall
from .results import interpret


class Cutter:
    """Cuts one batch into pieces, and runs the step on trial pieces. The hook `split_batch` gets it."""

    def __init__(self, run: Run, hooks: Hooks, step: Step, loaded: Any = None) -> None:
        """`loaded` is the batch as it was before it moved to the device."""
        self._run, self._hooks, self._step = run, hooks, step
        self._size = 0
        self._originals: dict[int, tuple[Tensor, int, Any]] = {
            id(moved): (moved, version(moved), original)
            for moved, original in zip(leaves(step.batch), leaves(loaded), strict=False)
            if loaded is not None
            and isinstance(moved, Tensor)
            and not moved.is_cpu
            and not moved.is_inference()
        }
        self._cleanup, self._has_evaluated = ExitStack(), False
        self.too_large: list[Piece] = []

    def on_host(self, tensor: Tensor) -> Tensor:
        """The tensor on the CPU. It is read from the device only if a plugin has changed it."""
        known = self._originals.get(id(tensor))
        return torch.as_tensor(known[2] if known and known[1] == version(tensor) else tensor, device="cpu")

    def plan(self, too_large: list[Piece]) -> list[Piece]:
        """The pieces that the plugin asks for, or an empty list if it leaves the batch alone."""
        sizes = [len(leaf) for leaf in leaves(self._step.batch) if _has_rows(leaf)]
        self.too_large = too_large
        with self._cleanup:
            plans = self._hooks.split_batch(run=self._run, step=self._step, cutter=self)
        self._has_evaluated = False
        pieces: list[Piece] = plans[0] if plans else []
        rows = sorted(row for rows, _ in pieces for row in rows)
        if pieces and (rows != list(range(len(rows))) or len(rows) not in sizes):
            owner = self._hooks.implemented["split_batch"]
            raise EngineError(f"plugin {owner!r} must put each of the batch's rows into exactly one piece")
        self._size = len(rows)
        return pieces

    def cut(self, piece: Piece, size: int = 0) -> tuple[Any, float]:
        """The piece as a batch, and its share of the batch's `size` rows.

        Even the whole batch is copied, since a step may change its batch, and may be run again.
        """
        (rows, widths), size, batch = piece, size or self._size, self._step.batch
        parts = named_parts(batch) or {}
        if narrower := {key: parts[key][:, :n] for key, n in widths.items() if n < parts[key].shape[1]}:
            batch = rebuild(batch, {**parts, **narrower})
        if narrower or len(rows) < size:
            return _select(batch, size, rows, top=True), len(rows) / size
        return map_tensors(Tensor.clone, batch), 1

    def evaluate(self, piece: Piece, size: int) -> dict[str, Mean | float] | None:
        """The step's metrics on a piece, in eval mode and leaving no trace. None if memory runs out."""
        if not self._has_evaluated:  # restored only at the end, so that a random step differs between calls
            self._has_evaluated = True
            self._cleanup.enter_context(rng.undisturbed(self._run.device))
        step = Step("eval", self._step.index, None, log := StepLog(), self._run)
        metrics: dict[str, Mean | float] = {}
        try:
            with _eval_flags(self._run.model), _buffers_kept(self._run.model), torch.no_grad():
                step.batch = self.cut(piece, size)[0]
                for turn, result in StepCall(self._run, self._hooks, step, log).all_turns():
                    metrics |= _metrics(self._run, turn, result)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return None
        return metrics

    def halves(self, error: BaseException) -> list[tuple[Step, float]]:
        """The halves of a batch that ran out of memory. Raises `error` if a cut could change the result."""
        sizes = {len(leaf) for leaf in leaves(self._step.batch) if _has_rows(leaf)}
        if len(sizes) != 1 or (size := sizes.pop()) < 2:
            error.add_note("Out of memory, and the batch is one sequence or its tensors are not batch-first.")
            raise error
        if self._step.mode == "eval" and not self._halves_add_up(size):
            error.add_note(
                "Out of memory, and halves would not add up: a number in the batch is for all of it."
            )
            raise error
        rows = list(range(size))
        halves = [self.cut((half, {}), size) for half in (rows[: size // 2], rows[size // 2 :])]
        return [(replace(self._step, batch=batch), weight) for batch, weight in halves]

    def _halves_add_up(self, size: int) -> bool:
        """Whether the step ignores numbers such as `ntokens`, which describe the whole batch in each half."""
        parts = named_parts(self._step.batch)
        batch = {key: part for key, part in parts.items() if key != "num_seqs"} if parts else self._step.batch
        if not _has_number(batch, size, top=True):
            return True
        with self._cleanup:
            both, first, second = (self.evaluate((rows, {}), size) for rows in ([0, 1], [0], [1]))
        return both is not None and first is not None and second is not None and _adds_up(both, first, second)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def _by_sequence(node: Any, size: int, top: bool) -> bool:
    """Whether this is a list with an entry for each sequence, and not a tuple of batch-first tensors."""
    if top or not isinstance(node, list | tuple) or len(node) != size:
        return False
    tensors = [leaf for leaf in leaves(list(node[:8])) if isinstance(leaf, Tensor)]  # each piece asks
    return not tensors or not all(tensor.ndim and len(tensor) == size for tensor in tensors)


def _select(node: Any, size: int, rows: list[int], top: bool = False) -> Any:
    """These rows of everything in `node` that has `size` rows."""
    if _has_rows(node):
        return node[rows] if len(node) == size else node
    if (parts := named_parts(node)) is not None:
        return rebuild(node, {key: _select(value, size, rows) for key, value in parts.items()})
    if _by_sequence(node, size, top):
        return type(node)(node[row] for row in rows)
    if isinstance(node, list | tuple):
        return type(node)(_select(item, size, rows) for item in node)
    return node


def _has_number(node: Any, size: int, top: bool = False) -> bool:
    if (parts := named_parts(node)) is not None:
        return any(_has_number(part, size) for part in parts.values())
    if isinstance(node, list | tuple):
        return not _by_sequence(node, size, top) and any(_has_number(item, size) for item in node)
    return isinstance(node, Real) or (isinstance(node, Tensor | np.ndarray) and not node.ndim)


def _metrics(run: Run, turn: str | None, result: Any) -> dict[str, Mean | float]:
    if result is None:
        return {}
    given = result if isinstance(result, Mapping) else {"loss": result}
    means = {str(key) for key, value in given.items() if isinstance(value, Mean)}
    prefix = "" if turn is None else f"{turn}/"
    sums = interpret(run, result).sums.plain()
    return {prefix + key: Mean(*pair) if key in means else pair[0] for key, pair in sums.items()}


def _adds_up(both: dict[str, Any], first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two rows' metrics add up, roughly: a double count is off by half, and bfloat16 by 1%."""
    for key in both.keys() & first.keys() & second.keys():
        whole, a, b = both[key], first[key], second[key]
        pairs = [(whole, (a + b) / 2)] if not isinstance(whole, Mean) else []
        pairs = pairs or [(whole.total, a.total + b.total), (whole.count, a.count + b.count)]
        if not all(math.isclose(*pair, rel_tol=0.2, abs_tol=1e-12) for pair in pairs):
            return False
    return True


@contextmanager
def _buffers_kept(model: torch.nn.Module) -> Iterator[None]:
    """Restore the buffers afterwards. Some change in eval mode too, as quantization's observers do."""
    found = {slot: getattr(*slot) for slot in buffers.slots(model)}
    copies = {slot: each.to("cpu", copy=True) for slot, each in found.items() if not is_lazy(each)}
    try:
        yield
    finally:
        for slot, copy in copies.items():
            buffers.put_back(slot, found[slot], copy)


@contextmanager
def _eval_flags(model: torch.nn.Module) -> Iterator[None]:
    """Clear the `training` flags. Calling `eval()` could merge an adapter, and leave a rounding error."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
