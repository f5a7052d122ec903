"""The context in which code written for float32 runs on narrow parameters."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hookloop import map_tensors

from ._rounding import NARROW
from ._rules import RULES, Function, cast, floats, widest
from ._torch_private import compile_only_inline, function_modes

# How torch's kernels word a dtype that they lack, operands that differ, and a constant that is too big.
_ABOUT_DTYPES = re.compile(r"BFloat16|Half|bfloat16|float16|dtype|scalar.?type|precision", re.IGNORECASE)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_redispatch: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)


class Precision(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype, sets_default: bool) -> None:
        super().__init__()
        self.dtype = dtype
        self.sets_default = sets_default
        self.kept_depth = 0
        """How many modules that stay float32 are running."""
        # Between graphs, `torch.compile` would compile the mode itself, anew for each operation that it sees.
        compile_only_inline(Precision.__torch_function__)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        self.kept_depth = 0
        try:
            if self.sets_default:
                torch.set_default_dtype(self.dtype)
            with self:
                yield
        finally:
            if self.sets_default:
                torch.set_default_dtype(before)

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD:
            return self._stay_on(func, types, args, kwargs)
        try:
            if (rule := RULES.get(func.__name__)) is None:
                return func(*args, **kwargs)
            return rule(torch.float32 if self.kept_depth else self.dtype, func, args, kwargs)
        except RuntimeError as error:
            if not _can_widen(error, args, kwargs):
                raise
        return _widened(func, args, kwargs)

    def _stay_on(self, func: Function, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch switches a mode off inside each function that it handles, and backward is one."""
        if _redispatch is not None:
            with self:
                return _redispatch(func, types, args, kwargs)
        if func is not Tensor.backward:
            return func(*args, **kwargs)
        kwargs = {"grad_tensors" if key == "gradient" else key: value for key, value in kwargs.items()}
        with self:  # an older torch does not pass this one to the mode
            return torch.autograd.backward(*args, **kwargs)


def _can_widen(error: RuntimeError, args: Any, kwargs: dict[str, Any]) -> bool:
    dtypes = {tensor.dtype for tensor in floats(args, kwargs)} or {torch.get_default_dtype()}
    suspect = len(dtypes) > 1 or not dtypes.isdisjoint(NARROW)
    return suspect and kwargs.get("out") is None and _ABOUT_DTYPES.search(str(error)) is not None


def _widened(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation as the float32 model would have. No table can list all that need it."""
    wide_args, wide_kwargs = cast(widest(args, kwargs), args, kwargs)
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.promote_types(before, torch.float32))
    try:
        result = func(*wide_args, **wide_kwargs)
    finally:
        torch.set_default_dtype(before)
    if args and result is wide_args[0] and result is not args[0]:  # it worked in place, on the copy
        return args[0].copy_(result)
    return result


def enter_float32(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook for a module that stays float32."""
    _nest(+1)
    return map_tensors(lambda x: x.float() if x.is_floating_point() else x, (args, kwargs))


def leave_float32(module: nn.Module, args: Any, output: Any) -> None:
    _nest(-1)


def _nest(change: int) -> None:
    for mode in function_modes():
        if isinstance(mode, Precision):
            mode.kept_depth = max(0, mode.kept_depth + change)
            if mode.sets_default and not torch.compiler.is_compiling():  # it would split the graph
                torch.set_default_dtype(torch.float32 if mode.kept_depth else mode.dtype)
