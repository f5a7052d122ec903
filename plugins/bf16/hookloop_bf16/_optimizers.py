"""What is known about an optimizer, and the dtypes of its state."""

import enum
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hookloop import EngineError, local_shard, map_tensors

from ._rounding import NARROW

log = logging.getLogger("hookloop.bf16")

# The numbers that torch's optimizers keep once for each parameter.
_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})


class Reach(enum.Enum):
    """How much of its parameters an optimizer's `step` has to be given in one call."""

    ELEMENT = enum.auto()
    TENSOR = enum.auto()
    EVERYTHING = enum.auto()


def bare_step(kind: type[Optimizer]) -> Callable[..., Any]:
    """`step` without the wrappers that run hooks and the profiler."""
    step: Callable[..., Any] = inspect.unwrap(kind.step)
    return step


_REACHES = {
    bare_step(getattr(torch.optim, name)): reach
    for reach, names in {
        Reach.ELEMENT: "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD SparseAdam",
        Reach.TENSOR: "Adafactor Muon",
    }.items()
    for name in names.split()
    if hasattr(torch.optim, name)
}


def reach(optimizer: Optimizer) -> Reach:
    """An optimizer's reach. A `step` that is not torch's may take a global norm, so it gets everything."""
    return _REACHES.get(bare_step(type(optimizer)), Reach.EVERYTHING)


def parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def is_per_element(key: str, value: object, parameter: Tensor) -> bool:
    return key not in _SCALARS and isinstance(value, Tensor) and value.shape == parameter.shape


def check(optimizer: Optimizer, *, quiet: bool) -> None:
    """Refuse an optimizer that would not work on float32 stand-ins for its parameters."""
    kind = type(optimizer).__name__
    sharded = any(local_shard(each)[0] is not each for each in parameters([optimizer]))
    if sharded and reach(optimizer) is not Reach.ELEMENT:
        raise EngineError(
            f"bf16 cannot compensate the updates of {kind} on shards, since it may need whole tensors; "
            "use one of torch's optimizers that work on each element alone, or set bf16.update=nearest"
        )
    if reach(optimizer) is not Reach.EVERYTHING:
        return
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    others = [value for key, value in vars(optimizer).items() if key not in ("state", "param_groups")]
    if closure is not None and closure.default is closure.empty:
        reason = "its line search needs a loss that is smooth in the weights"
    elif _refers_to(others, set(parameters([optimizer]))):
        reason = "it reaches the parameters by another way than its param_groups"
    else:
        if not quiet:
            log.warning(
                "bf16: %s is not one of torch's optimizers, so its state stays float32 and each update "
                "lifts all its parameters at once; that is exact, but saves no memory there",
                kind,
            )
        return
    raise EngineError(
        f"bf16 cannot compensate the updates of {kind}: {reason}; "
        "use another optimizer, or set bf16.update=nearest"
    )


def check_nearest(optimizer: Optimizer, device: torch.device) -> None:
    fused = any(group.get("fused") for group in optimizer.param_groups)
    if fused and device.type == "cpu" and isinstance(optimizer, torch.optim.SGD):
        raise EngineError(
            "bf16: on a CPU, torch's fused SGD leaves most 16-bit weights unchanged; "
            "drop fused=True, or set bf16.update=compensated"
        )


def _refers_to(value: object, trained: set[Tensor]) -> bool:
    if isinstance(value, Mapping):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | set):
        return any(_refers_to(item, trained) for item in value)
    return isinstance(value, Optimizer) or (isinstance(value, Tensor) and value in trained)


def manage_state(optimizer: Optimizer, compensates: bool) -> None:
    """Cast the optimizer's state to the dtypes that the update expects, now and after each load.

    torch casts what it loads to the parameter's dtype. That would round NAdam's running product,
    and flush the second moment of float16 parameters to zero.
    """
    saved: dict[Tensor, Any] = {}

    def note(optimizer: Optimizer, state: dict[str, Any]) -> None:
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        pairs = zip(numbers, parameters([optimizer]), strict=False)  # a mismatch is torch's to report
        saved.clear()
        saved.update({each: state["state"][number] for number, each in pairs if number in state["state"]})

    def restore(optimizer: Optimizer) -> None:
        _settle(optimizer, saved, compensates)
        saved.clear()

    _settle(optimizer, optimizer.state, compensates)
    optimizer.register_load_state_dict_pre_hook(note)
    optimizer.register_load_state_dict_post_hook(restore)


def _settle(optimizer: Optimizer, originals: Mapping[Tensor, Any], compensates: bool) -> None:
    lifts_state = reach(optimizer) is not Reach.EVERYTHING
    for parameter in parameters([optimizer]):
        for key, original in list(originals.get(parameter, {}).items()):
            if key == "step":
                continue  # torch knows which device it belongs on
            if parameter.dtype not in NARROW or not (compensates or key in _SCALARS):
                dtype = parameter.dtype
            elif lifts_state and is_per_element(key, original, parameter):
                dtype = torch.bfloat16
            else:
                dtype = torch.float32
            state = optimizer.state[parameter]
            if not (isinstance(state[key], Tensor) and state[key].dtype == dtype):
                state[key] = _convert(original, dtype, parameter.device)


def _convert(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return map_tensors(lambda x: x.to(device, dtype if x.is_floating_point() else x.dtype, copy=True), value)
