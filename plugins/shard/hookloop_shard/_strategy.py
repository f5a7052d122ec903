"""Running the recipe's functions on the sharded model, and what the engine asks of a strategy."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hookloop import EngineError, Run

from ._gradients import finish_sums, share_first_group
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
    """What the hook `strategy` returns. It also runs each forward and backward pass under `Lockstep`."""

    _lockstep: Lockstep

    def __init__(self, run: Run, model: ShardedModel) -> None:
        self._run, self._model = run, model
        self._kind: Hashable = None
        """The kind of the last forward pass, which is also that of its backward pass."""
        self._broken: str | None = None
        """Why FSDP cannot make another pass, if it cannot."""

    def connect(
        self, send: Callable[[Any], list[Any]], users_collectives: Callable[[], int]
    ) -> Callable[[Any], list[Any]]:
        self._lockstep = Lockstep(self._model, send, users_collectives)
        share_first_group(self._model)
        return self._lockstep.gather

    def start(self) -> None:
        """Start FSDP. It notes the parameters' dtypes now, so they must be final."""
        for unit in self._model.units:
            unit.require_one_dtype()
        with self._lockstep.collectives.muted(), torch.no_grad():
            self._model.root(lambda: None)
            self._model.root.reshard()
            for unit in self._model.units:
                unit.watch()
        self._run.model.register_forward_pre_hook(lambda *_: self._before_own_call(), prepend=True)
        self._run.model.register_forward_hook(lambda *_: self._after_own_call(), always_call=True)

    def wait(self) -> None:
        self._lockstep.wait()

    def reduce(self) -> None:
        self._model.root.reshard()  # a step without a loss has had no backward pass to do it
        finish_sums(self._run, self._model)

    def wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The recipe's function inside FSDP's root. Each turn of a generator is a forward pass of its own."""
        yields = inspect.isgeneratorfunction(inspect.unwrap(function))

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            run = functools.partial(function, *arguments)
            result: Any = run() if yields else self._forward(run, kind=id(function))
            return self._turns(result, id(function)) if isinstance(result, Generator) else result

        return call

    def _turns(self, generator: Generator[Any, None, Any], kind: int) -> Generator[Any, None, Any]:
        with closing(generator):
            for number in itertools.count():
                done, value = self._forward(lambda: _advance(generator), kind=(kind, number))
                if done:
                    return value
                yield value

    def _forward(self, function: Callable[[], Any], kind: Hashable) -> Any:
        if self._broken:
            raise EngineError(self._broken)
        self._kind, results = (kind, torch.is_grad_enabled()), []

        def losses() -> list[Tensor]:
            """Call the function, and give FSDP its tensors in a list, where it is sure to find them."""
            results.append(function())
            found = tensors_in(results)
            if any(isinstance(tensor, DTensor) for tensor in found):
                raise EngineError(f"shard: the step's result was computed from shards. {_OUTSIDE}")
            return found

        # FSDP prefetches by the order of past calls, which may differ between the ranks. This clears it.
        self._model.end_backward()
        for unit in self._model.units:
            unit.require_same_parameters()
        with self._making_pass(Next.FORWARD):
            self._model.root(losses)
        if not torch.is_grad_enabled():
            self._model.root.reshard()
            self._lockstep.verify_pass()
        return results.pop()

    def backward(self) -> Any:
        return self._making_pass(Next.BACKWARD)

    @contextmanager
    def _making_pass(self, doing: Next) -> Iterator[None]:
        with self._lockstep.making_pass(doing, self._kind):
            try:
                yield
            except BaseException as error:
                if "DTensor" in str(error):
                    error.add_note(f"{_OUTSIDE}.")
                elif re.search("storage of size 0|data is not allocated|RegisterPostBackward", str(error)):
                    error.add_note(f"{_UNSEEN}.")
                self._recover(doing, error)
                raise

    def _recover(self, doing: Next, error: BaseException) -> None:
        """Put the shards back after a failed pass, and get FSDP ready to try the batch in smaller pieces."""
        if hasattr(self._model.root, "reset_iter_state"):
            self._model.root.reset_iter_state()
        elif doing is Next.BACKWARD:  # FSDP would never end another backward pass
            said = str(error).partition("\n")[0]
            self._broken = (
                f"shard: a backward pass failed on rank {self._run.rank} ({type(error).__name__}: {said}), "
                f"and the FSDP of torch {torch.__version__} cannot go on after that. If memory ran out, set "
                "microbatch.max_frames or make the batches smaller; with torch 2.13 the batch is tried again"
            )
            self._lockstep.fail(self._broken)
        for unit in self._model.units:
            unit.forget()
            unit.module.reshard()

    def _before_own_call(self) -> None:
        """Gather the parameters outside the blocks when a hook or a script calls the model itself."""
        if self._lockstep.doing is Next.NOTHING:
            if torch.is_grad_enabled():
                raise EngineError(
                    "shard: outside the recipe's functions, call the model under torch.no_grad()"
                )
            self._lockstep.take_turn(Next.FORWARD)
            self._model.root.unshard()

    def _after_own_call(self) -> None:
        if self._lockstep.doing is Next.NOTHING:
            self._model.root.reshard()


def _advance(generator: Generator[Any, None, Any]) -> tuple[bool, Any]:
    try:
        return False, next(generator)
    except StopIteration as end:
        return True, end.value
