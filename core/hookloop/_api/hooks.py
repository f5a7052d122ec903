"""The hooks, and the types in their signatures. An implementation names only the arguments that it needs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import pluggy
from torch import Tensor, nn
from torch.optim import Optimizer

from .recipe import Mean
from .run import Event, Run, Step

Piece = tuple[list[int], dict[str, int]]
"""A part of a batch: the numbers of its rows, and the width to which each tensor that it names is trimmed."""

Transform = Callable[[Step, list[nn.Parameter]], None]
"""A function that changes the gradients of the given parameters in place."""


class Cutter(Protocol):
    """What `split_batch` can ask about its batch."""

    too_large: list[Piece]
    """The pieces that have run out of memory on any rank since the hook was last called."""

    def on_host(self, tensor: Tensor) -> Tensor:
        """A tensor of the batch on the CPU. It is read from the device only if a plugin has changed it."""

    def evaluate(self, piece: Piece, size: int) -> dict[str, Mean | float] | None:
        """The metrics of a piece of the `size` rows, in eval mode. None if memory runs out."""


class Sharding(Protocol):
    """What the owner of the hook `strategy` returns.

    It may also have a method `connect(send, users_collectives)`, which the engine calls before `setup`.
    `send(value)` gives every rank's value, and `users_collectives()` counts the user's own collectives.
    `connect` returns a function that waits and sends in one, and the engine's messages then go through that.
    """

    def wait(self) -> None:
        """Take part in the other ranks' steps until all have called this. It precedes each engine message."""

    def reduce(self) -> None:
        """After a turn's last backward pass, on all ranks: leave in each `grad` the sum over all ranks."""


hookspec = pluggy.HookspecMarker("hookloop")
hookimpl = pluggy.HookimplMarker("hookloop")


class Stage(enum.IntEnum):
    """When a gradient transform runs. The check for non-finite values follows `INSPECT`."""

    UNSCALE = 10
    INSPECT = 20
    NOISE = 30
    CLIP_VALUE = 40
    CLIP_NORM = 50


@hookspec
def strategy(run: Run) -> Sharding | None:
    """Once, first of all: divide the model among the ranks, or return None to have replicas.

    One plugin may own this hook. The model is as the recipe made it, and there are no optimizers yet. The
    owner puts it on the device, with the first rank's values, and with DTensors of rows for parameters.
    """


@hookspec
def setup(run: Run) -> None:
    """Once, when the engine is built. The model is on its device and the optimizers exist."""


@hookspec
def pre_train(run: Run) -> None:
    """Once for each start of training, after the resume and before the first batch.

    The model is in train mode. The global random generators are put back afterwards, so that a resumed run
    equals a whole one.
    """


@hookspec
def pre_step(run: Run, step: Step) -> None:
    """Before every batch, in every mode. The batch is on the device; `step.batch` may be replaced."""


@hookspec
def split_batch(run: Run, step: Step, cutter: Cutter) -> list[Piece] | None:
    """After `pre_step`, in training and evaluation: the pieces to run in the batch's place, or None.

    One plugin may own this hook. When a piece runs out of memory in training, the window is undone
    and the hook is called again, with that piece in `cutter.too_large`.
    """


@hookspec
def run_ctx(run: Run, step: Step) -> AbstractContextManager[object] | None:
    """For every batch: a context manager to enter around the recipe's function, or None."""


@hookspec
def post_step(run: Run, step: Step) -> None:
    """After the step function, for each batch, piece and turn, in training and evaluation.

    `step.result` is what the function gave, and may be replaced. The contexts of `run_ctx` have been left.
    """


@hookspec
def backward(run: Run, step: Step, loss: Tensor) -> None:
    """Backpropagate one training batch's share of the loss.

    One plugin may own this hook, and any number may wrap it. Without an owner it is
    `loss.backward()`.
    """


@hookspec
def grad_transforms(run: Run) -> Iterable[tuple[Stage, Transform]] | None:
    """Once, after every plugin's `setup`: pairs of a stage and a `function(step, parameters)`.

    Each function runs once per window, on the optimizers' parameters that have a gradient,
    and changes those gradients in place. Stages after `INSPECT` do not run for a skipped update.
    """


@hookspec
def optimizer_step(run: Run, step: Step, optimizer: Optimizer, closure: Callable[[], float]) -> None:
    """Apply an update with one optimizer.

    One plugin may own this hook, and any number may wrap it. Without an owner it is
    `optimizer.step()`, with the closure for an optimizer that requires one. The closure's first
    call returns the loss whose gradients are already there; each later call runs the window again.
    For an optimizer that requires a closure, other than LBFGS, so does the first.
    """


@hookspec
def eval_ctx(run: Run) -> AbstractContextManager[object] | None:
    """A context manager to enter around a whole pass of evaluation or `forward`, or None.

    It may swap other weights into the model, and has to put the trained ones back exactly. A save enters it
    too, on all ranks, so that the checkpoint has those weights. It is not entered over weights so loaded.
    """


@hookspec
def post_save(run: Run, path: Path) -> None:
    """On rank 0 and the training thread, once a checkpoint is whole on disk."""


@hookspec
def report(run: Run, event: Event) -> None:
    """After a window, a batch outside training, an evaluation, an epoch, and at the end. Read-only."""
