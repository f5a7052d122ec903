"""Giving optimizers the shards, and refusing those that would compute something else from them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim import Optimizer

from hookloop import EngineError

_NAMES = "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD"
_BY_ELEMENT = {getattr(torch.optim, name) for name in _NAMES.split()}


def on_shards(given: Any, shards: dict[Tensor, Tensor], model: nn.Module) -> Any:
    """Make the recipe's optimizers, and give them the shards in place of any parameters from before."""
    made = given(model) if callable(given) else given
    for optimizer in _listed(made):
        for group in optimizer.param_groups:
            group["params"][:] = [shards.get(each, each) for each in group["params"]]
        for old in [each for each in optimizer.state if each in shards]:
            state, shard = optimizer.state.pop(old), shards[old]
            optimizer.state[shard] = {key: _like(shard, value) for key, value in state.items()}
    return made


def _listed(made: Any) -> list[Optimizer]:
    parts = made.values() if isinstance(made, Mapping) else made if isinstance(made, list | tuple) else [made]
    return [part for part in parts if isinstance(part, Optimizer)]  # the engine refuses the rest


def _like(shard: Any, value: Any) -> Any:
    if isinstance(value, Tensor) and value.shape == shard.shape:
        if value.is_meta:
            raise EngineError("shard: the optimizer's state is on the meta device; give `lambda model: ...`")
        return distribute_tensor(value, shard.device_mesh, shard.placements)
    return value


def require_same_updates(optimizer: Optimizer, mesh: DeviceMesh, device: torch.device) -> None:
    """Refuse an optimizer whose class updates a small matrix differently when that is sharded."""
    kind = type(optimizer)
    if kind in _BY_ELEMENT:
        return
    try:
        whole = _trained(optimizer, lambda tensor: tensor.to(device), mesh.size())
        shards = _trained(optimizer, lambda t: distribute_tensor(t.to(device), mesh, [Shard(0)]), mesh.size())
        gap = torch.dist(shards, whole) / whole.norm()
        problem = None if gap < 1e-4 else f"its updates of shards are off by {gap:.2%}"
    except Exception as error:
        said = str(error).strip().partition("\n")[0][:200]
        problem = f"a trial on a small matrix failed ({said})"
    if problem:
        raise EngineError(
            f"shard cannot use {kind.__name__}: {problem}. Use an optimizer that works on each element "
            "alone, such as AdamW, or replicas"
        )


def _trained(like: Optimizer, place: Callable[[Tensor], Tensor], ranks: int) -> Tensor:
    """The change of a fixed matrix after three updates by an optimizer like `like`."""
    generator = torch.Generator().manual_seed(0)
    rows = 4 * ranks + 1
    start, *gradients = torch.randn(4, rows, 6, generator=generator, dtype=torch.float32, device="cpu")
    parameter = nn.Parameter(place(start.clone() / 100))
    group = {
        key: value for key, value in like.param_groups[0].items() if key not in ("params", "param_names")
    }
    takes = inspect.signature(type(like)).parameters
    options = {key: value for key, value in like.defaults.items() if key in takes}
    optimizer = type(like)([group | {"params": [parameter], "lr": 0.01}], **options)
    getattr(optimizer, "train", lambda: None)()
    before = _whole(parameter)
    for gradient in gradients:
        parameter.grad = place(gradient)
        optimizer.step()
    return _whole(parameter) - before


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()
