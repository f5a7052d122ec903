"""Saying where an exception came from, and what to do about it."""

import re
import traceback

import torch

from .._base.containers import describe
from .._base.errors import EngineError
from .run import Run, Step

# The CPU's and MPS's allocators, cuBLAS, cuFFT and cuDNN raise a plain RuntimeError with these words.
_NO_MEMORY = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


def training_place(run: Run) -> str:
    """The words for the training batch that is under way, for a message."""
    return _on_rank(run, f"epoch {run.epoch}, step {run.global_train_step + 1}")


def place(run: Run, step: Step) -> str:
    """The words for a batch in any mode, for a message."""
    if step.mode == "train":
        return training_place(run)
    where = f"{'evaluation' if step.mode == 'eval' else 'forward'}, batch {step.index + 1}"
    if run.global_train_step:
        where += f", after step {run.global_train_step} in epoch {run.epoch}"
    return _on_rank(run, where)


def _on_rank(run: Run, where: str) -> str:
    return f"{where} on rank {run.rank}" if run.world_size > 1 else where


def note_batch(error: BaseException, run: Run, step: Step) -> None:
    """Add to an exception which batch it came from, and the remedy if that is known."""
    error.add_note(f"In {place(run, step)}. The batch: {describe(step.batch)}")
    if step.mode == "train" and is_out_of_memory(error):
        error.add_note(
            "Out of memory. Lower max_frames, max_seqs or the batch size, and raise accumulate by the same "
            "factor to keep the update as it is; max_len or chunk limits a single long sequence."
        )
    elif step.turn and re.search("a second time|inplace operation", str(error)):
        error.add_note(
            f"In the turn {step.turn!r}. An earlier turn has used up its graph and changed its weights: "
            "detach what that turn does not train, and run its model again after the yield."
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
    """Add the epoch and the step to an exception from between batches, such as an optimizer's."""
    if not isinstance(error, EngineError | KeyboardInterrupt | SystemExit) and not hasattr(
        error, "__notes__"
    ):
        rank = f" on rank {run.rank}" if run.world_size > 1 else ""
        error.add_note(f"In epoch {run.epoch}, after step {run.global_train_step}{rank}.")
