"""The plugin: its options and hooks."""

import functools
import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch.utils.checkpoint import CheckpointError

from hookloop import EngineError, Run, Step, find_blocks, hookimpl

from ._replay import checkpointed
from ._torch_private import floats_as_constants

log = logging.getLogger("hookloop.recompute")

# With other backends, such as "eager", a compiled checkpoint draws new dropout masks for its replay.
_SAFE_BACKENDS = ("inductor", "aot_eager", "cudagraphs")


@dataclass(kw_only=True, eq=False)
class Recompute:
    """Saves memory by keeping only each block's inputs, and running the block again in backward."""

    name: ClassVar[str] = "recompute"

    blocks: Sequence[str] | None = field(
        default=None,
        kw_only=False,
        metadata={
            "help": "modules whose activations are recomputed, as patterns like layers.* or as class names; "
            "by default the members of each outermost ModuleList"
        },
    )

    def __post_init__(self) -> None:
        if self.blocks is not None:
            given: Any = self.blocks if isinstance(self.blocks, list | tuple | set) else [self.blocks]
            self.blocks = tuple(each.__name__ if isinstance(each, type) else each for each in given)
            if not all(isinstance(each, str) for each in self.blocks):
                raise TypeError(f"recompute: blocks must be a list of names, not {given!r}")

    @hookimpl
    def setup(self, run: Run) -> None:
        found = dict.fromkeys(find_blocks(run.model, self.blocks).values())
        # A lone activation or dropout in a ModuleList has nothing to save, and may work in place.
        self._blocks = [block for block in found if self.blocks or len(list(block.parameters())) > 0]
        self._backend = run.settings.get("compile.backend")
        if self._blocks and run.rank == 0:
            log.info("recompute: %d blocks run again in backward", len(self._blocks))
        elif run.rank == 0:
            log.warning(
                "recompute: the model has no ModuleList of layers, so no memory is saved; set "
                "recompute.blocks to the names or classes of the modules to recompute, such as 'encoder.*'"
            )

    @hookimpl
    def run_ctx(self, step: Step) -> AbstractContextManager[None] | None:
        return self._checkpointing() if step.mode == "train" else None

    @contextmanager
    def _checkpointing(self) -> Iterator[None]:
        """Replace the blocks' `forward` for one step, so that the model is saved as it was made."""
        may_compile = self._backend in (None, *_SAFE_BACKENDS)
        own = {block: vars(block).get("forward") for block in self._blocks}
        for block in own:
            vars(block)["forward"] = functools.partial(checkpointed, block, block.forward, may_compile)
        try:
            with floats_as_constants() if self._backend else nullcontext():
                yield
        finally:
            for block, forward in own.items():
                del vars(block)["forward"]
                if forward is not None:
                    vars(block)["forward"] = forward

    @hookimpl(wrapper=True)
    def backward(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except CheckpointError as error:
            raise EngineError(
                "recompute: a block computed something else when it ran again. It changes some state, such "
                "as a key-value cache; turn that off (use_cache=False), or leave it out of recompute.blocks"
            ) from error
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                error.add_note("recompute needs each block's inputs unchanged; try ReLU(inplace=False).")
            raise
