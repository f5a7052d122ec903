"""The messages about skipped updates. A window that stops the run is also saved, and replayed for a cause."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._api.run import Run, Step
from .._api.step_log import Skip, StepLog
from .._base import rng
from .._base.atomic import replacing
from .._base.containers import leaves, listing, named_parts, seq_tags
from .._base.errors import EngineError
from .._base.numbers import read
from .._base.ranks import Ranks
from .._base.shards import is_sharded, local_shard
from .._base.state_dicts import on_cpu, plain_state
from .._plugins.manager import Hooks
from .._step.call import StepCall
from .._step.results import interpret
from .weights import can_be_checked

log = logging.getLogger("hookloop")


def warn(run: Run, ranks: Ranks, skips: list[Skip], steps: list[Step], spoiled: list[Step]) -> None:
    """Log the skipped updates. The batches are named only for a non-finite value, which all ranks know of."""
    where = f"epoch {run.epoch}, step {run.global_train_step}"
    if any(skip.nonfinite for skip in skips):
        where = _where(run, ranks, steps, spoiled)
        _require_sound_parameters(run.model, ranks, f"a non-finite value in {where}")
    for skip in skips:
        log.log(
            logging.WARNING if skip.nonfinite else logging.INFO, "%s in %s: update skipped", str(skip), where
        )


def explain(
    run: Run,
    hooks: Hooks,
    ranks: Ranks,
    skip: Skip,
    steps: list[Step],
    spoiled: list[Step],
    streams: dict[str, Any] | None,
) -> str:
    """The message with which a run stops."""
    head = f"{skip} in {_where(run, ranks, steps, spoiled)}"
    findings = ranks.gather(_find_cause(run, hooks, steps, streams))
    return "\n".join([head, *(line for part in findings for line in part)])


def _where(run: Run, ranks: Ranks, steps: list[Step], spoiled: list[Step]) -> str:
    """Name the batches whose loss was not finite, or the whole window if only a gradient was not."""
    parts = ranks.gather([_names(run, each) for each in (spoiled, steps)])
    part = 0 if any(numbers for (numbers, _), _ in parts) else 1
    numbers, tags = ([name for each in parts for name in each[part][kind]] for kind in (0, 1))
    batches = f", batch {' and '.join(numbers)}" if part == 0 else ""
    sequences = f", seq_tag {listing(tags)}" if tags else ""
    return f"epoch {run.epoch}, step {run.global_train_step}{batches}{sequences}"


def _names(run: Run, steps: list[Step]) -> tuple[list[str], list[Any]]:
    rank = f" of rank {run.rank}" * (run.world_size > 1)
    batches = {id(step.batch): step.batch for step in steps}.values()  # a batch may come in several turns
    numbers = dict.fromkeys(f"{step.index + 1}{rank}" for step in steps)
    return list(numbers), [tag for batch in batches for tag in seq_tags(batch)]


def _require_sound_parameters(model: nn.Module, ranks: Ranks, message: str) -> None:
    """Refuse NaN in a frozen parameter. Only buffers are rolled back, since these are too large to copy."""
    frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    frozen = {name: p for name, p in frozen.items() if can_be_checked(p)}
    verdicts = read([local_shard(parameter)[0].isnan().any() for parameter in frozen.values()])
    mine = [name for name, spoiled in zip(frozen, verdicts, strict=True) if spoiled]
    if spoiled := [name for part in ranks.gather(mine) for name in part]:
        raise EngineError(
            f"{message} has left NaN in the parameter {spoiled[0]!r}, which the model changes by itself; "
            "make it a buffer with register_buffer, so that a bad batch can be undone"
        )


def _find_cause(run: Run, hooks: Hooks, steps: list[Step], streams: dict[str, Any] | None) -> list[str]:
    """Lines for the error message. Failing here must not hide the error itself."""
    lines: list[str] = []
    for action in (partial(_save, run, steps), partial(_find_nonfinite_module, run, hooks, steps, streams)):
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
    alone = run.rank or any(map(is_sharded, run.model.parameters()))
    with replacing(path) as temporary:
        torch.save(on_cpu(content | ({} if alone else {"model": plain_state(run.model)})), temporary)
    return [f"The window's batches are saved in {path}"]


def _plain(node: Any) -> Any:
    """A batch as tensors, lists, dicts and plain values, which load with `weights_only=True`."""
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
    tensors = [leaf for leaf in leaves(value) if isinstance(leaf, Tensor) and can_be_checked(leaf)]
    return all(local_shard(tensor)[0].isfinite().all() for tensor in tensors)


def _find_nonfinite_module(
    run: Run, hooks: Hooks, steps: list[Step], streams: dict[str, Any] | None
) -> list[str]:
    lines = [] if _finite([step.batch for step in steps]) else ["The batch itself has non-finite values."]
    with rng.undisturbed(run.device), _watching(run.model) as culprits:
        if streams:
            rng.restore(streams, run.device)  # the same dropout as the first time
        results = [
            result for step in steps for _, result in StepCall(run, hooks, step, StepLog()).all_turns()
        ]
    if culprits:
        return [*lines, f"Replayed, the first module whose output is not finite is {culprits[0]}."]
    if not _finite([interpret(run, result).loss for result in results if result is not None]):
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
