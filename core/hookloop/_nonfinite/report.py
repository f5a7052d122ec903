"""Saving and replaying the window that stopped a run, to find where it went wrong."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._api.metrics import interpret
from .._api.run import Run, Step
from .._base import rng
from .._base.atomic import replacing
from .._base.containers import leaves, named_parts
from .._base.state_dicts import on_cpu, plain_state
from .._plugins.manager import Plugins
from .._plugins.step_function import call_in_context


def find_cause(run: Run, plugins: Plugins, steps: list[Step], streams: dict[str, Any] | None) -> list[str]:
    """Lines for the error message. Failing here must not hide the error itself."""
    lines: list[str] = []
    for action in (partial(_save, run, steps), partial(_find_nonfinite_module, run, plugins, steps, streams)):
        try:
            lines += action() if steps else []
        except Exception as error:
            lines.append(f"Examining the batch failed: {type(error).__name__}: {error}")
    return [f"Rank {run.rank}: {line}" for line in lines] if run.world_size > 1 else lines


def _save(run: Run, steps: list[Step]) -> list[str]:
    if run.run_dir is None:
        return []
    rank = f"-rank-{run.rank}" if run.world_size > 1 else ""
    path = run.run_dir / f"nonfinite-step-{run.global_train_step}{rank}.pt"
    content = {"batches": [_plain(step.batch) for step in steps]}
    with replacing(path) as temporary:
        torch.save(on_cpu(content | ({} if run.rank else {"model": plain_state(run.model)})), temporary)
    return [f"The window's batches are saved in {path}"]


def _plain(node: Any) -> Any:
    """In containers that load with `weights_only=True`."""
    if isinstance(node, Tensor):
        return node.detach().cpu().clone()
    if (parts := named_parts(node)) is not None:
        return {str(key): _plain(part) for key, part in parts.items()}
    if isinstance(node, list | tuple):
        return [_plain(item) for item in node]
    if hasattr(node, "tolist"):
        return _plain(node.tolist())
    return node if type(node) in (str, int, float, bool, type(None)) else repr(node)


def _finite(value: Any) -> bool:
    tensors = [leaf for leaf in leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    return all(tensor.isfinite().all() for tensor in tensors)


def _find_nonfinite_module(
    run: Run, plugins: Plugins, steps: list[Step], streams: dict[str, Any] | None
) -> list[str]:
    lines = [] if _finite([step.batch for step in steps]) else ["The batch itself has non-finite values."]
    with rng.undisturbed(run.device), _watching(run.model) as culprits:
        if streams:
            rng.restore(streams, run.device)  # the same dropout as the first time
        results = [call_in_context(run.recipe.step, run, plugins, step) for step in steps]
    if culprits:
        return [*lines, f"Replayed, the first module whose output is not finite is {culprits[0]}."]
    if not _finite([interpret(result)[0] for result in results if result is not None]):
        return [
            *lines,
            "Replayed, each module's output is finite: look at the step function's own arithmetic.",
        ]
    spoiled = [name for name, parameter in run.model.named_parameters() if not _finite(parameter.grad)]
    if spoiled:
        return [
            *lines,
            f"Replayed, the forward pass is finite; backward spoils the gradient of {spoiled[-1]!r}.",
        ]
    return lines


@contextmanager
def _watching(model: nn.Module) -> Iterator[list[str]]:
    culprits: list[str] = []

    def watch(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if not culprits and not _finite(output):
            culprits.append(f"{repr(name) if name else 'the model itself'} ({type(module).__name__})")

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_hook(partial(watch, name)))
        yield culprits
