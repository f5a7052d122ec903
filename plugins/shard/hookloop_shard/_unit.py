"""Parameters that are gathered together, and which of them get a gradient.

FSDP reduces the gradients that a rank happens to have. So that the ranks' buffers match whichever parameters
each has used, the unused ones get a placeholder: zeros that take no memory.
"""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hookloop import EngineError, local_shard

from ._torch_private import version_of


class Unit:
    """A block, or all parameters outside the blocks. A set of its parameters is an int, with a bit each."""

    def __init__(self, name: str, module: Any, slots: list[tuple[nn.Module, str]]) -> None:
        self.name, self.module, self._slots = name, module, slots
        self.shards = self._registered()
        self._used = 0
        """The parameters to which this rank has given a gradient in this window."""
        self._whole: list[Tensor] = []
        self._pending = 0
        """The parameters that have a gradient or a placeholder which FSDP has not reduced yet."""
        self._placeholders: set[int] = set()
        self._versions: list[int] | None = None
        """The whole parameters' counts of in-place changes, when they were last compared with the shards."""

    def _registered(self) -> list[Tensor]:
        return [getattr(*slot) for slot in self._slots]

    @property
    def is_gathered(self) -> bool:
        return bool(self._slots) and not isinstance(getattr(*self._slots[0]), DTensor)

    def require_same_parameters(self) -> None:
        """Refuse a parameter that has been replaced, since FSDP would silently put the old one back."""
        for (module, name), shard in zip(self._slots, self.shards, strict=True):
            if getattr(module, name, None) is not shard:
                raise EngineError(
                    f"shard: the {name!r} of a {type(module).__name__} in {self.name} has been replaced; "
                    "change a sharded parameter in place, or use replicas"
                )

    def require_one_dtype(self) -> None:
        if len(dtypes := {str(shard.dtype) for shard in self.shards if shard.requires_grad}) > 1:
            raise EngineError(
                f"shard: {' and '.join(sorted(dtypes))} are trained together in {self.name}, and FSDP "
                "reduces one dtype at a time; choose shard.blocks so that each has one, or drop "
                "bf16.keep_modules"
            )

    def watch(self) -> None:
        """Put gradient hooks on the whole parameters, which are the same objects in every gather."""
        self.module.unshard()
        self._whole = self._registered()
        unit = weakref.proxy(self)  # Python cannot collect a cycle through a tensor's hooks
        for number, parameter in enumerate(self._whole):
            if parameter.is_floating_point():
                trained = parameter.requires_grad
                parameter.requires_grad_(True)  # it may be unfrozen later
                parameter.register_hook(partial(Unit._before_gradient, unit, number))
                parameter.register_post_accumulate_grad_hook(partial(Unit._after_gradient, unit, number))
                parameter.requires_grad_(trained)
        self.module.reshard()
        self.module.register_forward_hook(self._require_unwritten, prepend=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _require_unwritten(self, *_: Any) -> None:
        """Refuse a forward pass that writes to a parameter, since only the gathered copy would change.

        Comparing reads the device, so after the first pass it waits for torch to count an in-place change.
        """
        versions = list(map(version_of, self._whole))
        if not torch.is_grad_enabled() or versions == self._versions:
            return
        self._versions = versions
        for (module, name), shard, whole in zip(self._slots, self.shards, self._whole, strict=True):
            rows, start = local_shard(shard)
            gathered = whole.detach().flatten()[start : start + rows.numel()]
            if not gathered.view(torch.uint8).equal(rows.detach().flatten().view(torch.uint8)):
                raise EngineError(
                    f"shard: the step writes to the {name!r} of a {type(module).__name__} in {self.name}, "
                    "which would be lost; make it a buffer, or change it in a plugin's `report`"
                )

    def _before_gradient(self, number: int, gradient: Tensor | None) -> None:
        if gradient is not None and number in self._placeholders:
            self._placeholders.remove(number)
            self._whole[number].grad = None

    def _after_gradient(self, number: int, parameter: Tensor) -> None:
        if parameter.grad is None or number in self._placeholders:
            return
        if not self._pending:
            self.add_placeholders(bits(each.requires_grad for each in self._whole))
        self._pending |= 1 << number
        self._used |= 1 << number

    def add_placeholders(self, parameters: int) -> None:
        self._pending |= parameters
        for number, parameter in enumerate(self._whole):
            if parameters >> number & 1 and parameter.grad is None:
                parameter.grad = parameter.new_zeros(()).expand(parameter.shape)
                self._placeholders.add(number)

    def take_pending(self) -> int:
        """The parameters whose gradients FSDP has just taken, to reduce them."""
        pending, self._pending = self._pending, 0
        self._placeholders.clear()
        return pending

    def take_used(self) -> int:
        used, self._used = self._used, 0
        return used

    def forget(self) -> None:
        """Drop the gradients that a failed backward pass has left."""
        self.take_pending()
        for parameter in self._whole:
            parameter.grad = None


def bits(flags: Iterable[bool]) -> int:
    """An int whose n-th bit is the n-th flag."""
    return sum(flag << number for number, flag in enumerate(flags))
