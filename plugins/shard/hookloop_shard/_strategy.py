"""Running the recipe's functions on the sharded model, and what the engine asks of a strategy."""

import functools
import inspect
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.module_tracker import ModuleTracker

from hookloop import EngineError, Run

from ._lockstep import Lockstep, Next
from ._model import ShardedModel, tensors_in

_OUTSIDE = (
    "A block's parameters are whole only inside a call of that block. Call it as block(...), or choose "
    "shard.blocks so that what the step uses directly is in none"
)
_UNSEEN = (
    "FSDP follows a block by the tensors that it takes and returns. Change no input in place, and return "
    "every result that the loss needs, as a tensor or in a tuple, list, dict or dataclass"
)


class Sharding:
    def __init__(self, run: Run, model: ShardedModel) -> None:
        self._run, self._model = run, model
        self._lockstep = Lockstep(run, model, self._refuse_inner_backward)
        self._doing = Next.NOTHING
        self._tracker = ModuleTracker()

    def start(self) -> None:
        """Once the parameters have their last dtypes, which FSDP notes at its first forward."""
        for unit in self._model.units:
            unit.require_one_dtype()
        with self._lockstep.muted(), torch.no_grad():
            self._model.root(lambda: None)
            self._model.root.reshard()
            for unit in self._model.units:
                unit.watch()
        self._run.model.register_forward_pre_hook(lambda *_: self._before_own_call(), prepend=True)
        self._run.model.register_forward_hook(lambda *_: self._after_own_call(), always_call=True)

    def wait(self) -> None:
        self._lockstep.take_turn(Next.NOTHING)

    def reduce(self) -> None:
        """FSDP has summed the shards' gradients. Those of whole parameters are summed here."""
        self._model.root.reshard()  # a step without a loss has had no backward to do it
        units = self._model.units
        groups = [group for optimizer in self._run.optimizers for group in optimizer.param_groups]
        whole = [p for group in groups for p in group["params"] if not isinstance(p, DTensor)]
        mine = [_bits(unit.used) for unit in units]
        mine.append(_bits({number for number, p in enumerate(whole) if p.grad is not None}))
        *used, reached = (
            functools.reduce(int.__or__, each) for each in zip(*self._run.gather(mine), strict=True)
        )
        for unit, bits in zip(units, used, strict=True):
            unit.used.clear()
            for number, shard in enumerate(unit.shards):
                if not bits >> number & 1:  # a zero in place of no gradient would still decay the weight
                    shard.grad = None
        for number, parameter in enumerate(whole):
            if reached >> number & 1:
                parameter.grad = (
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                )
                dist.all_reduce(parameter.grad, group=self._model.mesh.get_group())

    def wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The recipe's function inside FSDP's root. Each stretch of a generator is a forward of its own."""

        yields = inspect.isgeneratorfunction(inspect.unwrap(function))

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            result: Any = function(*arguments) if yields else self._forward(lambda: function(*arguments))
            return self._stretches(result) if isinstance(result, Generator) else result

        return call

    def _stretches(self, generator: Generator[Any, None, Any]) -> Generator[Any, None, Any]:
        with closing(generator):
            while True:
                done, value = self._forward(lambda: _advance(generator))
                if done:
                    return value
                yield value

    def _forward(self, function: Callable[[], Any]) -> Any:
        results = []

        def losses() -> list[Tensor]:
            """FSDP finds tensors only in the containers that it knows."""
            results.append(function())
            found = tensors_in(results)
            if any(isinstance(tensor, DTensor) for tensor in found):
                raise EngineError(f"shard: the step's result was computed from shards. {_OUTSIDE}")
            return found

        # All ranks must begin alike, whatever each did last. FSDP prefetches by the order of past calls.
        self._model.end_backward()
        for unit in self._model.units:
            unit.require_same_parameters()
        with self._taking_turn(Next.FORWARD):
            self._model.root(losses)
        if not torch.is_grad_enabled():
            self._model.root.reshard()
        return results.pop()

    def backward(self) -> Any:
        return self._taking_turn(Next.BACKWARD)

    @contextmanager
    def _taking_turn(self, doing: Next) -> Iterator[None]:
        self._lockstep.take_turn(doing)
        self._doing = doing
        try:
            yield
        except BaseException as error:
            if "DTensor" in str(error):
                error.add_note(f"{_OUTSIDE}.")
            elif re.search("storage of size 0|data is not allocated|RegisterPostBackward", str(error)):
                error.add_note(f"{_UNSEEN}.")
            self._recover()
            raise
        finally:
            self._doing = Next.NOTHING

    def _recover(self) -> None:
        """So that a batch can be tried again in halves, and the model's parameters are the shards."""
        getattr(self._model.root, "reset_iter_state", lambda: None)()
        for unit in self._model.units:
            unit.forget()
            unit.module.reshard()

    def _refuse_inner_backward(self) -> None:
        if self._doing is Next.FORWARD and self._tracker.is_bw:
            raise EngineError(
                "shard: the step takes a gradient through a block, as a gradient penalty does, and FSDP "
                "frees the parameters after any backward; use replicas for this recipe"
            )

    def _before_own_call(self) -> None:
        """A hook or a script may call the model, to print a sample, say."""
        if self._doing is Next.NOTHING:
            if torch.is_grad_enabled():
                raise EngineError(
                    "shard: outside the recipe's functions, call the model under torch.no_grad()"
                )
            self._lockstep.take_turn(Next.FORWARD)
            self._model.root.unshard()

    def _after_own_call(self) -> None:
        if self._doing is Next.NOTHING:
            self._model.root.reshard()


def _advance(generator: Generator[Any, None, Any]) -> tuple[bool, Any]:
    try:
        return False, next(generator)
    except StopIteration as end:
        return True, end.value


def _bits(numbers: set[int]) -> int:
    return sum(1 << number for number in numbers)
