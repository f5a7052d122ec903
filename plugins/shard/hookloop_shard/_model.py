"""Dividing the first rank's model among all ranks, a block at a time."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from hookloop import EngineError, Run, map_tensors

from ._arguments import kept_from_fsdp
from ._groups import Groups
from ._meta import materialize, replace_contents, tensors
from ._torch_private import has_gradient_hooks, hide_sharding, is_view
from ._unit import Unit


class Caller(nn.Module):
    """FSDP's root module. Its forward calls a given function, so a step may use any method of the model."""

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class ShardedModel:
    """The run's model under FSDP, with a unit for each block and a last one for all other parameters."""

    def __init__(self, run: Run, blocks: dict[str, nn.Module], group_size: int | None) -> None:
        self.device, self.groups = run.device, Groups(run, group_size)
        self.mesh = self.groups.mesh
        _require_shardable(run)
        _materialize_on_first(run)
        for module in run.model.modules():
            if isinstance(module, nn.RNNBase):
                vars(module)["flatten_parameters"] = _leave_unflattened
        self.units: list[Unit] = []
        self.shards: dict[Tensor, Tensor] = {}
        """The sharded parameter for each parameter that it has replaced."""
        self._seen: set[nn.Module] = set()
        for name, block in blocks.items():
            block.register_forward_hook(_without_views)
            self._shard(name, block)
        root = Caller()
        root.model, root.empty = run.model, Caller()
        fully_shard(root.empty, mesh=self.mesh)
        self.root: Any = root
        self._shard("the parameters outside the blocks", root)
        for module in run.model.modules():
            if hasattr(module, "generate"):
                hide_sharding(module)

    def end_backward(self) -> None:
        """Run an empty backward pass, at whose end FSDP reduces pending gradients and frees all blocks."""
        with torch.enable_grad():
            self.root.empty(torch.zeros((), device=self.device, requires_grad=True).clone).backward()

    def _shard(self, name: str, module: nn.Module) -> None:
        own = [each for each in module.modules() if each not in self._seen]
        self._seen.update(own)
        slots = {p: (each, key) for each in own for key, p in each.named_parameters(recurse=False)}
        for tensor in dict.fromkeys([*slots, *(b for each in own for b in each.buffers(recurse=False))]):
            self._take_first_ranks(tensor)
        scalars = {parameter for parameter in slots if not parameter.ndim}  # they have no rows to divide
        with kept_from_fsdp(module):
            sharded: Any = fully_shard(module, mesh=self.mesh, ignored_params=scalars)
        sharded.set_gradient_divide_factor(1.0)  # the engine divides, by the count
        sharded.set_force_sum_reduction_for_comms(True)
        divided = {parameter: slot for parameter, slot in slots.items() if parameter.ndim}
        self.units.append(unit := Unit(name, sharded, list(divided.values())))
        for parameter, shard in zip(divided, unit.shards, strict=True):
            self.shards[parameter] = shard
            vars(shard).update(vars(parameter))  # such as a mark that keeps it from weight decay
            _release(parameter)

    def _take_first_ranks(self, tensor: Tensor) -> None:
        """Put the tensor on the device, with the values that it has on rank 0."""
        if tensor.is_meta:
            replace_contents(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device))
        tensor.grad = None
        tensor.data = tensor.data.to(self.device).contiguous()
        if tensor.numel():
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), 0, self.groups.everyone)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _leave_unflattened() -> None:
    """Stands in for a recurrent layer's `flatten_parameters`.

    On CUDA that moves the weights into a buffer of cuDNN's. FSDP would go on gathering into its own, and the
    layer would compute with its first weights for ever.
    """


def _without_views(block: nn.Module, inputs: Any, output: Any) -> Any:
    """Copy the views in a block's output, since changing one in place would drop FSDP's backward hook."""
    views = {tensor for tensor in tensors_in(output) if tensor.requires_grad and is_view(tensor)}
    return (
        map_tensors(lambda tensor: tensor.clone() if tensor in views else tensor, output) if views else None
    )


def _release(parameter: Tensor) -> None:
    """Free the memory of a replaced parameter. It keeps its shape, and a gradient for it is an error."""
    nothing = parameter.new_full((), torch.nan if parameter.is_floating_point() else 0)
    parameter.data = nothing.expand(parameter.shape)
    if parameter.requires_grad:
        parameter.register_hook(_refuse_released)


def _refuse_released(gradient: Tensor) -> None:
    raise EngineError(
        "shard: the step uses a parameter that the recipe took from the model before it was divided; "
        "take it from the step's `model` each time"
    )


def _require_shardable(run: Run) -> None:
    if not hasattr(FSDPModule, "set_custom_reduce_scatter"):
        raise EngineError(
            f"shard needs a torch whose FSDP takes custom collectives, which {torch.__version__} lacks"
        )
    for name, module in run.model.named_modules():
        name = name or "the model"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.sparse or module.max_norm):
            option = "sparse=True" if module.sparse else "max_norm, which changes the weights in its forward"
            raise EngineError(f"shard cannot divide {name}, an embedding with {option}; drop that option")
        if isinstance(module, torch.jit.ScriptModule):
            raise EngineError(f"shard cannot divide {name}, which is TorchScript; give the plain module")
    for name, tensor in tensors(run.model).items():
        if isinstance(tensor, DTensor):
            raise EngineError(f"shard: {name} is sharded already; give each engine a model of its own")
        if nn.parameter.is_lazy(tensor):
            raise EngineError(
                f"shard: {name} is lazy and has no shape yet; call the model once in the recipe"
            )
        if tensor.layout != torch.strided or (tensor.is_complex() and isinstance(tensor, nn.Parameter)):
            raise EngineError(f"shard cannot divide {name}, which is sparse or complex; use replicas")
        if tensor.ndim and has_gradient_hooks(tensor):
            raise EngineError(
                f"shard: {name} has a gradient hook, which FSDP would never call; change gradients in a "
                "plugin's grad_transforms, or use replicas"
            )
    layout = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors(run.model).items()]
    if len(set(run.gather(hashlib.blake2b(repr(layout).encode()).digest()))) > 1:
        raise EngineError("the ranks' models differ in the names, shapes or dtypes of their tensors")


def _materialize_on_first(run: Run) -> None:
    problem = None
    try:
        if run.rank == 0:
            materialize(run.model)
    except EngineError as error:
        problem = str(error)
    if problem := run.gather(problem)[0]:
        raise EngineError(problem)
