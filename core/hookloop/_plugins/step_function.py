"""Calling the recipe's function for one batch, and saying where an exception came from."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .._api.run import Run, Step
from .._base.containers import describe
from .._base.errors import EngineError
from .manager import Plugins


def call_in_context(function: Callable[[Any, Any], Any], run: Run, plugins: Plugins, step: Step) -> Any:
    if not plugins.run_ctx:
        return function(run.model, step.batch)
    with ExitStack() as stack:
        for context in plugins.run_ctx(run=run, step=step):
            if not hasattr(context, "__enter__"):
                raise EngineError(f"a plugin's run_ctx returned {context!r}, which is not a context manager")
            stack.enter_context(context)
        return function(run.model, step.batch)
    return None  # a context has swallowed an exception, which leaves the batch out


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The CPU's and MPS's allocators raise a plain RuntimeError.
    return isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def place(run: Run, step: Step) -> str:
    if step.mode == "train":
        where = f"epoch {run.epoch}, step {run.global_train_step + 1}"
    else:
        where = f"{'evaluation' if step.mode == 'eval' else 'forward'}, batch {step.index + 1}"
        if run.global_train_step:
            where += f", after step {run.global_train_step} in epoch {run.epoch}"
    return f"{where} on rank {run.rank}" if run.world_size > 1 else where


def note_batch(error: BaseException, run: Run, step: Step) -> None:
    error.add_note(f"In {place(run, step)}. The batch: {describe(step.batch)}")
    if step.mode == "train" and is_out_of_memory(error):
        error.add_note(
            "Out of memory. Lower max_frames, max_seqs or the batch size, and raise accumulate by the same "
            "factor to keep the update as it is; max_len or chunk limits a single long sequence."
        )
    elif run.device.type != "cpu":
        functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
        if "pack_padded_sequence" in functions and "CPU" in str(error):
            error.add_note('Lengths move to the device with the batch. Pack by batch["<key>_len"].cpu().')
        elif re.search(r"(same|one) device", str(error)):
            error.add_note(
                f"The model and the batch are on {run.device}. Give any other tensor to the model with "
                "register_buffer, or make it with the batch's device."
            )


def note_position(error: BaseException, run: Run) -> None:
    """For what has failed between batches: an optimizer, a schedule, a hook or a loader."""
    if not isinstance(error, EngineError | KeyboardInterrupt | SystemExit) and not hasattr(
        error, "__notes__"
    ):
        rank = f" on rank {run.rank}" if run.world_size > 1 else ""
        error.add_note(f"In epoch {run.epoch}, after step {run.global_train_step}{rank}.")
