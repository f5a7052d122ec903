"""The plugin: its options and hooks."""

import logging
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from torch import nn

from hookloop import Run, hookimpl

from . import _blocks
from ._meta import materialize

log = logging.getLogger("hookloop.shard")


@dataclass(kw_only=True, eq=False)
class Shard:
    """Divides parameters, gradients and optimizer state among the ranks, with FSDP2."""

    name: ClassVar[str] = "shard"

    blocks: Sequence[str] | None = field(
        default=None,
        metadata={
            "help": "modules that are gathered one at a time, as patterns like layers.* or as class names; "
            "by default the members of each outermost ModuleList"
        },
    )
    group_size: int | None = field(
        default=None,
        metadata={
            "help": "how many ranks share one copy of the model, such as those of one node; the groups are "
            "replicas of each other; by default all ranks"
        },
    )

    def __post_init__(self) -> None:
        if self.group_size is not None and (type(self.group_size) is not int or self.group_size < 2):
            raise ValueError(
                f"shard: group_size must be a whole number of at least 2, not {self.group_size!r}; "
                "for a whole model on each rank, leave the plugin out"
            )
        if self.blocks is None:
            return
        given = [self.blocks] if isinstance(self.blocks, str | type) else self.blocks
        if not isinstance(given, Sequence | set) or not all(isinstance(each, str | type) for each in given):
            raise TypeError(f"shard: blocks must be a list of names, not {self.blocks!r}")
        self.blocks = tuple(each.__name__ if isinstance(each, type) else each for each in given)

    @hookimpl
    def strategy(self, run: Run) -> object:
        blocks = _blocks.choose(run.model, self.blocks, quiet=run.rank > 0 or run.world_size == 1)
        if run.world_size == 1:
            materialize(run.model)
            for method in (self.start, self.backward, self.optimizer_step):
                run.decline(method)
            return None
        return self._divide(run, blocks)

    def _divide(self, run: Run, blocks: dict[str, nn.Module]) -> object:
        from . import _model, _optimizers, _strategy  # noqa: PLC0415 (FSDP takes a second to import)

        self._model = _model.ShardedModel(run, blocks, self.group_size)
        if run.recipe.optimizer is not None and not isinstance(run.recipe.optimizer, type):
            run.recipe.optimizer = partial(_optimizers.on_shards, run.recipe.optimizer, self._model.shards)
        self._sharding = _strategy.Sharding(run, self._model)
        if run.rank == 0:
            self._log_sizes(run)
        return self._sharding

    def _log_sizes(self, run: Run) -> None:
        *blocks, rest = (sum(shard.numel() for shard in unit.shards) for unit in self._model.units)
        sizes = (
            f"{len(blocks)} blocks of up to {max(blocks, default=0):,} parameters, and {rest:,} outside them"
        )
        size = self._model.mesh.size()
        groups = f" in each of {run.world_size // size} groups" * (size < run.world_size)
        log.info("shard: over %d ranks%s, %s", size, groups, sizes)
        if self.blocks is None and not blocks:
            log.warning("shard: there are no blocks, so each step gathers the whole model; set shard.blocks")

    @hookimpl(specname="grad_transforms")
    def start(self, run: Run) -> None:
        """Start FSDP. This hook comes after every `setup`, where plugins cast the model or wrap the step."""
        from ._optimizers import require_same_updates  # noqa: PLC0415 (as in _divide)

        for optimizer in run.optimizers:
            require_same_updates(optimizer, self._model.mesh, run.device)
        self._sharding.start()
        run.recipe.step = self._sharding.wrapped(run.recipe.step)
        if run.recipe.forward is not None:
            run.recipe.forward = self._sharding.wrapped(run.recipe.forward)

    @hookimpl(wrapper=True)
    def backward(self) -> Generator[None, object, object]:
        with self._sharding.backward():
            return (yield)

    @hookimpl(wrapper=True)
    def optimizer_step(self) -> Generator[None, object, object]:
        from torch.distributed.tensor.experimental import implicit_replication  # noqa: PLC0415 (as above)

        with implicit_replication():  # a multi-tensor kernel may get whole parameters beside shards
            return (yield)
